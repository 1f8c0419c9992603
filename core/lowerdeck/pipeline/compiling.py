"""Compiles partitions, and finds the op at fault when a vendor's tool rejects one."""

import contextlib

from lowerdeck.errors import Refusal
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.pipeline.partition import first_faulty_op
from lowerdeck.target import Delegate, Partition, Rejected


def compile_partition(editor: Editor, targets: Targets, partition: Partition) -> Delegate:
    try:
        return _build(targets, partition)
    except Refusal as refusal:
        reasons = [str(refusal)]

    def is_refused(part: Partition) -> bool:
        try:
            return not _build(targets, part)
        except Refusal as refusal:
            reasons.append(str(refusal))
            return True

    index = first_faulty_op(editor, targets, partition, is_refused)
    if len(reasons) == 1:
        # No failure has repeated yet, so the tool may only have been killed.
        with contextlib.suppress(Refusal):
            return _build(targets, partition)
    raise Rejected([(partition.ops[index], reasons[-1])])


def try_to_compile(targets: Targets, partition: Partition) -> Delegate | None:
    """Compiles some of a partition's ops for a trial, if the vendor takes them by themselves."""
    try:
        return _build(targets, partition)
    except (Refusal, Rejected):
        return None


def _build(targets: Targets, partition: Partition) -> Delegate:
    """Rules run again here with the real scales, so they may refuse what they took before."""
    builder, refused = targets.of(partition.scheme).builder(), []
    for op in partition.ops:
        try:
            op.emit(builder)
        except Refusal as refusal:
            refused.append((op, str(refusal)))
    if refused:
        raise Rejected(refused)
    return builder.finish(partition)
