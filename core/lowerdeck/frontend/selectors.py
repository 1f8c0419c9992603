"""Finds the ops that the user means by a module, a module type, a path, an op or "path@node"."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.errors import InputError
from lowerdeck.formats.targets import Targets
from lowerdeck.ir.origin import Origin
from lowerdeck.ir.treatments import treat
from lowerdeck.options import Options
from lowerdeck.passes.canonical.first_rows import parse_rows

# Names that cover several of export's ops.
_FAMILIES = {
    "convolution": re.compile(r"conv(_transpose)?[123]d|_?convolution"),
    "addmm": re.compile("addmm|linear"),
}


class Selection:
    """The user's `keep_on_host` and `precision`, whose selectors refer to `models`."""

    def __init__(self, options: Options, models: Sequence[Any] = ()) -> None:
        self._precision, self._models = dict(options.precision or {}), models
        self._wanted: list[Any] = [
            ("keep_on_host", x, True) for x in _as_selectors(options.keep_on_host)
        ]
        self._wanted += [("precision", *pair) for pair in self._precision.items()]
        # Like the choices of mixed precision, these apply only as ops are placed.
        self.single_ops = {k: v for k, v in self._precision.items() if "@" in str(k) == k}

    def require_formats(self, targets: Collection[Targets]) -> None:
        schemes = (scheme for each in targets for scheme in each.named_schemes)
        names = dict.fromkeys(["float", *(scheme.name for scheme in schemes)])
        whose = " or ".join(dict.fromkeys(map(str, targets)))
        for name in self._precision.values():
            if name not in names:
                raise InputError(f"precision: {whose} has no {name!r}; it has {', '.join(names)}")

    def require_matches(self, programs: Iterable[ExportedProgram]) -> None:
        for option, selector, _ in self._wanted:
            if not any(selected(each, selector, self._models, option) for each in programs):
                raise InputError(
                    f"{option}: {_describe(selector)} matches no module or op in the model"
                )

    def apply(self, program: ExportedProgram) -> None:
        for option, selector, value in self._wanted:
            if option != "precision" or selector not in self.single_ops:
                for node in selected(program, selector, self._models, option):
                    treat(node, **{option: value})


def selected(
    program: ExportedProgram, selector: Any, models: Sequence[Any] = (), option: str = "precision"
) -> list[Node]:
    """The nodes of a working copy that a selector means."""
    matches = _matcher(selector, models, option)
    return [n for n in program.graph.nodes if "origin" in n.meta and matches(n.meta["origin"])]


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
    if "@" in selector:
        return lambda origin: origin.selector == parse_rows(selector)[0]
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
    """Matches all variants of an op, given as "add", "aten.add.Tensor" or "aten::add_"."""
    parts = name.replace("::", ".").split(".")
    has_namespace = len(parts) == 3 or (len(parts) == 2 and parts[0] in dir(torch.ops))
    base = parts[has_namespace].strip("_")
    pattern = _FAMILIES.get(base) or re.compile(re.escape(base))
    known = len(parts) <= has_namespace + 1 or not parts[-1].isdigit()
    return lambda origin: known and bool(pattern.fullmatch(origin.op.split(".")[-2:][0].strip("_")))


def _describe(selector: Any) -> str:
    return type(selector).__name__ if isinstance(selector, torch.nn.Module) else repr(selector)
