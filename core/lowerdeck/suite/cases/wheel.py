"""The operator tests that ship in the executorch wheel, with one case for each module they try."""

import contextlib
import copy
import functools
import importlib
import inspect
import itertools
import pkgutil
import types
import unittest
from collections.abc import Iterator
from typing import Any

import torch

from lowerdeck.suite.cases import Case, seed

_PACKAGE = "executorch.backends.test.suite.operators"


class _Recorder:
    """Takes the place of the wheel's test runner, and keeps what it is asked to run."""

    # A few tests ask about the flow, and would leave modules out for a quantized one.
    _flow = types.SimpleNamespace(name="", backend="", quantize=False)

    def __init__(self) -> None:
        self.samples: list[tuple[Any, ...]] = []

    def lower_and_run_model(
        self, model: Any, inputs: Any, dynamic_shapes: Any = None, **_: Any
    ) -> None:
        self.samples.append(copy.deepcopy((model, tuple(inputs), dynamic_shapes)))


def cases() -> Iterator[Case]:
    for entry in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
        module = importlib.import_module(f"{_PACKAGE}.{entry.name}")
        for name, test in inspect.getmembers(module, inspect.isfunction):
            if name.startswith("test"):
                yield from _recorded(
                    f"wheel/{entry.name.removeprefix('test_')}/{name.removeprefix('test_')}", test
                )


def _recorded(name: str, test: Any) -> Iterator[Case]:
    recorder = _Recorder()
    grids = dict(
        mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"
    )
    # The wheel skips its tests of NaNs and infinities, which it does not hold backends to.
    with torch.random.fork_rng(devices=[]), contextlib.suppress(unittest.SkipTest):
        seed(name)
        for values in itertools.product(*grids.values()):
            test(recorder, **dict(zip(grids, values, strict=True)))
    for index, sample in enumerate(recorder.samples):
        yield Case(f"{name}/{index}", functools.partial(copy.deepcopy, sample))
