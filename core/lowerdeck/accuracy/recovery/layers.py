"""Which layers' weights a float rewrite may change."""

from collections.abc import Container

from torch.fx import Node

from lowerdeck.formats.weights import has_table, has_weights, weight_position
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, rank_of
from lowerdeck.ir.treatments import treatment_of

# The addresses of the weights that other methods have too.
Shared = Container[int]


def owns_weights(editor: Editor, node: Node, shared: Shared) -> bool:
    """A changed copy of a shared weight would be stored beside it, and given scales must hold."""
    is_table = has_table(editor, node)
    if not (is_table or has_weights(editor, node)) or came_quantized(node):
        return False
    if node.target is aten.convolution.default and arg(node, 6):
        return False
    source = arg(node, weight_position(node))
    has_fixed_bias = is_table or arg(node, 2) is None or arg(node, 2) in editor.constants
    is_own = len(source.users) == 1 and editor.constants[source].data_ptr() not in shared
    return has_fixed_bias and is_own


def came_quantized(layer: Node) -> bool:
    given = treatment_of(layer)
    return given.weight_scale is not None or given.given_weights is not None


def channel_axis(layer: Node) -> int:
    """Of a canonical layer's result, and of its input if that is no table's index."""
    return 1 if layer.target is aten.convolution.default else rank_of(layer) - 1
