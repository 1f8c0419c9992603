"""Finds the ops that the user means by a module, a module type, a path, an op or "path@node"."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import InputError
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.origin import Origin
from lowerdeck.passes.lengths import MAX_DETECTIONS

# Names that cover several of export's ops.
_FAMILIES = {
    "convolution": re.compile(r"conv(_transpose)?[123]d|_?convolution"),
    "addmm": re.compile("addmm|linear"),
}


@dataclass(frozen=True)
class Choices:
    """What the user asked for some of the ops. `models` are what the selectors refer to."""

    keep_on_host: Any
    precision: Mapping[Any, str]
    models: Sequence[Any]
    max_detections: int | None = None

    def __post_init__(self) -> None:
        most = self.max_detections
        if most is not None and (type(most) is not int or most < 1):
            raise InputError(f"max_detections must be a whole number, 1 or more, not {most!r}")
        object.__setattr__(self, "keep_on_host", _as_selectors(self.keep_on_host))

    def check_names(self, targets: Collection[Targets]) -> None:
        schemes = (scheme for each in targets for scheme in each.named_schemes)
        names = dict.fromkeys(["float", *(scheme.name for scheme in schemes)])
        whose = " or ".join(dict.fromkeys(map(str, targets)))
        for name in self.precision.values():
            if name not in names:
                raise InputError(f"precision: {whose} has no {name!r}; it has {', '.join(names)}")

    def apply(self, programs: Sequence[ExportedProgram], strict: bool) -> None:
        """If `strict`, a selector that matches nothing is an error."""
        for program in programs:
            program.graph_module.meta[MAX_DETECTIONS] = self.max_detections
        nodes = [node for program in programs for node in program.graph.nodes]
        origins = [node.meta["origin"] for node in nodes if "origin" in node.meta]
        wanted: list[Any] = [("keep_on_host", selector, True) for selector in self.keep_on_host]
        wanted += [("precision", selector, name) for selector, name in self.precision.items()]
        for option, selector, value in wanted:
            found = list(filter(_matcher(selector, self.models, option), origins))
            if strict and not found:
                raise InputError(
                    f"{option}: {_describe(selector)} matches no module or op in the model"
                )
            for origin in found:
                setattr(origin, option, value)


def _as_selectors(given: Any) -> list[Any]:
    single = isinstance(given, str | torch.nn.Module) or not isinstance(given, Iterable)
    single = single or isinstance(given, torch._ops.OpOverloadPacket)
    return [] if given is None else [given] if single else list(given)


def _matcher(selector: Any, models: Sequence[Any], option: str) -> Callable[[Origin], bool]:
    modules = [
        named
        for model in models
        if isinstance(model, torch.nn.Module)
        for named in model.named_modules(remove_duplicate=False)
    ]
    if isinstance(selector, torch.nn.Module):
        if not modules:
            raise InputError(
                f"{option}: an exported program has no module objects; give a path or a type"
            )
        return _inside({path for path, module in modules if module is selector}, set())
    if isinstance(selector, type):
        paths = {path for path, module in modules if isinstance(module, selector)}
        return _inside(paths, {f"{selector.__module__}.{selector.__qualname__}"})
    if not (isinstance(selector, str) or callable(selector)):
        raise InputError(f"{option} takes modules, module types, paths or ops, not {selector!r}")
    if not isinstance(selector, str):
        return _is_op(getattr(selector, "__name__", "").removeprefix("aten."))
    path, at_sign, name = selector.rpartition("@")
    if at_sign:
        return lambda origin: (origin.module, origin.name) == (path, name)
    is_op, inside = _is_op(selector), _inside({selector}, {selector})
    return lambda origin: inside(origin) or is_op(origin)


def _inside(paths: set[str], kinds: set[str]) -> Callable[[Origin], bool]:
    prefixes = tuple(f"{path}." for path in paths)
    return lambda origin: any(
        path in paths
        or path.startswith(prefixes)
        or kind in kinds
        or kind.rpartition(".")[2] in kinds
        for path, kind in origin.modules
    )


def _is_op(name: str) -> Callable[[Origin], bool]:
    """Overloads and in-place twins count as one op: "add", "aten.add.Tensor" and "aten::add_"."""
    parts = name.replace("::", ".").split(".")
    has_namespace = len(parts) == 3 or (len(parts) == 2 and parts[0] in dir(torch.ops))
    base = parts[has_namespace].strip("_")
    pattern = _FAMILIES.get(base) or re.compile(re.escape(base))
    known = len(parts) <= has_namespace + 1 or not parts[-1].isdigit()
    return lambda origin: known and bool(pattern.fullmatch(origin.op.split(".")[-2:][0].strip("_")))


def _describe(selector: Any) -> str:
    return type(selector).__name__ if isinstance(selector, torch.nn.Module) else repr(selector)
