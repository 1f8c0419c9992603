"""Cases: each is one model in one configuration, built from a seed that its name fixes."""

import functools
import importlib
import pkgutil
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lowerdeck.errors import InputError, first_line

_GROUPS = ("operators", "layers", "reported", "models", "field", "blocks")


class Sample(NamedTuple):
    model: torch.nn.Module
    inputs: tuple[Any, ...]
    dynamic_shapes: Any = None


class SavedSample(Sample):
    """One that is lowered from a .pt2 file."""


@dataclass(frozen=True)
class Case:
    """`build` returns a module and its inputs, and may add dynamic shapes."""

    name: str
    build: Callable[[], tuple[Any, ...]]

    def sample(self) -> Sample:
        with torch.random.fork_rng(devices=[]):
            seed(self.name)
            built = self.build()
        sample = built if isinstance(built, Sample) else Sample(*built)
        sample.model.eval()
        return sample


def seed(name: str) -> None:
    torch.manual_seed(zlib.crc32(name.encode(errors="replace")))


def built_in() -> Iterable[Case]:
    return [
        case for group in _GROUPS for case in importlib.import_module(f"{__name__}.{group}").CASES
    ]


@functools.cache
def load_cases(sources: tuple[str, ...]) -> dict[str, Case]:
    """Each source is "module:name", for some cases or a function that returns them.

    Whole numbers after a further colon, such as ":0,100", are that function's arguments.
    """
    cases: dict[str, Case] = {}
    for source in sources:
        try:
            module, name, *numbers = source.replace(",", ":").split(":")
            found = pkgutil.resolve_name(f"{module}:{name}")
            found = list(found(*map(int, numbers)) if callable(found) else found)
        except Exception as error:
            raise InputError(f"cannot load the cases {source}: {first_line(error)}") from error
        for case in found:
            if cases.setdefault(case.name, case) is not case:
                raise InputError(f"two cases are called {case.name}")
    return cases
