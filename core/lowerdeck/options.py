"""The options of a lowering, declared once for `lower`, the commands and `lowerdeck.toml`."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from lowerdeck import registry
from lowerdeck.errors import InputError

CalibrationMethod = Literal["histogram", "minmax"]
# Takes the program's result and the model's, each as the model returns it. Higher is better.
Metric = Callable[[Any, Any], Any]
# As `calibration`: take ranges from the example inputs, and claim no accuracy.
EXAMPLE = "example"
_SELECTOR = "a module's path or class name, or an op such as aten.softmax"
_FUNCTION = "FILE.py:FUNCTION"


def option(default: Any, kind: Any, help: str, metavar: str = "", flag: str = "") -> Any:
    """A field that is also a flag, which takes a value of type `kind`."""
    described = {"kind": kind, "help": help, "metavar": metavar, "flag": flag}
    return field(default=default, metadata=described)


@dataclass(frozen=True)
class Feeding:
    """How a language model's `forward(tokens, start)` is run on a prompt, piece by piece."""

    longest: int  # that the tokens of all calls may be together
    is_padded: bool = False  # whether a short piece is filled up with -1
    first_token: int | None = None  # to put before a text that lacks it


@dataclass(frozen=True)
class Options:
    """Everything that the user asks of a lowering, apart from the model and its inputs."""

    target: Any = "xnnpack-fp32"  # a name or a `Target`, or a dict of them by method
    _: KW_ONLY
    calibration: Iterable[Any] | None = option(
        None,
        list[Path],
        "Real inputs: tensors, an image, a WAV file, lines of text, or a folder of those. "
        "Or `example`, for sizes and cycles only.",
    )
    calibration_method: CalibrationMethod = option("histogram", str, "histogram or minmax.")
    test_data: Iterable[Any] | None = option(
        None, list[Path], "More data, as for calibration, to judge the program on."
    )
    buckets: Mapping[str, Sequence[int]] | None = option(
        None, list[str], "The only sizes of a Dim, each compiled, behind one method.", "DIM=16,64"
    )
    keep_on_host: Any = option(None, list[str], f"Not to delegate: {_SELECTOR}.")
    precision: Mapping[Any, str] | None = option(
        None, list[str], f"The number format of some ops. WHAT is {_SELECTOR}.", "WHAT=float"
    )
    recover: bool | None = option(
        None, bool, "Win accuracy back in the same formats. By default, when it is needed."
    )
    min_snr_db: float | None = option(
        None, float, "The accuracy to reach, in place of the default bars. -inf takes any."
    )
    metric: Metric | None = option(
        None, str, "Scores (actual, expected); higher is better.", _FUNCTION
    )
    min_metric: float | None = option(
        None, float, "Widen the cheapest ops until the metric reaches this."
    )
    fallback: Any = option(None, str, "A second target, for what the first leaves to the host.")
    runner: Any = option(None, str, "Keep to this runner's kernels and delegates.")
    passes: Iterable[Any] = option(
        (), list[str], "A pass of your own, to run first.", "FILE.py:PASS", "pass"
    )
    verify: bool | Sequence[Any] = option(True, bool, "Check the result against PyTorch.")
    repair: bool = option(
        True, bool, "Work around an op that is miscompiled, or that overflows fp16."
    )
    external_weights: bool = option(False, bool, "Put the weights in a .ptd beside the .pte.")
    constant_methods: Mapping[str, Any] | None = option(
        None, list[str], "Add a method that returns this JSON or text.", "NAME=VALUE"
    )
    max_detections: int | None = option(
        None, int, "The most boxes that non-maximum suppression keeps."
    )
    cache: str = option("float", str, "float or int8, for a cache that the llm runner attends to.")
    dump_dir: str | Path | None = option(
        None, Path, "Write the graph after each pass that changed it."
    )
    feeding: Feeding | None = None

    def __post_init__(self) -> None:
        if self.cache not in ("float", "int8"):
            raise InputError(f"cache must be float or int8, not {self.cache!r}")
        object.__setattr__(self, "passes", tuple(self.passes))
        if isinstance(self.test_data, Iterator):  # Each attempt may read it.
            object.__setattr__(self, "test_data", list(self.test_data))
        if self.calibration_method not in (methods := get_args(CalibrationMethod)):
            raise InputError(f"calibration_method must be one of {', '.join(methods)}")
        if isinstance(self.calibration, str) and self.calibration != EXAMPLE:
            raise InputError(f'calibration takes batches or "{EXAMPLE}", not {self.calibration!r}')
        if not isinstance(self.verify, bool | list | tuple):
            raise InputError(f"verify must be True, False or a list of calls, not {self.verify!r}")
        if (most := self.max_detections) is not None and (type(most) is not int or most < 1):
            raise InputError(f"max_detections must be a whole number, 1 or more, not {most!r}")
        for name, sizes in self.buckets.items() if isinstance(self.buckets, Mapping) else ():
            is_list = isinstance(sizes, Collection) and all(type(n) is int and n > 0 for n in sizes)
            if not (is_list and sizes):
                raise InputError(f"buckets: {name} needs a list of sizes from 1 on, not {sizes!r}")
        if not isinstance(self.buckets, Mapping | None):
            raise InputError("buckets maps the name of each Dim to its sizes")
        if self.metric is None and self.min_metric is not None:
            raise InputError("min_metric needs a metric")
        if self.metric is not None and self.min_metric is None and self.test_data is None:
            raise InputError("a metric needs min_metric or test data")
        for name in ("min_snr_db", "min_metric"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value < math.inf):
                raise InputError(f"{name} must be a finite number or -inf, not {value!r}")

    def as_arguments(self, **changes: Any) -> dict[str, Any]:
        """The keyword arguments of `lowerdeck.lower`."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | changes

    @functools.cached_property
    def chosen_runner(self) -> Any:
        """The `Runner`, if there is one, also where `runner` only names it."""
        return registry.runner_class(self.runner)() if isinstance(self.runner, str) else self.runner
