"""Rounds what goes into a cache of keys and values to int8, with a range for each row."""

from torch.fx import Node

from lowerdeck import constants
from lowerdeck.errors import InputError
from lowerdeck.ir import ops
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg
from lowerdeck.ir.program import inputs_with_specs
from lowerdeck.ir.shapes import type_of


def round_caches(editor: Editor) -> None:
    """The kernel for such a cache takes its query in int8 too."""
    program = editor.program
    empty = {
        node
        for node, spec in inputs_with_specs(program)
        if spec.target in constants.mutated_targets(program)
        if not constants.stored_tensor(program, spec).any()
    }
    readers = editor.graph.find_nodes(op="call_function", target=ops.ATTEND)
    pairs = {(arg(node, 1), arg(node, 2)) for node in readers}

    def is_only_attended_to(pair: tuple[Node, Node]) -> bool:
        others = (user for write in pair for user in write.users if user.op != "output")
        is_cache = all(write.target is ops.WRITE_CACHE and arg(write) in empty for write in pair)
        return is_cache and all(
            user.target is ops.ATTEND and user.args[1:3] == pair for user in others
        )

    for pair in filter(is_only_attended_to, sorted(pairs)):
        places = [(write, 1) for write in pair] + [(x, 0) for x in pair[0].users if x in readers]
        for node, at in places:
            with editor.graph.inserting_before(node):
                rows = arg(node, at)
                node.update_arg(
                    at,
                    editor.call(
                        ops.FAKE_QUANTIZE_ROWS, (rows,), {}, node, type_of(rows.meta["val"])
                    ),
                )


def require_rounded_cache(finals: list[Editor]) -> None:
    writes = (
        n for x in finals for n in x.graph.find_nodes(op="call_function", target=ops.WRITE_CACHE)
    )
    if not any(arg(node, 1).target is ops.FAKE_QUANTIZE_ROWS for node in writes):
        raise InputError(
            "cache int8 needs a cache of the whole context that the llm runner's kernels "
            "attend to, on XNNPACK, and this program has none"
        )
