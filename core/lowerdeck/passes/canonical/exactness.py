"""Finds the float arithmetic that must not be rounded to a narrow format.

Models compute lengths, positions and buckets in floats, from integers alone. Rounding those would
change the integers that come out. Random draws would lose their distribution.
"""

import math

import torch
from torch.fx import Node

from lowerdeck.ir.draws import GENERATORS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.marks import EXACT, mark
from lowerdeck.ir.nodes import arg, aten, dtype_of, is_float, is_tensor, leaves
from lowerdeck.ir.opsets import HEAVY, NORMS, PERIODIC
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.program import results
from lowerdeck.ir.regions import MARKERS, OPENERS, end_loop, has_regions, openers_of

# What these give is a model's features, whatever they were given.
_LEARNED = (*HEAVY, *NORMS, aten.embedding.default, aten.softmax.int)
_LOOKUPS = (aten.index_select.default, aten.index.Tensor, aten.gather.default)
_CONJUNCTIONS = (aten.logical_and.default, aten.bitwise_and.Tensor)
# A small error in their operand can be a large one in their result.
_STEPS = (
    *(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default),
    *(aten.div.Tensor_mode, aten.remainder.Tensor, aten.fmod.Tensor),
)


def mark_exact(editor: Editor, outputs_may_be_float: bool) -> None:
    nodes = [node for node in editor.graph.nodes if node.op == "call_function"]
    drawing = {origin_of(node) for node in nodes if node.target in GENERATORS}
    for node in nodes if drawing else ():
        if origin_of(node) in drawing:
            mark(node, EXACT)
    for closer in editor.graph.find_nodes(op="call_function", target=end_loop):
        for node in _what_ends(closer):
            mark(node, EXACT)
    for norm in editor.graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default):
        if -math.inf < arg(norm, 1) < 0:  # The values nearest to zero decide it.
            mark(norm, EXACT)
    _mark_tests(nodes)
    counted, of_frames = _from_integers(editor, nodes)
    needed = {node for node in counted if node.target in _STEPS or not _gives_floats(node)}
    if outputs_may_be_float:
        needed |= (counted - of_frames) & {r for r in results(editor.graph) if is_float(r)}
    _mark_with_sources(nodes, needed, counted)


def mark_exact_angles(editor: Editor) -> None:
    """Marks the sines of positions or time steps, which turn many times over their range."""
    nodes = [node for node in editor.graph.nodes if node.op == "call_function"]
    if any(node.target in PERIODIC for node in nodes):
        counted, of_frames = _from_integers(editor, nodes)
        _mark_with_sources(nodes, {n for n in counted - of_frames if n.target in PERIODIC}, counted)


def _mark_tests(nodes: list[Node]) -> None:
    """The cheap ops that only decide a jump. A rounding there would run other ops altogether."""
    deciding: set[Node] = set()

    def decides(node: Node, user: Node) -> bool:
        return user in deciding or (user.target in OPENERS and arg(user) is node)

    for node in reversed(nodes) if nodes and has_regions(nodes[0].graph) else ():
        is_cheap = node.target not in (*_LEARNED, *MARKERS)
        if is_cheap and node.users and all(decides(node, user) for user in node.users):
            deciding.add(node)
            mark(node, EXACT)


def _what_ends(closer: Node) -> set[Node]:
    """The ops of a `while_loop` that its end depends on. Rounded, a value may never get there.

    Of two conditions that must both hold, one that needs no layer is enough.
    """
    tests = [arg(closer, 1)] * isinstance(arg(closer, 1), Node)
    for test in tests:
        tests += test.all_input_nodes if test.target in _CONJUNCTIONS else ()
    found = [_sources_in_loop(closer, test) for test in tests]
    light = (each for each in found if not any(node.target in _LEARNED for node in each))
    return next(light, found[0]) if found else set()


def _sources_in_loop(closer: Node, value: Node) -> set[Node]:
    (opener,), following = openers_of(closer), arg(closer, 2)
    found, waiting = set[Node](), [value]
    while waiting:
        node = waiting.pop()
        if node not in found and node.op == "call_function" and node > opener:
            found.add(node)
            is_carried = node.args[:1] == (opener,) and 0 < arg(node, 1) <= len(following)
            waiting += [following[arg(node, 1) - 1]] if is_carried else node.all_input_nodes
    return found


def _mark_with_sources(nodes: list[Node], needed: set[Node], counted: set[Node]) -> None:
    for node in reversed(nodes):
        if node in needed:
            mark(node, EXACT)
            needed.update(s for s in node.all_input_nodes if s in counted)


def _from_integers(editor: Editor, nodes: list[Node]) -> tuple[set[Node], set[Node]]:
    """The float ops whose operands all go back to integers, and those of them that read bytes."""
    found, of_frames = set[Node](), set[Node]()
    for node in nodes:
        floats = [source for source in node.all_input_nodes if _gives_floats(source)]
        computed = [source for source in floats if source not in editor.constants]
        is_learned = node.target in _LEARNED or (_is_lookup(node) and floats != computed)
        is_foreign = getattr(node.target, "namespace", "aten") != "aten"
        if is_learned or is_foreign or node.target in GENERATORS or not found.issuperset(computed):
            continue
        if floats or _gives_floats(node):
            found.add(node)
            if any(s in of_frames or _is_bytes(s) for s in node.all_input_nodes):
                of_frames.add(node)
    return found, of_frames


def _is_lookup(node: Node) -> bool:
    return node.target in _LOOKUPS or "embedding_bag" in str(node.target)


def _gives_floats(node: Node) -> bool:
    values = leaves(node.meta.get("val"))
    return any(isinstance(x, torch.Tensor) and x.dtype.is_floating_point for x in values)


def _is_bytes(node: Node) -> bool:
    return is_tensor(node) and dtype_of(node) in (torch.uint8, torch.int8)
