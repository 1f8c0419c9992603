"""Matches the names in a dict or an .npz with those of a model's inputs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

# What np.savez calls the arrays that it is given in order.
_POSITIONAL = re.compile(r"arr_\d+")
Named = tuple[str | None, Any]


@dataclass(frozen=True)
class Binding:
    values: list[Any]  # in the order of the inputs, and then any that are left over
    matched: int  # how many inputs found a value of their name


def named_values(content: Any) -> list[Named]:
    """The values in a nest. Those of a dict have names, made of their keys at every depth."""
    while isinstance(content, list | tuple) and len(content) == 1:
        (content,) = content
    if not isinstance(content, Mapping):
        # To pytree, a subclass of tuple is a leaf.
        nest = tuple(content) if isinstance(content, tuple) else content
        return [(None, leaf) for leaf in pytree.tree_leaves(nest)]
    return [
        (None if _POSITIONAL.fullmatch(str(key)) else f"{key}{pytree.keystr(path)}", leaf)
        for key, item in content.items()
        for path, leaf in pytree.tree_leaves_with_path(item)
    ]


def bind(given: Iterable[Named], names: Sequence[str]) -> Binding:
    """Each value goes to the input of its name. The others fill the remaining inputs in order."""
    placed: dict[int, Any] = {}
    rest, wanted = [], list(map(plain, names))
    for name, value in given:
        position = None if name is None else position_of(plain(name), wanted)
        if position is not None and position not in placed:
            placed[position] = value
        else:
            rest.append(value)
    for position in sorted(placed):
        rest.insert(position, placed[position])
    return Binding(rest, len(placed))


def plain(name: str) -> str:
    """Export names its inputs in lower case, with an underscore for any punctuation."""
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def position_of(name: str, wanted: list[str]) -> int | None:
    """Export calls the entry "ids" of the argument `batch` batch_ids, so an ending will do."""
    found = [at for at, each in enumerate(wanted) if each == name]
    found = found or [at for at, each in enumerate(wanted) if each.endswith(f"_{name}")]
    return found[0] if len(found) == 1 else None
