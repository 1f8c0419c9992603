"""What each of a model's ops costs on a target, in every measure that is to be had there."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lowerdeck.diagnose.tensors import stored_weights
from lowerdeck.errors import LowerdeckError, Refusal
from lowerdeck.execute.timing import nanoseconds_by_call
from lowerdeck.formats import placement
from lowerdeck.ir.origin import origin_of
from lowerdeck.lowered import Lowered
from lowerdeck.options import Options
from lowerdeck.pipeline.compiling import try_to_compile
from lowerdeck.pipeline.cost_model import work_by_op
from lowerdeck.pipeline.method import LoweredMethod
from lowerdeck.pipeline.partition import make_partition
from lowerdeck.pipeline.plan import Plan
from lowerdeck.pte import Pte
from lowerdeck.pte.emitter import Emitted, emit_program
from lowerdeck.target import Target

# What is spent for no one op of the model, such as on converting an input.
_BETWEEN = ""
Measures = Iterator[tuple[str, Mapping[str, float]]]


def layer_costs(options: Options, lowered: Lowered) -> dict[str, Any]:
    """The truest measure comes first. One that failed says why in `unmeasured`."""
    method, unmeasured, whole = lowered._methods["forward"], [], None
    costs: dict[str, Mapping[str, float]] = {}
    for measure in (_estimated, _timed, _counted, _from_shapes):
        try:
            costs |= {
                name: dict(by_op) for name, by_op in measure(options, lowered, method) if by_op
            }
        except (LowerdeckError, Refusal) as error:
            unmeasured.append(str(error))
    if lowered.report.executor == Target.executor and not unmeasured:
        whole = _whole_time(lowered, method)
    return {"costs": costs, "nanoseconds": whole, "unmeasured": unmeasured}


def _estimated(options: Options, lowered: Lowered, method: LoweredMethod) -> Measures:
    """An op may be in pieces, whose cycles add up while their memory is used in turn."""
    found: dict[str, Counter[str]] = {}
    for part, _ in method.plan.compiled():
        for name, by_node in method.pipeline.targets.of(part.scheme).layer_costs(part).items():
            by_op = found.setdefault(name, Counter())
            for node, cost in by_node.items():
                op = origin_of(node).name
                by_op[op] = max(by_op[op], cost) if name == "sram_bytes" else by_op[op] + cost
    yield from found.items()


def _timed(options: Options, lowered: Lowered, method: LoweredMethod) -> Measures:
    targets = method.pipeline.targets
    if not all(each.shares_processor and each.executor == Target.executor for each in targets):
        return
    inputs, plan = method.as_stored(method.trial_inputs), _one_call_each(method)
    emitted = emit_program({"forward": method.pipeline.emit(plan)})
    spent = nanoseconds_by_call(emitted.to_bytes(), "forward", inputs)
    yield "nanoseconds", _by_op(spent, emitted, plan)


def _whole_time(lowered: Lowered, method: LoweredMethod) -> float:
    """That of the real program, in which ops are fused."""
    inputs = method.as_stored(method.trial_inputs)
    return sum(nanoseconds_by_call(lowered.buffer, "forward", inputs).values())


def _one_call_each(method: LoweredMethod) -> Plan:
    """The runtime times a delegate call as one, so each op becomes a partition of its own."""
    plan, targets = method.plan, method.pipeline.targets
    for whole, _ in plan.compiled():
        parts = [make_partition(plan.editor, targets, whole.method, [op.node]) for op in whole.ops]
        compiled = [(part, made) for part in parts if (made := try_to_compile(targets, part))]
        if len(compiled) == len(parts):
            plan = plan.replacing(whole, compiled)
    return plan


def _counted(options: Options, lowered: Lowered, method: LoweredMethod) -> Measures:
    if (runner := options.chosen_runner) is None:
        return
    emitted, inputs = lowered._program.emit(), method.as_stored(method.trial_inputs)
    pte = Pte(emitted.to_bytes())
    counts = runner.instructions_by_call(pte, lowered.artifacts, "forward", inputs)
    yield "instructions", _by_op(counts, emitted, method.plan)


def _by_op(by_call: Mapping[int, float], emitted: Emitted, plan: Plan) -> dict[str, float]:
    """Each call carries the debug handles of the ops that it was made for."""
    origins = (node.meta["origin"] for node in plan.editor.graph.nodes if "origin" in node.meta)
    names = {origin.handle: origin.name for origin in origins if origin.handle}
    calls, found = emitted.debug["forward"], dict[str, float]()
    for position, cost in by_call.items():
        own = calls[position].handles if position in calls else []
        name = names.get(own[0], _BETWEEN) if len(own) == 1 else _BETWEEN
        found[name] = found.get(name, 0) + cost
    return found


def _from_shapes(options: Options, lowered: Lowered, method: LoweredMethod) -> Measures:
    weights, editor, counted = Counter[str](), method.plan.editor, set()
    for node in filter(placement.is_op, editor.graph.nodes):
        for weight in stored_weights(editor, node):
            if weight.source not in counted:  # A shared weight is stored once.
                counted.add(weight.source)
                weights[origin_of(node).name] += weight.bytes
    yield "work", work_by_op(method.pipeline.canonical)
    yield "weight_bytes", weights
