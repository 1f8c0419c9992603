"""Decides which value in the files of a run is which input, and refuses where that is a guess."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.execute.input_names import plain, position_of
from lowerdeck.pte import TensorInfo

# Keys that only count, as those of np.savez and of our own outputs do.
_NUMBERED = re.compile(r"(?:arr_|input_?|output_)?(\d+)")
_NUMBERS = bool | int | float


@dataclass(frozen=True)
class Given:
    value: Any
    file: Path
    keys: tuple[str, ...]  # its path in the file, if that leads through a dict
    is_alone: bool  # the only tensor of its file
    is_labelled: bool  # by NAME=FILE

    @property
    def number(self) -> int | None:
        numbered = _NUMBERED.fullmatch(".".join(self.keys))
        return int(numbered[1]) if numbered else None

    def __str__(self) -> str:
        return f"{'.'.join(self.keys)} in {self.file}" if self.keys else str(self.file)


def values_in(content: Any, file: Path, label: str | None) -> list[Given]:
    while isinstance(content, list | tuple) and len(content) == 1:
        (content,) = content
    leaves = pytree.tree_leaves_with_path(content)
    is_alone, found = sum(isinstance(leaf, Tensor) for _, leaf in leaves) == 1, []
    for path, leaf in leaves:
        keys = tuple(plain(pytree.keystr((step,))) for step in path)
        if label:
            keys = (plain(label), *(() if is_alone else keys))
        elif all(isinstance(step, pytree.SequenceKey) for step in path):
            keys = ()
        found.append(Given(leaf, file, keys, is_alone, bool(label)))
    is_numbered = all(each.number is not None for each in found)
    return sorted(found, key=lambda each: each.number or 0) if is_numbered else found


def in_order(
    given: Sequence[Given], inputs: Sequence[Any], names: Sequence[str], method: str
) -> list[Tensor]:
    """The tensors in the order of the inputs. `names` are those of the tensor inputs, if known."""
    _require_same_numbers(given, inputs, method)
    infos = [info for info in inputs if isinstance(info, TensorInfo)]
    tensors = [each for each in given if isinstance(each.value, Tensor)]
    if len(tensors) != len(infos) or len(infos) == 1:
        return [each.value for each in tensors]  # A wrong count is told with the inputs' types.
    placed: dict[int, Given] = {}
    unnamed, wanted = [], list(map(plain, names))
    for each in tensors:
        position = _named_position(each, wanted)
        if position is None and _goes_by_order(each):
            unnamed.append(each)
            continue
        position = _only_fit(each, infos, names, method) if position is None else position
        if (other := placed.setdefault(position, each)) is not each:
            name = names[position] if names else position
            raise InputError(f"{other} and {each} are both input {name} of {method}")
    free = [position for position in range(len(infos)) if position not in placed]
    by_order = dict(zip(free, unnamed, strict=True))
    _require_order_as_named(by_order, names)
    return [each.value for _, each in sorted((placed | by_order).items())]


def _named_position(given: Given, wanted: list[str]) -> int | None:
    """A path's start may be a place among the arguments, which the input's name leaves out."""
    if given.number is not None:
        return wanted.index(given.keys[0]) if given.keys[0] in wanted else None
    for start, key in enumerate(given.keys):
        position = position_of("_".join(given.keys[start:]), wanted)
        if position is not None or not key.isdecimal():
            return position
    return None


def _goes_by_order(given: Given) -> bool:
    """The order of files and of a list is the user's choice. That of a dict may be chance."""
    return not given.is_labelled and (not given.keys or given.is_alone or given.number is not None)


def _only_fit(given: Given, infos: Sequence[TensorInfo], names: Sequence[str], method: str) -> int:
    """The one input that has the type and shape of a tensor whose name is unknown."""
    fitting = [position for position, info in enumerate(infos) if info.takes(given.value)]
    if len(fitting) == 1 and not (given.is_labelled and names):
        return fitting[0]
    if not names:
        raise InputError(
            f"cannot tell which input {given} is, since the program holds no input names: {method} "
            f"takes {', '.join(map(str, infos))}. Give one file for each in that order, or a list"
        )
    takes = ", ".join(f"{name} ({info})" for name, info in zip(names, infos, strict=True))
    raise InputError(
        f"cannot tell which input {given} is: {method} takes {takes}. "
        "Use those names, or give the tensors in that order without names"
    )


def _require_order_as_named(by_order: dict[int, Given], names: Sequence[str]) -> None:
    """Refuse `mask.npy ids.npy` for the inputs `ids` and `mask`."""
    wanted = list(map(plain, names))
    stems = {at: plain(each.file.stem) for at, each in by_order.items() if each.is_alone}
    for position, stem in stems.items():
        if stem in wanted and stems.get(wanted.index(stem)) != stem:
            file = by_order[position].file
            raise InputError(
                f"{file} has the name of input {stem}, and the place of input {names[position]}: "
                f"give the files in the order {', '.join(names)}, or as NAME=FILE"
            )


def _require_same_numbers(given: Sequence[Given], inputs: Sequence[Any], method: str) -> None:
    """A program holds the numbers that it was exported with, and would run on those instead."""
    fixed = [value for value in inputs if isinstance(value, _NUMBERS)]
    numbers = [each for each in given if isinstance(each.value, _NUMBERS)]
    is_in_order = len(numbers) == len(fixed) and not any(each.keys for each in numbers)
    for position, each in enumerate(numbers if fixed else ()):
        allowed = [fixed[position]] if is_in_order else fixed
        if each.value not in allowed:
            raise InputError(
                f"{each} gives {each.value!r} for an input that is no tensor, and {method} takes "
                f"only {' or '.join(map(repr, allowed))} there, as it was exported"
            )
