"""Writes the report on what lowering did."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from lowerdeck.driver.report_warnings import warnings_about
from lowerdeck.formats import placement
from lowerdeck.ir import ops
from lowerdeck.ir.buckets import by_method
from lowerdeck.ir.guards import tests_of
from lowerdeck.ir.nodes import op_name
from lowerdeck.ir.opsets import LAYERS, MOVEMENT
from lowerdeck.ir.origin import Origin, origin_of
from lowerdeck.ir.program import is_text, results, user_inputs, user_outputs, written_inputs
from lowerdeck.ir.regions import OPENERS
from lowerdeck.ir.treatments import treatment_of
from lowerdeck.pipeline.decisions import Fault
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.plan import Plan
from lowerdeck.pte import TensorInfo, describe_value, kernel_name
from lowerdeck.report import (
    Fallback,
    IntegerTensor,
    Method,
    PartitionSummary,
    Port,
    Repair,
    Report,
    Substitution,
)
from lowerdeck.target import Delegate, Target
from lowerdeck.util.stopwatch import Stopwatch


def summarize(
    methods: Mapping[str, LoweredMethod], emitted: Any, size: int, stopwatch: Stopwatch
) -> Report:
    """`emitted` is the program in ExecuTorch's schema."""
    mains = [method.pipeline.targets.main for method in methods.values()]
    costs = [
        (target, target.total_cost([each for own in by_method for each in own]))
        for target, by_method in delegates_by_target(methods)
    ]
    executors = dict.fromkeys(target.executor for target, _ in costs)
    plans = {name: method.plan for name, method in methods.items()}
    warned = [each for method in methods.values() for each in warnings_about(method)]
    named = by_method(methods)
    computing = [plan for plan in emitted.execution_plan if plan.name in named]
    arenas = [
        sizes for plan in emitted.execution_plan if (sizes := plan.non_const_buffer_sizes[1:])
    ]
    return Report(
        target=", ".join(dict.fromkeys(target.name for target in mains)),
        options={key: v for target, _ in reversed(costs) for key, v in target.options().items()},
        executor=" and ".join(executors),
        bytes=size,
        arena_bytes=[max(bank) for bank in zip(*arenas, strict=True)],
        partitions=[summary for method in methods.values() for summary in _partitions(method)],
        fallbacks=[f for name, plan in plans.items() for f in fallbacks_of(name, plan)],
        substitutions=[s for name, plan in plans.items() for s in _substitutions(name, plan)],
        integer_io=[e for name, plan in plans.items() for e in _integer_io(name, plan)],
        kernels=sorted({kernel_name(op) for p in emitted.execution_plan for op in p.operators}),
        seconds=stopwatch.seconds,
        pass_seconds=stopwatch.pass_seconds,
        cost={key: value for _, cost in reversed(costs) for key, value in cost.items()},
        on_fallback=[f for name, plan in plans.items() for f in _on_fallback(name, plan)],
        methods=[_interface(named[plan.name], plan) for plan in computing],
        warnings=list(dict.fromkeys(warned)),
        recovery=[step for m in methods.values() for step in m.decisions.recovery],
        repairs=[repair for method in methods.values() for repair in repairs_of(method)],
    )


def _interface(buckets: list[LoweredMethod], emitted: Any) -> Method:
    method = buckets[-1]

    def ports(names: list[str], indices: list[int]) -> list[Port]:
        values = (describe_value(emitted.values[index].val) for index in indices)
        return [_port(name, value) for name, value in zip(names, values, strict=True)]

    final, nodes = method.plan.editor.program, user_inputs(method.source)
    inputs = ports([n.name for n in nodes if not is_text(n.meta.get("val"))], emitted.inputs)
    written = [nodes[position].name for position in written_inputs(final)]
    returned = enumerate(user_outputs(final, results(final.graph)))
    outputs = ports(
        written + [f"output {i}" for i, x in returned if not is_text(x)], emitted.outputs
    )
    for port, name in zip(outputs, written, strict=False):
        port.writes = name
    guards = dict.fromkeys([*method.guards.ranges, *method.guards.conditions])
    guards |= {" or ".join(tests_of([x.source for x in buckets])): None} if buckets[1:] else {}
    main, spare = method.pipeline.targets.main, method.pipeline.targets.fallback
    return Method(
        emitted.name, inputs, outputs, list(guards), main.name, spare.name if spare else None
    )


def _port(name: str, value: Any) -> Port:
    if not isinstance(value, TensorInfo):
        return Port(name, type(value).__name__)
    dtype = str(value.dtype).removeprefix("torch.")
    return Port(name, dtype, list(value.shape), value.dynamic, value.channels_last)


