"""Exports the user's methods, and brings each to the start of its first attempt."""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import InputError
from lowerdeck.execute.batches import choose_bucket
from lowerdeck.execute.own_kernels import is_users_kernel
from lowerdeck.formats.targets import Targets
from lowerdeck.frontend.buckets import Bucketed, ResizedBatches
from lowerdeck.frontend.export import export, module_of, restore_size_facts, with_first_state
from lowerdeck.frontend.lowerable import check_lowerable
from lowerdeck.frontend.preparation import working_copy
from lowerdeck.frontend.selectors import Selection, selected
from lowerdeck.frontend.shared_state import hold_state, shared_slots
from lowerdeck.frontend.target_choice import sharing_weights, targets_by_method
from lowerdeck.ir.buckets import Sizes, method_of
from lowerdeck.ir.evaluate import private_copy
from lowerdeck.ir.guards import Guards
from lowerdeck.ir.signature import example_inputs, flatten_inputs, named_call, split_arguments
from lowerdeck.ir.state import Slots
from lowerdeck.ir.treatments import treat
from lowerdeck.options import Options
from lowerdeck.passes.lengths.bounds import MAX_DETECTIONS
from lowerdeck.passes.managing.stages import StageRunner
from lowerdeck.pipeline.decisions import Decisions
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.planning import Pipeline
from lowerdeck.pipeline.sequence import canonicalize
from lowerdeck.quantize.caches import round_caches
from lowerdeck.quantize.calibration import Calibration
from lowerdeck.quantize.sequences import CallSequence, SequenceCalibration
from lowerdeck.runners import Runner
from lowerdeck.target import Target
from lowerdeck.util.replay import replayable
from lowerdeck.verify.export_check import guards_against_one, require_state_in_buffers


def methods_of(
    model: Any, inputs: Any, keywords: Any, shapes: Any, options: Options, stages: StageRunner
) -> dict[str, LoweredMethod]:
    calls, stopwatch = _calls_in_order(options.calibration, model), stages.stopwatch
    given = (model, inputs, keywords, shapes, None if calls else options.calibration)
    models, inputs, keywords, shapes, batches = (_by_method(each, model) for each in given)
    _check_constants(options.constant_methods or {}, models)
    targets = targets_by_method(list(models), options.target, options.fallback)
    selection = Selection(options, list(models.values()))
    selection.require_formats(targets.values())
    sources, examples, sizes = {}, {}, dict[str, list[Sizes]]()
    main, runner = next(iter(targets.values())).main, options.chosen_runner
    takes_buckets = main.reads_sizes(runner.kernels() if runner else None)
    if options.buckets and not takes_buckets:
        raise InputError("firmware has fixed sizes, so it has no buckets: give each size a method")
    with stopwatch.stage("export"):
        requests = {
            n: (x, inputs.get(n), keywords.get(n), shapes.get(n)) for n, x in models.items()
        }
        for name, source, sizes[name] in _exported(requests, options.buckets or {}, targets):
            own = (None, None) if sizes[name] else (inputs.get(name), keywords.get(name))
            sources[name], examples[name] = source, _example(source, *own)
            static = (each.name for each in targets[method_of(name)] if not each.dynamic_shapes)
            check_lowerable(source, next(static, None), takes_buckets)
            restore_size_facts(source)
    if any(sizes.values()) or (len(models) > 1 and _share_weights(sources.values())):
        targets = {name: sharing_weights(each) for name, each in targets.items()}
    targets = {name: targets[method_of(name)] for name in sources}
    if any(sizes.values()):
        batches = {
            name: each if isinstance(each, str | Tensor) else replayable(each)
            for name, each in batches.items()
        }
        batches = {
            n: ResizedBatches.of(batches.get(method_of(n)), x, sizes[n]) for n, x in sources.items()
        }
        calls = calls and [(choose_bucket(sources, name, batch), batch) for name, batch in calls]
    programs = {name: working_copy(each, options.passes, stages) for name, each in sources.items()}
    slots = shared_slots(programs)
    selection.require_matches(programs.values())

    def treated(name: str, program: ExportedProgram) -> ExportedProgram:
        program.graph_module.meta[MAX_DETECTIONS] = options.max_detections
        hold_state(program, slots[name])
        selection.apply(program)
        if name != method_of(name) and not targets[name].main.shares_processor:
            # Each size's delegates hold their own weights, and the host holds a table once.
            for node in selected(program, "aten.embedding"):
                treat(node, keep_on_host=True)
        return program

    def prepare(name: str, stages: StageRunner) -> ExportedProgram:
        return treated(name, working_copy(sources[name], options.passes, stages))

    modules = {name: module_of(each) for name, each in sources.items()}
    for name, program in programs.items():
        sources[name] = with_first_state(sources[name], treated(name, program))
    host = _host_of(main, runner)
    sequence = CallSequence(calls or _taking_turns(batches, slots), sources, examples, slots)
    methods, decisions = {}, Decisions(precision=selection.single_ops)
    rounding = round_caches if options.cache == "int8" else None
    for name, program in programs.items():
        source, example, module = sources[name], examples[name], modules[name]
        guards = Guards(source)
        if example is not None:
            guards.require(example)
        if module and example is not None:
            require_state_in_buffers(module, source, example)
            if options.verify is not False:
                guards.on_runtime += guards_against_one(module, source, example)
        data = Calibration(source, example, batches.get(name), options.calibration_method)
        if calls is not None or slots[name]:
            data = SequenceCalibration(
                name, sequence, batches.get(name), options.calibration_method
            )
        canonical = canonicalize(program, targets[name], host, stages)
        pipeline = Pipeline(name, canonical, targets[name], host, data, stages, decisions, rounding)
        again = functools.partial(prepare, name)
        methods[name] = LoweredMethod(source, example, pipeline, again, guards, module, slots[name])
    return methods


