"""A target as a partitioner or as a pass, for ExecuTorch's `to_edge_transform_and_lower`."""

import functools
import operator
import pkgutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from executorch.exir.backend import partitioner as theirs
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from lowerdeck.adoption.before_edge import for_decomposition
from lowerdeck.adoption.checking import Checking, compiled, placed
from lowerdeck.adoption.claim import Claim
from lowerdeck.adoption.grouping import Grouping
from lowerdeck.adoption.host_faults import require_right_on_host, with_work_arounds
from lowerdeck.driver.summary import fallbacks_of, repairs_of
from lowerdeck.errors import InputError
from lowerdeck.execute.stock import stock_kernels
from lowerdeck.frontend.export import require_distinct_examples, restore_size_facts
from lowerdeck.frontend.lowerable import check_lowerable
from lowerdeck.frontend.target_choice import as_target
from lowerdeck.ir.nodes import aten, is_float, leaves, op_name
from lowerdeck.ir.origin import origin_of, record_origins
from lowerdeck.ir.program import results, user_inputs
from lowerdeck.ir.signature import example_inputs
from lowerdeck.passes.managing.dialects import aten_copy, is_edge
from lowerdeck.pipeline.host.kernels import Host
from lowerdeck.pte import exir, foreign_flow, kernel_of
from lowerdeck.quantize import pt2e
from lowerdeck.report import Check, Fallback, Repair, grouped
from lowerdeck.target import Target
from lowerdeck.util.lock import one_at_a_time

__all__ = ["KernelCallPass", "Partitioner", "PartitionerReport"]

_Filter = Callable[[Node], bool]
_NAME = "lowerdeck_name"
# Besides the ops that have a rule, these are worth keeping from ExecuTorch's decompositions.
_BETTER_WHOLE = (
    *(aten.rms_norm.default, aten.prelu.default),
    *(
        aten.hardswish.default,
        aten.hardsigmoid.default,
        aten.silu.default,
        aten.log_sigmoid.default,
    ),
)


@dataclass
class PartitionerReport:
    """What the last use took and left. With several methods, it is the last method's."""

    target: str
    partitions: list[dict[str, int]] = field(default_factory=list)  # each one's ops, counted
    fallbacks: list[Fallback] = field(default_factory=list)
    verification: list[Check] = field(default_factory=list)  # of each partition by itself
    repairs: list[Repair] = field(default_factory=list)

    def __str__(self) -> str:
        taken = sum(sum(each.values()) for each in self.partitions)
        lines = [
            f"target      {self.target}",
            f"partitions  {len(self.partitions)}, with {taken} ops",
        ]
        left = grouped([(f"{each.op}: {each.reason}", each.source) for each in self.fallbacks])
        lines += [f"left        {len(self.fallbacks)}", *left]
        lines += [f"verified    {len(self.verification)} partitions"] * bool(self.verification)
        lines += dict.fromkeys(f"not run     {x.not_run}" for x in self.verification if x.not_run)
        return "\n".join([*lines, *(f"repaired    {repair}" for repair in self.repairs)])


class Partitioner(theirs.Partitioner):
    """Delegates to `target`, a name or an object, with its own rules, rewrites and builder.

    Each partition is compiled, and with `verify` also checked and repaired, before it is claimed.
    `report` says what was left, and why.
    """

    target_class: Any = None

    def __init__(self, target: str | Target | None = None, *, verify: bool = True) -> None:
        super().__init__()
        self._verifies, own = verify, self.target_class
        self.target = as_target(own() if target is None and own else target)
        if own and not isinstance(self.target, own):
            raise InputError(f"{self.target.name} belongs to another backend's Partitioner")
        if not self.target.mixes:
            raise InputError(f"{self.target.name} has no delegate: use its backend's TransformPass")
        self.report = PartitionerReport(self.target.name)
        self._taken: WeakKeyDictionary[ExportedProgram, set[str]] = WeakKeyDictionary()

    @one_at_a_time
    def partition(self, exported_program: ExportedProgram) -> Any:
        program, tags = _working_copy(exported_program), dict[str, Any]()
        _require_scales(program, self.target)
        checking = Checking(program, sets_fences=False) if self._verifies else None
        grouping = Grouping(program, self.target, True, checking)
        if self._verifies:
            require_right_on_host(program, [node.name for node in grouping.left])
        nodes = {node.name: node for node in exported_program.graph.nodes}
        for claim in grouping.claims:
            tag, delegate = f"lowerdeck_{len(tags)}", claim.delegate
            for member in claim.members:
                nodes[member.name].meta |= {"delegation_tag": tag, _NAME: member.name}
            compile_ = functools.partial(_blob_for, claim)
            tags[tag] = foreign_flow.delegation(
                delegate.backend_id, delegate.compile_specs, compile_
            )
        tag_constant_data(exported_program)
        _keep_first_state(exported_program)
        self.report = _report(self.target, grouping)
        return theirs.PartitionResult(exported_program, tags)

    @one_at_a_time
    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        require_distinct_examples(exported_program)

        def left(program: ExportedProgram) -> list[str]:
            return [node.name for node in self._grouping(program).left]

        return with_work_arounds(
            for_decomposition(exported_program, self.target), self.target, left
        )

    @one_at_a_time
    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], _Filter | None]:
        """Only where the target takes the op, since the host may have no kernel for it."""
        wanted = set(filter(_can_stay_whole, (*self.target.rules, *_BETTER_WHOLE)))
        calls = {node: op for node in ep.graph.nodes if (op := _aten_op(node)) in wanted}
        present = list(dict.fromkeys(calls.values()))
        if is_edge(ep):
            # At the end, ExecuTorch raises for each op that was kept whole and is still there.
            return present, lambda node: kernel_of(_aten_op(node)) not in stock_kernels()
        if calls and ep not in self._taken:
            claims = self._grouping(ep).claims
            self._taken[ep] = {member.name for claim in claims for member in claim.members}
        kept = {node for node in calls if node.name in self._taken[ep]}
        # To keep some of an op's calls and not others, ExecuTorch decomposes the graph twice.
        return present, None if len(kept) == len(calls) else kept.__contains__

    def _grouping(self, program: ExportedProgram) -> Grouping:
        return Grouping(_working_copy(program), self.target, compiles=False)