def delegates_by_target(
    methods: Mapping[str, LoweredMethod],
) -> list[tuple[Target, list[list[Delegate]]]]:
    """Each target, with its delegates in each method."""
    targets: list[Target] = []
    for each in (each for method in methods.values() for each in method.pipeline.targets):
        targets += [each] * (each not in targets)

    def own(target: Target, method: LoweredMethod) -> list[Delegate]:
        of = method.pipeline.targets.of
        return [delegate for part, delegate in method.plan.compiled() if of(part.scheme) == target]

    named = by_method(methods).values()
    return [(x, [[d for each in sizes for d in own(x, each)] for sizes in named]) for x in targets]


def _partitions(method: LoweredMethod) -> list[PartitionSummary]:
    summaries = []
    for part, delegate in method.plan.compiled():
        target = method.pipeline.targets.of(part.scheme).name
        counts = dict(Counter(op_name(op.target) for op in part.ops))
        size = len(delegate.blob) + sum(map(len, delegate.named_data.values()))
        summaries.append(
            PartitionSummary(
                part.method,
                delegate.backend_id,
                counts,
                len(part.inputs),
                len(part.outputs),
                size,
                target,
            )
        )
    return summaries


def _integer_io(method: str, plan: Plan) -> list[IntegerTensor]:
    return [
        IntegerTensor(
            method, side, index, str(grid.dtype).removeprefix("torch."), grid.scale, grid.zero_point
        )
        for side, grids in (("input", plan.boundary.inputs), ("output", plan.boundary.outputs))
        for index, grid in grids.items()
    ]


def host_reasons(plan: Plan) -> dict[Origin, str]:
    """Conversions at a partition's edges are not the model's ops, so they are not listed."""
    pieces: dict[Origin, list[Node]] = {}
    for step in plan.steps:
        if (
            isinstance(step, Node)
            and placement.is_op(step)
            and step.target not in (*placement.CONVERSIONS, ops.PIXELS, *OPENERS)
        ):
            pieces.setdefault(origin_of(step), []).append(step)
    # Data movement is often on the host only because the piece that computes is.
    return {
        origin: placement.host_reason(min(nodes, key=lambda node: node.target in MOVEMENT))
        for origin, nodes in pieces.items()
    }


def fallbacks_of(method: str, plan: Plan) -> list[Fallback]:
    reasons = host_reasons(plan).items()
    return [Fallback(o.op, reason, o.source, o.module, method) for o, reason in reasons]


def fallback_reasons(plan: Plan) -> dict[Origin, str]:
    """The model's ops that compute on the fallback target, with why the main one does not."""
    ops = (op for part, _ in plan.compiled() if part.scheme.on_fallback for op in part.ops)
    computing = (op for op in ops if op.target not in placement.CONVERSIONS)
    return {op.origin: why for op in computing if (why := treatment_of(op.node).fallback_reason)}


def _on_fallback(method: str, plan: Plan) -> list[Fallback]:
    reasons = fallback_reasons(plan).items()
    return [Fallback(o.op, reason, o.source, o.module, method) for o, reason in reasons]


def _substitutions(method: str, plan: Plan) -> list[Substitution]:
    layers = {
        op.origin: (op.scheme.name, next(iter(refused.values())))
        for op in plan.ops
        if op.target in LAYERS and not op.scheme.on_fallback
        if (refused := treatment_of(op.node).passed_over).keys() - {op.scheme.name}
    }
    return [Substitution(o.op, *each, o.source, o.module, method) for o, each in layers.items()]


def repairs_of(method: LoweredMethod) -> list[Repair]:
    """What the present plan has made of each op that was found to be wrong."""
    decisions, first = method.decisions, dict[Origin, Fault]()
    for fault in (each for each in decisions.faults if not each.is_fenced):
        first.setdefault(fault.origin, fault)
    found = [(each, *_remedy(method, each)) for each in first.values()]
    found += [(each.fault, "fence", str(each)) for each in decisions.barriers]
    return [
        Repair(
            f.origin.op, remedy, action, f.problem, f.origin.source, f.origin.module, method.name
        )
        for f, remedy, action in found
    ]


def _remedy(method: LoweredMethod, fault: Fault) -> tuple[str, str]:
    pieces = [op for op in method.plan.ops if op.origin is fault.origin]
    wider = sorted({op.scheme.name for op in pieces} - {fault.scheme.name})
    on_host = host_reasons(method.plan).get(fault.origin, "")
    reasons = method.decisions.excluded[fault.origin.name].values()
    if not pieces or any(why in on_host for why in reasons):
        return "host", "it runs on the host"
    if not fault.scheme.on_fallback and any(op.scheme.on_fallback for op in pieces):
        return "fallback", "it runs on the fallback target"
    if wider:
        return "format", f"it runs in {' and '.join(wider)}"
    return "rewrite", f"it is written without {op_name(fault.piece)}"
