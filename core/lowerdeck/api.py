"""`lowerdeck.lower`."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch
from torch.export import ExportedProgram

from lowerdeck import registry
from lowerdeck.errors import ExecutionError, InputError, LoweringError, UnsupportedError
from lowerdeck.ir.eager import Snapshot
from lowerdeck.ir.evaluate import Evaluator, private_copy
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.nodes import dtype_of, is_tensor
from lowerdeck.ir.signature import example_inputs as stored_example
from lowerdeck.ir.signature import flatten_inputs, split_arguments
from lowerdeck.lowered import Lowered
from lowerdeck.passes.manager import Pass
from lowerdeck.pipeline import frontend
from lowerdeck.pipeline.choices import Choices
from lowerdeck.pipeline.driver import Driver
from lowerdeck.pipeline.host import Host
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.pipeline.preparation import working_copy
from lowerdeck.pipeline.summary import costs_of
from lowerdeck.pipeline.target_choice import targets_by_method
from lowerdeck.pte import Pte, is_built_in
from lowerdeck.quantize.calibration import Calibration, Method
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck.util.lock import one_at_a_time
from lowerdeck.util.stopwatch import Stopwatch
from lowerdeck.verify import trial_run
from lowerdeck.verify.export_check import require_state_in_buffers
from lowerdeck.verify.repair import Repairer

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
    repair: bool = False,
    fallback: str | Target | Mapping[str, str | Target] | None = None,
) -> Lowered:
    """Lower a model to an ExecuTorch program for `target`. The model is not changed.

    For several methods, `model` maps their names to modules or programs, and `example_inputs`,
    `example_kwargs`, `dynamic_shapes` and `calibration` map the same names to their values.
    `keep_on_host` lists, and `precision` is keyed by, modules, module types, module paths or ops.
    With `runner`, the host keeps to that runner's kernels. `passes` run first, on a copy of the
    exported program. With `external_weights`, `save` puts the weights in a .ptd file.
    `fallback` is a second target, for what the first refuses and what `keep_on_host` names. Either
    may be a dict by method name.
    With `repair`, the compiled partitions are run here, and a miscompiled op is worked around.
    """
    if calibration_method not in get_args(Method):
        raise InputError(f"calibration_method must be one of {', '.join(get_args(Method))}")
    options = (example_inputs, example_kwargs, dynamic_shapes, calibration)
    models, (inputs, keywords, shapes, batches) = _by_method(model, options)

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
        Choices(keep_on_host, precision or {}, list(models.values())),
    )

    def prepare(name: str, driver: Driver) -> ExportedProgram:
        program = working_copy(sources[name], own_passes, driver)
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
        frontend.check_separate_state(programs)
        choices.apply(list(programs.values()), strict=True)
    runner = registry.runner_class(runner)() if isinstance(runner, str) else runner
    main = next(iter(targets.values())).main
    kernels = main.host_kernels(runner.kernels() if runner else None)
    host, methods = Host(kernels, main.check_on_host), {}
    for name, program in programs.items():
        module, example = frontend.module_of(sources[name]), examples[name]
        source = sources[name] = frontend.with_first_state(sources[name], program)
        told = _check_export(source, module, example)
        data = Calibration(source, example, batches.get(name), calibration_method)
        pipeline = Pipeline(name, program, targets[name], host, data, driver)
        again = functools.partial(prepare, name)
        methods[name] = LoweredMethod(
            source, example, pipeline, pipeline.plan(), again, module, told
        )
    lowered = _proven(methods, stopwatch)
    if runner:
        runner.check_delegates(Pte(lowered.buffer))
    repairers = [Repairer(method, stopwatch) for method in methods.values() if repair]
    for repairer in repairers:
        while repairer.mend(lowered._load):
            lowered = _proven(methods, stopwatch)
    for kernel in lowered.report.kernels:
        # Every op has been placed, so this is a write to a buffer or a conversion at an edge.
        if kernel not in host and not is_built_in(kernel):
            ops = (op for method in methods.values() if (op := method.op_that_needs(kernel)))
            raise UnsupportedError(
                f"{next(ops, 'the program')} needs {kernel}, which {main.name}'s host lacks"
            )
    if external_weights:
        # Split only now: a trial run from a .ptd would hold one more copy of the weights.
        del lowered
        with stage("emit"):
            lowered = Lowered(methods, stopwatch, external_weights=True)
    for warning in filter(None, (repairer.warning for repairer in repairers)):
        lowered.report.warnings.append(warning)
        warnings.warn(warning, stacklevel=2)
    return lowered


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


def _check_export(source: ExportedProgram, module: Snapshot | None, example: Any) -> list[str]:
    """Refuses a graph that is not the model, and gives warnings where it may not be."""
    guards = Guards(source)
    if example is not None:
        guards.require(example)
    state = module and require_state_in_buffers(module, source, example)
    told = [each for each in (guards.warning, state) if each]
    for warning in told:
        warnings.warn(warning, stacklevel=4)
    return told


def _proven(methods: dict[str, LoweredMethod], stopwatch: Stopwatch) -> Lowered:
    """One run of the whole program is cheap. Only if it fails is each part tried by itself."""

    def emitted() -> Lowered:
        with stopwatch.stage("compile"):
            target.link([list(method.plan.delegates.values()) for method in methods.values()])
        with stopwatch.stage("emit"):
            return Lowered(methods, stopwatch, external_weights=False)

    for target, cost in costs_of(methods):
        target.accept(cost)
    lowered = emitted()
    is_cheap = all(each.trial_run for m in methods.values() for each in m.pipeline.targets)
    # Which of the host's kernels take complex values is known only by trying.
    steps = (step for method in methods.values() for step in method.plan.steps)
    is_doubtful = any(is_tensor(step) and dtype_of(step).is_complex for step in steps)  # type: ignore[arg-type]
    if not (is_cheap or is_doubtful) or _trial_failure(lowered, methods, stopwatch) is None:
        return lowered
    for method in methods.values():
        prove = functools.partial(trial_run.prove_delegate, method.plan.editor)
        method.plan = method.pipeline.plan(prove)
    lowered = emitted()
    if failure := _trial_failure(lowered, methods, stopwatch):
        method, error = failure
        with stopwatch.stage("trial"):
            trial_run.blame_host_op(method.pipeline, method.plan, method.trial_inputs)
        raise LoweringError(f"the runtime rejects the emitted program: {error}", "trial")
    return lowered


def _trial_failure(
    lowered: Lowered, methods: dict[str, LoweredMethod], stopwatch: Stopwatch
) -> tuple[LoweredMethod, ExecutionError] | None:
    with stopwatch.stage("trial"):
        executor = lowered._load()
        for name, method in methods.items():
            try:
                executor.run(name, method.as_stored(method.trial_inputs))
            except ExecutionError as error:
                try:
                    Evaluator(method.source)(method.trial_inputs)
                except Exception:
                    continue  # PyTorch refuses these inputs too, so they prove nothing.
                return method, error
    return None
