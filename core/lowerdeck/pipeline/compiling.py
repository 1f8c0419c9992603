"""Compiles partitions, and finds the op at fault when a vendor's tool rejects one."""

import contextlib
from collections.abc import Callable

from lowerdeck.errors import Refusal
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.editor import Editor
from lowerdeck.pipeline.partition import make_partition
from lowerdeck.target import Delegate, Partition, Rejected

# Raises `Refusal` if a compiled partition does not work.
Prove = Callable[[Partition, Delegate], None]


def compile_partition(
    editor: Editor, targets: Targets, partition: Partition, prove: Prove | None = None
) -> Delegate:
    try:
        return _build(targets, partition, prove)
    except Refusal as refusal:
        reason = str(refusal)
    # The shortest run of ops that still fails ends with the one at fault.
    good, bad = 0, len(partition.ops)
    while bad - good > 1:
        middle = (good + bad) // 2
        heads = [op.node for op in partition.ops[:middle]]
        try:
            _build(targets, make_partition(editor, targets, partition.method, heads), prove)
            good = middle
        except Refusal as refusal:
            bad, reason = middle, str(refusal)
    if bad == len(partition.ops):
        # No failure has repeated yet, so the tool may only have been killed.
        with contextlib.suppress(Refusal):
            return _build(targets, partition, prove)
    raise Rejected([(partition.ops[bad - 1], reason)])


def try_to_compile(targets: Targets, partition: Partition) -> Delegate | None:
    """For a trial on some of a partition's ops, which the vendor may not take by themselves."""
    try:
        return _build(targets, partition, None)
    except (Refusal, Rejected):
        return None


def _build(targets: Targets, partition: Partition, prove: Prove | None) -> Delegate:
    """Rules run again here with the real scales, so they may refuse what they took before."""
    builder, refused = targets.of(partition.scheme).builder(), []
    for op in partition.ops:
        try:
            op.emit(builder)
        except Refusal as refusal:
            refused.append((op, str(refusal)))
    if refused:
        raise Rejected(refused)
    delegate = builder.finish(partition)
    if prove:
        prove(partition, delegate)
    return delegate
