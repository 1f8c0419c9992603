"""Finds flows: the backends', the stock ones, and those of the `lowerdeck.flows` entry point."""

import functools
import pkgutil
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from lowerdeck import registry
from lowerdeck.errors import InputError, first_line

if TYPE_CHECKING:
    from lowerdeck.suite.flows import Flow


class FlowUnavailable(Exception):
    """The flow exists, and cannot be used here."""


@functools.cache
def _by_source() -> dict[str, "list[Flow] | str"]:
    """Each source's flows, or why it does not import."""
    sources = {b.name: f"{b.flows}:FLOWS" for b in registry.backends() if b.flows}
    sources["stock"] = "lowerdeck.suite.stock_flows:FLOWS"
    sources |= {entry.name: entry.value for entry in entry_points(group="lowerdeck.flows")}
    found: dict[str, list[Flow] | str] = dict(registry.broken_plugins())
    for name, path in sources.items():
        try:
            flows = pkgutil.resolve_name(path)
            found[name] = list(flows) if isinstance(flows, list | tuple) else [flows]
        except Exception as error:
            found[name] = first_line(error)
    return found


def flow_names(source: str | None = None) -> list[str]:
    """A source that does not import stands for its flows under its own name."""
    sources = _by_source()
    if source is not None and source not in sources:
        raise InputError(f"no backend {source!r} has flows; those that do are {', '.join(sources)}")
    chosen = {name: flows for name, flows in sources.items() if source in (None, name)}
    return [
        n
        for name, flows in chosen.items()
        for n in ([name] if isinstance(flows, str) else [f.name for f in flows])
    ]


def find_flow(name: str) -> "Flow":
    """`name` is a registered flow's, or "module:attribute"."""
    if ":" in name:
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:
            raise FlowUnavailable(first_line(error)) from error
    for flows in _by_source().values():
        for flow in () if isinstance(flows, str) else flows:
            if flow.name == name:
                return flow
    owners = [name, *(backend.name for backend in registry.backends() if name in backend.targets)]
    for problem in map(_by_source().get, owners):
        if isinstance(problem, str):
            raise FlowUnavailable(problem)
    raise InputError(f"unknown flow {name!r}; the flows are {', '.join(flow_names())}")
