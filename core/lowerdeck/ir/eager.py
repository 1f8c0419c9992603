"""Runs the user's own module, from the state that it was lowered in, and leaves it alone."""

import collections
import contextlib
import copy
import operator
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.ir.draws import pinning
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.ir.state import Sharing
from lowerdeck.util.lock import TORCH

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque)
_DEEPEST_HOLDER = 3


class Snapshot:
    """The attributes of a module and of all within it. Tensors are shared, and nothing else is.

    Modules hold locks, hooks and closures that `deepcopy` would fail on or miss, so the module
    itself runs, with these attributes in place of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._holders = _holders(module)
        self._attributes = _copied([vars(holder) for _, holder in self._holders], lambda x: x)
        # Tensors that a call writes to, by their address. Only these are copied.
        self._written: dict[int, Tensor] = {}
        # The plain attributes that a call was seen to assign, by their paths.
        self.assigned: list[str] = []

    def keep_values(self, tensors: Collection[Tensor]) -> None:
        """The user may go on calling the module, which writes to these."""
        self._written |= {data.data_ptr(): private_copy(data) for data in tensors if data.numel()}

    def copied(self, own_tensors: bool = True) -> "Snapshot":
        """One that calls can change. With `own_tensors`, they may write to its buffers too."""

        def own(data: Tensor) -> Tensor:
            if not own_tensors or type(data) not in (Tensor, nn.Parameter):
                return data
            first = self._written.get(data.data_ptr())
            if first is None or (first.shape, first.dtype) != (data.shape, data.dtype):
                return data if isinstance(data, nn.Parameter) else private_copy(data)
            return first.clone()

        clone = copy.copy(self)
        clone._attributes = _copied(self._attributes, own)
        return clone

    @contextlib.contextmanager
    def in_place(self) -> Iterator[nn.Module]:
        with TORCH:
            self._swap()
            try:
                yield self.module
            finally:
                self._swap()

    def _swap(self) -> None:
        for (_, holder), attributes in zip(self._holders, self._attributes, strict=True):
            theirs = dict(vars(holder))
            for store, contents in ((vars(holder), dict(attributes)), (attributes, theirs)):
                store.update(contents)
                for name in store.keys() - contents.keys():
                    del store[name]

    def buffer_aliases(self) -> list[tuple[Any, str, str]]:
        """Each object that holds a buffer as an attribute, the attribute, and the buffer's path."""
        paths = {id(data): path for path, data in self.module.named_buffers()}
        return [
            (holder, name, paths[id(value)])
            for _, holder in self._holders
            for name, value in vars(holder).items()
            if id(value) in paths and not isinstance(holder, nn.Module)
        ]

    def plain_attributes(self) -> dict[str, list[Any]]:
        """What the module now holds besides buffers and parameters, which export cannot keep."""
        return {
            f"{path}.{name}".lstrip("."): pytree.tree_leaves(value)
            for path, holder in self._holders
            for name, value in vars(holder).items()
            if name not in _BOOKKEEPING and not name.startswith("_flat_weight")
        }

    def map_attribute(self, path: str, change: Callable[[Any], Any]) -> None:
        """Changes each value within one of `plain_attributes`."""
        owner, _, name = path.rpartition(".")
        for holder in (each for at, each in self._holders if at.lstrip(".") == owner):
            vars(holder)[name] = pytree.tree_map(change, vars(holder)[name])


_BOOKKEEPING = frozenset(vars(nn.Module()))


class Eager:
    """Is called like an `Evaluator` of `program`, which was exported from the snapshot's module."""

    def __init__(self, snapshot: Snapshot, program: ExportedProgram) -> None:
        self._state, self._spec = snapshot.copied(), program.call_spec.in_spec
        self.sharing, self._around_draws = Sharing(), pinning(program)
        self.around_model: Callable[[], Any] = contextlib.nullcontext  # covers its call alone
        self.inputs_after: list[Any] = []

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        self.inputs_after = [private_copy(value) for value in inputs]
        args, kwargs = pytree.tree_unflatten(self.inputs_after, self._spec)
        with self._state.in_place() as module, torch.no_grad(), _without_fused_attention():
            for name, data in self.sharing.written().items():
                operator.attrgetter(name)(module).copy_(data)
            with self.around_model(), self._around_draws():
                returned = module(*args, **kwargs)
            outputs = [private_copy(x) for x in pytree.tree_leaves(returned)]
            for name, slot in self.sharing.slots.items():
                self.sharing.values[slot] = operator.attrgetter(name)(module)
            return outputs

    def plain_attributes(self) -> dict[str, list[Any]]:
        with self._state.in_place():
            return self._state.plain_attributes()

    def map_attribute(self, path: str, change: Callable[[Any], Any]) -> None:
        with self._state.in_place():
            self._state.map_attribute(path, change)


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """PyTorch's fused transformer layers leave out padded positions, and export's do not."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


def _holders(root: nn.Module) -> list[tuple[str, Any]]:
    """The modules, and the objects of theirs that hold tensors, such as a cache."""
    found: dict[int, tuple[str, Any]] = {id(m): (path, m) for path, m in root.named_modules()}

    def visit(path: str, holder: Any, depth: int) -> bool:
        """Whether the object holds a tensor, or objects that do, as a cache holds its layers."""
        holds = False
        for name, held in vars(holder).items():
            for value in pytree.tree_leaves(held) if name not in _BOOKKEEPING else ():
                is_new = id(value) not in found and depth < _DEEPEST_HOLDER and _is_plain(value)
                if is_new and visit(f"{path}.{name}", value, depth + 1):
                    found[id(value)] = f"{path}.{name}", value
                holds = holds or isinstance(value, Tensor) or (is_new and id(value) in found)
        return holds

    for path, module in list(found.values()):
        visit(path, module, 0)
    return list(found.values())


def _is_plain(value: Any) -> bool:
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    is_foreign = isinstance(value, Tensor | torch.fx.Graph | types.ModuleType)
    return has_attributes and not (callable(value) or is_foreign)


def _copied(value: Any, tensor: Callable[[Tensor], Tensor]) -> Any:
    """Copies lists and dicts, and maps tensors. What was held twice still is."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) in done:
            return done[id(item)]
        if type(item) is tuple:
            return tuple(map(visit, item))
        if isinstance(item, Tensor):
            done[id(item)] = tensor(item)
        elif type(item) in _DICTS or type(item) in _SEQUENCES:
            clone = done[id(item)] = copy.copy(item)
            for key in item if type(item) in _DICTS else range(len(item)):
                clone[key] = visit(item[key])
        return done.get(id(item), item)

    return visit(value)
