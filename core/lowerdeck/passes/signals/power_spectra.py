"""Finds the energies of a sound's spectrum: its squares, and their sums up to the logarithm.

Quiet bands are a millionth of loud ones, and matter as much once the logarithm is taken. 16 bits
hold the spectrum itself, and not its square.
"""

from torch.fx import Graph, Node

from lowerdeck.ir.marks import mark
from lowerdeck.ir.nodes import arg, aten, is_float
from lowerdeck.ir.opsets import HEAVY, MOVEMENT
from lowerdeck.ir.treatments import suggest_precision

# Ops from the squares to the logarithm carry the first mark. The logarithm also has the second.
ENERGY, COMPRESSES = "energy", "compresses_energy"
_LOGARITHMS = (aten.log.default, aten.log2.default, aten.log10.default, aten.log1p.default)
_BETWEEN = (
    *(*MOVEMENT, *HEAVY, aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.clamp.default),
    *(aten.maximum.default, aten.sqrt.default, aten.sum.dim_IntList, aten.mean.dim),
    *(aten.pow.Tensor_Scalar, aten.cat.default, aten.select.int),
)
_FURTHEST = 16


def mark_energies(graph: Graph, in_float: bool) -> None:
    """With `in_float` they become float at once, which suits a target that has fp32."""
    for node in filter(_compresses, graph.nodes):
        if found := _from_squares(arg(node), _FURTHEST, filters=1):
            mark(node, COMPRESSES)
            for each in (node, *found):
                mark(each, ENERGY)
                if in_float:
                    suggest_precision(each, "float")


def _compresses(node: Node) -> bool:
    is_root = node.target is aten.pow.Tensor_Scalar and isinstance(arg(node, 1), float)
    return node.target in _LOGARITHMS or (is_root and 0 < arg(node, 1) < 0.5)


def _from_squares(node: Node, steps: int, filters: int) -> set[Node]:
    """The ops on the way from a square to this node, of which one may be a bank of filters."""
    if not steps or node.target not in _BETWEEN or not is_float(node):
        return set()
    if node.target is aten.mul.Tensor and arg(node) is arg(node, 1):
        return {node}
    if (filters := filters - (node.target in HEAVY)) < 0:
        return set()
    sources = (_from_squares(source, steps - 1, filters) for source in node.all_input_nodes)
    found = set[Node]().union(*sources)
    return found | {node} if found else found
