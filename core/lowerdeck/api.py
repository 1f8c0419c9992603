"""`lowerdeck.lower`."""

import functools
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck import registry
from lowerdeck.driver.floor import Floor, meet
from lowerdeck.driver.loop import require_runnable, settle
from lowerdeck.driver.program import Program
from lowerdeck.errors import InputError
from lowerdeck.ir.eager import Snapshot
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.signature import example_inputs as stored_example
from lowerdeck.ir.signature import flatten_inputs, named_call, split_arguments
from lowerdeck.ir.state import Slots
from lowerdeck.lowered import Lowered
from lowerdeck.passes.manager import Pass
from lowerdeck.pipeline import frontend
from lowerdeck.pipeline.cautions import cautions
from lowerdeck.pipeline.choices import Choices
from lowerdeck.pipeline.driver import Driver
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.pipeline.preparation import working_copy
from lowerdeck.pipeline.state import hold_state, shared_slots
from lowerdeck.pipeline.target_choice import targets_by_method
from lowerdeck.quantize.calibration import Calibration, Method
from lowerdeck.quantize.sequences import CallSequence, SequenceCalibration
from lowerdeck.recovery import steps as recovery
from lowerdeck.recovery.tally import Metric
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck.util.lock import one_at_a_time
from lowerdeck.util.replay import replayable
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify.export_check import guards_against_one, require_state_in_buffers

Model = torch.nn.Module | ExportedProgram


@one_at_a_time
def lower(
    model: Model | Mapping[str, Model],
    example_inputs: Any = None,
    target: str | Target | Mapping[str, str | Target] = "xnnpack-fp32",
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Iterable[Any] | None = None,
    calibration_method: Method = "histogram",
    keep_on_host: Any = None,
    precision: Mapping[Any, str] | None = None,
    runner: str | Runner | None = None,
    passes: Iterable[Pass] = (),
    external_weights: bool = False,
    verify: bool | Sequence[Any] = True,
    repair: bool = True,
    fallback: str | Target | Mapping[str, str | Target] | None = None,
    constant_methods: Mapping[str, Any] | None = None,
    max_detections: int | None = None,
    recover: bool = False,
    min_snr_db: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
) -> Lowered:
    """Lower a model to an ExecuTorch program for `target`. The model is not changed.

    For several methods, `model` maps their names to modules or programs, and `example_inputs`,
    `example_kwargs`, `dynamic_shapes` and `calibration` map the same names to their values.
    `keep_on_host` lists, and `precision` is keyed by, modules, module types, module paths or ops.
    With `runner`, the host keeps to that runner's kernels. `passes` run first, on a copy of the
    exported program. With `external_weights`, `save` puts the weights in a .ptd file.
    `fallback` is a second target, for what the first refuses and what `keep_on_host` names. Either
    may be a dict by method name.
    With `verify`, the program is run and compared with PyTorch: on the examples and their like, or
    on these calls, if it is a list. With `repair`, an op that is miscompiled or overflows fp16 is
    worked around. A program that stays wrong raises `VerificationError`.
    Methods share the mutable buffers that their modules share. Their `calibration` may be one
    sequence of calls, each a method's name and its inputs. `constant_methods` maps the names of
    more methods to the values that they return.
    With `max_detections`, torchvision's `nms` keeps no more than that many boxes, the best ones.
    `recover` spends time and the calibration data on losing less accuracy, in the same formats.
    With `min_snr_db`, or `metric(actual, expected)` and `min_metric`, the cheapest ops are widened
    until the program reaches that on the calibration data. `Lowered.precision` repeats the choice.
    """
    arguments = dict(locals())
    if floor := Floor(min_snr_db, metric, min_metric):
        return _lowered_to(floor, arguments)
    if calibration_method not in get_args(Method):
        raise InputError(f"calibration_method must be one of {', '.join(get_args(Method))}")
    if not isinstance(verify, bool | list | tuple):
        raise InputError(f"verify must be True, False or a list of calls, not {verify!r}")
    calls = _sequence_of(calibration, model)
    options = (example_inputs, example_kwargs, dynamic_shapes, None if calls else calibration)
    models, (inputs, keywords, shapes, batches) = _by_method(model, options)
    _check_constants(constant_methods or {}, models)
    targets = targets_by_method(list(models), target, fallback)

    stopwatch = Stopwatch()
    stage, driver = stopwatch.stage, Driver(stopwatch)
    with stage("export"):
        sources = {
            name: frontend.export(each, inputs.get(name), keywords.get(name), shapes.get(name))
            for name, each in models.items()
        }
        examples = {
            name: _example(p, inputs.get(name), keywords.get(name)) for name, p in sources.items()
        }
    own_passes, choices = (
        list(passes),
        Choices(keep_on_host, precision or {}, list(models.values()), max_detections),
    )

    def prepare(name: str, driver: Driver) -> ExportedProgram:
        program = working_copy(sources[name], own_passes, driver)
        hold_state(program, slots[name])
        choices.apply([program], strict=False)
        return program

    with stage("canonicalize"):
        choices.check_names(targets.values())
        for name, source in sources.items():
            static = (each.name for each in targets[name] if not each.dynamic_shapes)
            frontend.check_lowerable(source, next(static, None))
            frontend.restore_size_facts(source)
    programs = {name: working_copy(each, own_passes, driver) for name, each in sources.items()}
    with stage("canonicalize"):
        slots = shared_slots(programs)
        for name, program in programs.items():
            hold_state(program, slots[name])
        choices.apply(list(programs.values()), strict=True)
    runner = registry.runner_class(runner)() if isinstance(runner, str) else runner
    main = next(iter(targets.values())).main
    kernels = main.host_kernels(runner.kernels() if runner else None)
    host, methods = Host(kernels, main.check_on_host), {}
    modules = {}
    for name, program in programs.items():
        modules[name] = frontend.module_of(sources[name])
        sources[name] = frontend.with_first_state(sources[name], program)
        _check_export(sources[name], modules[name], examples[name])
    sequence = CallSequence(calls or _taking_turns(batches, slots), sources, examples, slots)
    pipelines = {}
    for name, program in programs.items():
        data = Calibration(sources[name], examples[name], batches.get(name), calibration_method)
        if calls is not None or slots[name]:
            data = SequenceCalibration(name, sequence, calibration_method)
        pipelines[name] = Pipeline(name, program, targets[name], host, data, driver)
    if recover:
        with stage("recover"):
            pipelines = recovery.recover(pipelines)
    for name, pipeline in pipelines.items():
        methods[name] = LoweredMethod(
            sources[name],
            examples[name],
            pipeline,
            pipeline.plan(),
            functools.partial(prepare, name),
            modules[name],
            slots[name],
        )
        if verify is not False and (module := modules[name]) and (example := examples[name]):
            with stage("verify"):
                found = guards_against_one(module, sources[name], example)
                methods[name].guards.on_runtime += found

    def emit() -> Program:
        program = Program(methods, stopwatch, external_weights, constant_methods)
        return require_runnable(program, host, runner)

    program, verification = settle(methods, emit, stopwatch, verify, repair)
    lowered = Lowered(program, verification)
    if verification:
        with stage("verify"):
            verification.rank_layers(only_if_poor=True)
            verification.conclude(lowered.report)
        lowered._warn_of(verification)
    for warning in (each for method in methods.values() for each in cautions(method)):
        lowered.report.warnings.append(warning)
        warnings.warn(warning, stacklevel=3)
    lowered.precision = dict(precision or {})
    return lowered