def _host_of(target: Target, runner: Runner | None) -> Host:
    if runner is None:
        return Host(target.host_kernels(None), target.check_on_host, takes_own_kernels=True)
    own = filter(is_users_kernel, runner.kernels())
    return Host({*target.host_kernels(runner.kernels()), *own}, target.check_on_host)


def _exported(
    requests: Mapping[str, tuple[Any, ...]],
    buckets: Mapping[str, Any],
    targets: Mapping[str, Targets],
) -> Iterator[tuple[str, ExportedProgram, list[Sizes]]]:
    """Each method, or each of its buckets, with the sizes that it is for if they are listed."""
    unused = set(buckets)
    for name, request in requests.items():
        bucketed = Bucketed(*request, buckets) if buckets else None  # type: ignore[call-arg]
        if not (bucketed and bucketed.listed):
            yield name, export(*request), []
            continue
        unused -= bucketed.listed.keys()
        is_one = all(each.enumerates_sizes for each in targets[name])
        yield from bucketed.all_sizes(name) if is_one else bucketed.each_size(name)
    if unused:
        raise InputError(
            f"buckets: dynamic_shapes has no Dim called {min(unused)}. In a saved program, name "
            "an axis as INPUT.AXIS"
        )


def _share_weights(programs: Iterable[ExportedProgram]) -> bool:
    held = [{x.data_ptr() for x in each.state_dict.values() if x.ndim > 1} for each in programs]
    return sum(map(len, held)) > len(set().union(*held))


def _calls_in_order(data: Any, model: Any) -> list[tuple[str, Any]] | None:
    """The named calls in some data, if it is for several methods and is not given by method."""
    if data is None or isinstance(data, Mapping | str) or not isinstance(model, Mapping):
        return None
    calls = list(map(named_call, data))
    if not calls or not all(name in model for name, _ in calls):
        raise InputError(
            f"with several methods, calibration must be a dict keyed by method name "
            f"({', '.join(model)}), or a sequence of pairs of such a name and inputs"
        )
    return [(str(name), batch) for name, batch in calls]


def _by_method(given: Any, model: Any) -> dict[str, Any]:
    if not isinstance(model, Mapping):
        return {"forward": given}
    if not model:
        raise InputError("there are no methods to lower")
    if isinstance(given, str):
        return dict.fromkeys(model, given)
    if given is not None and not (isinstance(given, Mapping) and set(given) <= set(model)):
        raise InputError(
            "with several methods, example inputs, dynamic shapes and calibration must be "
            f"dicts keyed by method name ({', '.join(model)})"
        )
    return dict(given or {})


def _taking_turns(batches: Mapping[str, Any], slots: Mapping[str, Slots]) -> list[tuple[str, Any]]:
    """One batch of each method that shares state, and then the next of each."""
    given = {name: x for name, x in batches.items() if slots[name] and not isinstance(x, str)}
    own = [[(name, each) for each in given.get(name) or ()] for name in slots]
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


def _example(program: ExportedProgram, inputs: Any, keywords: Any) -> list[Any] | None:
    if inputs is None and keywords is None:
        flat = example_inputs(program)
    else:
        args, kwargs = split_arguments(() if inputs is None else inputs)
        flat = flatten_inputs(program, args, kwargs | dict(keywords or {}))
    # The user's own calls may write to them.
    return None if flat is None else [private_copy(value) for value in flat]
