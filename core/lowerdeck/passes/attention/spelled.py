"""Recognizes attention that a model spells as two matrix products around a softmax."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten, is_float, rank_of, shape_of, sole_user
from lowerdeck.ir.shapes import same_shape, type_of

_TURNED = [0, 1, 3, 2]


def fuse_spelled_attention(editor: Editor, is_wanted: Callable[[Node], bool]) -> None:
    """softmax(q @ k.mT * scale + mask) @ v, where `is_wanted` takes both k and v."""
    for softmax in editor.graph.find_nodes(op="call_function", target=aten.softmax.int):
        last, scores, mask, scale = sole_user(softmax), arg(softmax), None, 1.0
        if scores.target is aten.add.Tensor and sole_user(scores):
            scores, mask = scores.args
        if scores.target in (aten.mul.Tensor, aten.div.Tensor) and sole_user(scores):
            factor = editor.constants.get(arg(scores, 1))
            if factor is None or factor.numel() != 1 or not factor:
                continue
            scale = float(factor if scores.target is aten.mul.Tensor else 1 / factor)
            scores = arg(scores)
        products: Any = (scores, last)
        if not all(x and x.target is aten.matmul.default and rank_of(x) == 4 for x in products):
            continue
        (query, turned), (shares, value) = (x.args for x in products)
        is_plain = turned.target is aten.permute.default and list(arg(turned, 1)) == _TURNED
        if not (is_plain and shares is softmax and arg(softmax, 1) == 3 and sole_user(scores)):
            continue
        key, fits = arg(turned), same_shape(shape_of(scores), shape_of(softmax))
        fits = fits and all(
            same_shape(shape_of(x)[:2], shape_of(scores)[:2]) for x in (query, key, value)
        )
        if fits and is_wanted(key) and is_wanted(value) and (mask is None or is_float(mask)):
            op, arguments = (
                aten.scaled_dot_product_attention.default,
                (query, key, value, mask, 0.0, False),
            )
            with editor.graph.inserting_before(products[1]):
                fused = editor.call(
                    op, arguments, {"scale": scale}, softmax, type_of(products[1].meta["val"])
                )
            editor.replace(products[1], fused)
    editor.remove_dead_code()
