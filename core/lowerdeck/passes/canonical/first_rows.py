"""Gives the first outputs of a linear layer a format of their own.

Vocabularies list common tokens first, and those decide nearly all of a language model's accuracy.
"""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from lowerdeck.formats.weights import has_weights
from lowerdeck.forms import FORMS
from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import arg, aten
from lowerdeck.ir.origin import origin_of
from lowerdeck.ir.tracer import Tracer, emit
from lowerdeck.ir.treatments import treat

_FIRST_ROWS = re.compile(r"(.*@.*)\[:(\d+)\]")


def parse_rows(selector: str) -> tuple[str, int | None]:
    """The op that "path@node" or "path@node[:count]" means, and any count."""
    found = _FIRST_ROWS.fullmatch(selector)
    return (found[1], int(found[2])) if found else (selector, None)


def split_first_rows(editor: Editor, precision: Mapping[str, str]) -> None:
    """Makes a layer of its own for each selector of `precision` that has a count."""
    wanted = {op: (n, name) for key, name in precision.items() for op, n in [parse_rows(key)] if n}
    layers = editor.graph.find_nodes(op="call_function", target=aten.linear.default)
    for layer in (each for each in layers if origin_of(each).selector in wanted):
        (count, name), origin = wanted[origin_of(layer).selector], origin_of(layer)
        if not (has_weights(editor, layer) and count < len(editor.constants[arg(layer, 1)])):
            continue
        split = _Split(count, is_shared=len(arg(layer, 1).users) > 1)
        result, pieces = Tracer(editor, FORMS).expand(layer, split)
        first = next(each for each in pieces if each.target is aten.linear.default)
        first.meta["origin"] = dataclasses.replace(origin, name=f"{origin.name}[:{count}]")
        treat(first, precision=name)
        editor.replace(layer, result)


@dataclasses.dataclass(frozen=True)
class _Split:
    count: int
    is_shared: bool  # A weight that is also a table stays whole, so that it is stored once.

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        def rows(part: slice) -> Tensor:
            return emit(aten.linear.default, x, weight[part], None if bias is None else bias[part])

        first = rows(slice(self.count))
        if self.is_shared:
            return torch.cat(
                [first, emit(aten.linear.default, x, weight, bias)[..., self.count :]], -1
            )
        return torch.cat([first, rows(slice(self.count, None))], -1)
