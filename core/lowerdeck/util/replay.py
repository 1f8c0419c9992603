"""Lets data that can be read only once, such as a generator's, be read again."""

import itertools
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

_MOST_IN_MEMORY = 2**25


def replayable(items: Any) -> Any:
    return _Replay(items) if isinstance(items, Iterator) else items


class _Replay(Iterable[Any]):
    """Writes each item down as it comes, to a temporary file once there are many."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._starts = source, [0]
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        for position in itertools.count():
            self._file.seek(self._starts[position])
            if position + 1 < len(self._starts):
                yield pickle.load(self._file)
                continue
            try:
                item = next(self._source)
            except StopIteration:
                return
            # A slice would be written with all of the tensor that it is from.
            own = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), item)
            pickle.dump(own, self._file)
            self._starts.append(self._file.tell())
            yield item