@functools.cache
def partitioner_of(target_class: str) -> type[Partitioner]:
    """A backend's own `Partitioner`, which takes that backend's targets."""
    own = pkgutil.resolve_name(target_class)
    members = {"target_class": own, "__module__": target_class.partition(".")[0]}
    return type(Partitioner)("Partitioner", (Partitioner,), members)  # type: ignore[misc]


class KernelCallPass(ExportedProgramPassBase):
    """For a target with no delegate: turns an edge program's ops into calls of its kernels."""

    def __init__(self, target: str | Target, *, verify: bool = True) -> None:
        super().__init__()
        self.target, self._verifies = as_target(target), verify
        self.report = PartitionerReport(self.target.name)

    @one_at_a_time
    def call(self, exported_program: ExportedProgram) -> Any:
        target, program = self.target, _working_copy(exported_program)
        static = None if target.dynamic_shapes else target.name
        check_lowerable(program, static, takes_buckets=False)
        _require_scales(program, target)
        host = Host(target.host_kernels(None), target.check_on_host)
        method = placed(program, example_inputs(program), target, host)
        method, checks = compiled(method, Checking(program) if self._verifies else None)
        plan, pipeline = method.plan, method.pipeline
        counts = [Counter(op_name(op.target) for op in part.ops) for part, _ in plan.compiled()]
        self.report = PartitionerReport(
            target.name, list(map(dict, counts)), fallbacks_of("", plan), checks, repairs_of(method)
        )
        edge = exir.edge_manager({"forward": pipeline.emit(plan)}).exported_program()
        return ExportedProgramPassResult(edge, True)


def _require_scales(program: ExportedProgram, target: Target) -> None:
    """What an earlier partitioner has left of a quantized model may well have none."""
    ops = [node for node in program.graph.nodes if node.op == "call_function"]
    has_scales = any(pt2e.is_conversion(node) or node.target is exir.CALL_DELEGATE for node in ops)
    if target.schemes[0].activations and not has_scales and any(map(is_float, ops)):
        raise InputError(
            f"{target.name} needs scales, and the model has none: convert it with a PT2E "
            "quantizer first, or use lowerdeck.lower with calibration data"
        )


def _keep_first_state(program: ExportedProgram) -> None:
    """Left alone, ExecuTorch starts a buffer that the model writes to as garbage."""
    signature = program.graph_signature
    for node in program.graph.find_nodes(op="placeholder"):
        if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
            # Export's in-place writes can leave it wanting a gradient, which fails the write back.
            node.meta |= {"et_init_buffer": True, "val": node.meta["val"].detach()}


def _working_copy(program: ExportedProgram) -> ExportedProgram:
    copy = aten_copy(program)
    copy.state_dict.update(foreign_flow.with_real_weights(program))
    # A copy's nodes may be named afresh, and these names are how its nodes are found again.
    for node, original in zip(copy.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    record_origins(copy.graph)
    restore_size_facts(copy)
    return copy


def _aten_op(node: Node) -> Any:
    return node.target if isinstance(node.target, OpOverload) else getattr(node.target, "_op", None)


def _can_stay_whole(op: Any) -> bool:
    """ExecuTorch keeps only an op with one result of its own, and core ops need no keeping."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or torch.Tag.core in op.tags:
        return False
    return [result.alias_info for result in op._schema.returns] == [None]


def _blob_for(claim: Claim, method: str, cut_out: ExportedProgram) -> tuple[bytes, Any]:
    """ExecuTorch has chosen the order of the call's tensors, and renamed those that it reads."""
    members = {member.name: member for member in claim.members}

    def source_of(placeholder: Node) -> str:
        reader = next(iter(placeholder.users))
        mine, original = (leaves((n.args, n.kwargs)) for n in (reader, members[reader.meta[_NAME]]))
        return next(b.name for a, b in zip(mine, original, strict=False) if a is placeholder)

    inputs = list(map(source_of, user_inputs(cut_out)))
    delegate = claim.in_order(method, inputs, [node.meta[_NAME] for node in results(cut_out.graph)])
    return delegate.blob, delegate.named_data


def _report(target: Target, grouping: Grouping) -> PartitionerReport:
    def is_work(node: Node) -> bool:
        is_foreign = node.target in (operator.getitem, exir.CALL_DELEGATE)
        return not (is_foreign or node in grouping.derived or pt2e.is_conversion(node))

    counts = [Counter(origin_of(n).op for n in c.members if is_work(n)) for c in grouping.claims]
    left = [(origin_of(node), why) for node, why in sorted(grouping.left.items()) if is_work(node)]
    fallbacks = [Fallback(o.op, why, o.source, o.module, "") for o, why in left]
    checks = [check for claim in grouping.claims for check in claim.checks]
    repairs = [repair for claim in grouping.claims for repair in claim.repairs]
    return PartitionerReport(target.name, list(map(dict, counts)), fallbacks, checks, repairs)