def _lowered_to(floor: Floor, arguments: dict[str, Any]) -> Lowered:
    """Lowers several times, so each argument has to last."""
    given = {name: each for name, each in arguments.items() if name not in vars(floor)}
    data, precision = given.pop("calibration"), dict(given.pop("precision") or {})
    is_by_method = isinstance(data, Mapping)
    data = {name: replayable(x) for name, x in data.items()} if is_by_method else replayable(data)
    given |= {name: list(x) for name, x in given.items() if isinstance(x, Iterator)}
    return meet(
        floor, lambda more: lower(**given, calibration=data, precision={**precision, **more})
    )


def _sequence_of(calibration: Any, model: Any) -> list[tuple[str, Any]] | None:
    """For several methods, calibration that is not given by method is a sequence of calls."""
    if calibration is None or isinstance(calibration, Mapping) or not isinstance(model, Mapping):
        return None
    calls = list(map(named_call, calibration))
    if not calls or not all(name in model for name, _ in calls):
        raise InputError(
            f"with several methods, calibration must be a dict keyed by method name "
            f"({', '.join(model)}), or a sequence of pairs of such a name and inputs"
        )
    return [(str(name), batch) for name, batch in calls]


def _taking_turns(batches: Mapping[str, Any], slots: Mapping[str, Slots]) -> list[tuple[str, Any]]:
    """One batch of each method that shares state, and then the next of each."""
    own = [[(name, each) for each in batches.get(name) or ()] for name in slots if slots[name]]
    return [call for turn in itertools.zip_longest(*own) for call in turn if call]


def _check_constants(constant_methods: Mapping[str, Any], methods: Collection[str]) -> None:
    for name, value in constant_methods.items():
        if not isinstance(name, str) or name in methods:
            raise InputError(f"constant_methods: {name!r} is not a name that is still free")
        leaves = pytree.tree_leaves(value)
        if any(isinstance(x, int) and not -(2**63) <= x < 2**63 for x in leaves):
            raise InputError(f"constant_methods: {name} does not fit in 64 bits")
        if not leaves or not all(isinstance(x, torch.Tensor | int | float | str) for x in leaves):
            raise InputError(
                f"constant_methods: {name} must be a number, a string, a tensor or a list of those"
            )


def _by_method(model: Any, options: tuple[Any, ...]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if not isinstance(model, Mapping):
        return {"forward": model}, [{"forward": option} for option in options]
    if not model:
        raise InputError("there are no methods to lower")
    for option in options:
        if option is not None and not (isinstance(option, Mapping) and set(option) <= set(model)):
            raise InputError(
                "with several methods, example inputs, dynamic shapes and calibration must be "
                f"dicts keyed by method name ({', '.join(model)})"
            )
    return dict(model), [dict(option or {}) for option in options]


def _example(program: ExportedProgram, inputs: Any, keywords: Any) -> list[Any] | None:
    if inputs is None and keywords is None:
        flat = stored_example(program)
    else:
        args, kwargs = split_arguments(() if inputs is None else inputs)
        flat = flatten_inputs(program, args, kwargs | dict(keywords or {}))
    # The user's own calls may write to them.
    return None if flat is None else [private_copy(value) for value in flat]


def _check_export(source: ExportedProgram, module: Snapshot | None, example: Any) -> None:
    """Refuses a graph that is not the model."""
    if example is not None:
        Guards(source).require(example)
    if module:
        require_state_in_buffers(module, source, example)
