"""Passes for edge ops in our flow, and our passes in ExecuTorch's."""

import copy

import pytest
import torch
from executorch.backends.transforms.decompose_sdpa import DecomposeScaledDotProductAttention
from executorch.backends.transforms.fuse_batch_norm_with_conv import FuseBatchNormWithConvPass
from executorch.backends.transforms.mean_to_sum_div import MeanToSumDiv
from executorch.backends.transforms.remove_clone_ops import RemoveCloneOpsTransform
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult, ExportPass
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from executorch.runtime import Runtime
from torch import nn
from torch.fx.passes.infra.pass_base import PassResult
from torch.nn import functional as F

import lowerdeck
from lowerdeck import PassError, PassManager, passes
from lowerdeck.suite.cases.tools import Lambda, trained
from toolkit import CASES, assert_matches, export, host_ops, lowered_and_verified, ops

edge = exir_ops.edge.aten
X = torch.randn(2, 3)


class NegToAbs(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        op = edge.abs.default if op == edge.neg.default else op
        return super().call_operator(op, args, kwargs, meta)


def in_place(graph_module):
    for node in graph_module.graph.find_nodes(op="call_function", target=edge.neg.default):
        node.target = edge.abs.default
    graph_module.graph.eliminate_dead_code()


def insisting(graph_module):
    (node,) = graph_module.graph.find_nodes(op="call_function", target=edge.neg.default)
    node.target = edge.abs.default
    return PassResult(graph_module, True)


class OnProgram(ExportedProgramPassBase):
    def call(self, exported_program):
        in_place(exported_program.graph_module)
        return ExportedProgramPassResult(exported_program, True)


def declared(program):
    in_place(program)


declared.dialect = "edge"
EDGE_PASSES = [NegToAbs(), in_place, insisting, OnProgram(), declared]


def negation(x):
    x.sin()  # Dead code, whose removal is not what these passes are for.
    return x.neg().clone().double().float()


@pytest.mark.parametrize("each", EDGE_PASSES)
def test_edge_pass_runs_on_an_aten_program_and_leaves_it_one(each):
    program = export(negation, X)
    assert PassManager([each], check_structure=True)(program).modified
    assert all(getattr(node.target, "namespace", "aten") == "aten" for node in program.graph.nodes)
    assert not any("Edge" in type(node.target).__name__ for node in program.graph.nodes)
    assert_matches(program.module()(X), X.abs())


def test_edge_pass_runs_before_partitioning_and_keeps_origins():
    def model(x, layer):
        return layer(x).neg().cumsum(1)

    model, rows = Lambda(model, layer=nn.Linear(3, 4)), torch.export.Dim("rows", max=8)
    options = {"dynamic_shapes": [({0: rows},)], "keep_on_host": ["linear", "cumsum"]}
    plain = lowerdeck.lower(model, (X,), "xnnpack-fp32", **options)
    lowered = lowerdeck.lower(
        model, (X,), "xnnpack-fp32", passes=[NegToAbs()], verify=False, **options
    )
    x = torch.randn(5, 3)
    assert_matches(lowered.run(x), model.layer(x).abs().cumsum(1))
    assert len(lowered.report.partitions) == 1 and set(host_ops(lowered)) == {"linear", "cumsum"}
    before, after = (
        {(f.op, f.module, f.source) for f in x.report.fallbacks} for x in (plain, lowered)
    )
    assert after == before


def test_edge_pass_on_control_flow():
    def model(x):
        return torch.cond(x.sum() > -99, lambda t: t.neg(), lambda t: t.cos(), (x,)).neg()

    lowered = lowerdeck.lower(
        Lambda(model), (X,), "xnnpack-fp32", passes=[NegToAbs()], verify=False
    )
    assert_matches(lowered.run(X), X.abs())


def test_pass_that_finds_nothing_leaves_the_ops_whole():
    program = export(nn.Sequential(nn.Linear(3, 3), nn.Hardswish()), X)
    assert not PassManager([NegToAbs(), RemoveCloneOpsTransform()])(program).modified
    assert ops(program) == ["linear", "hardswish"]


def test_pass_that_is_declared_for_aten_ops_is_called_once():
    seen = []

    def look(graph_module):
        seen.append(ops(graph_module))

    look.dialect = "aten"
    PassManager([look])(export(nn.Linear(3, 3), X))
    assert seen == [["linear"]]


def test_failure_on_edge_ops_is_named():
    def broken(graph_module):
        for _ in graph_module.graph.find_nodes(op="call_function", target=edge.neg.default):
            raise KeyError("boom")

    with pytest.raises(PassError, match=r"'broken' failed.*on edge ops, KeyError"):
        PassManager([broken])(export(negation, X))


def test_stock_transforms_of_both_dialects():
    def model(x):
        return F.scaled_dot_product_attention(x, x, x).mean(-1, keepdim=True)

    seen, x = [], torch.randn(1, 2, 4, 8)
    stock = [DecomposeScaledDotProductAttention(), MeanToSumDiv()]
    lowered_and_verified(model, x, passes=[*stock, lambda program: seen.extend(ops(program))])
    assert "sum" in seen and not {"mean", "scaled_dot_product_attention"} & set(seen)


@pytest.mark.parametrize("built_with_program", [True, False])
def test_stock_transform_that_holds_the_program(built_with_program):
    model, x = (
        trained(nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3))),
        torch.randn(1, 2, 4, 4),
    )
    source, seen = export(model, x), []
    each = FuseBatchNormWithConvPass(source)
    if not built_with_program:
        each = lambda program: FuseBatchNormWithConvPass(program)(program.graph_module)  # noqa: E731
    lowered = lowerdeck.lower(
        source, target="xnnpack-fp32", passes=[each, lambda p: seen.extend(ops(p))]
    )
    assert seen == ["convolution"]
    assert_matches(lowered.run(x), model(x))
    assert_matches(source.module()(x), model(x))


def assert_valid_edge(manager, inputs, expected):
    program = manager.exported_program()
    program.validate()
    EXIREdgeDialectVerifier(manager.compile_config)(program.graph_module)
    method = Runtime.get().load_program(manager.to_executorch().buffer).load_method("forward")
    assert_matches(method.execute(list(inputs)), expected)


def mixed(x, conv, norm, head, gain):
    y = norm(conv(x)).permute(0, 2, 3, 1).contiguous().unsqueeze(1) * gain.exp()
    y = F.max_pool2d(y.squeeze(1).permute(0, 3, 1, 2), 2)
    return head(F.layer_norm(y, [2])).softmax(-1) @ y, norm(y.relu()).int()


# Each pass, and an op that it leaves fewer of.
PUBLIC = [
    (passes.canonicalize, "exp"),
    (passes.fold_constants, "exp"),
    (passes.fuse_batch_norm, "_native_batch_norm_legit_no_training"),
    (passes.remove_permutes, "permute_copy"),
    (passes.RewriteOps(["softmax_as_arithmetic"]), "_softmax"),
]


def count(program, name):
    return sum(f".{name}." in getattr(node.target, "__name__", "") for node in program.graph.nodes)


@pytest.mark.parametrize(("each", "fewer"), PUBLIC)
def test_public_pass_leaves_an_edge_program_valid(each, fewer):
    parts = {"conv": nn.Conv2d(2, 3, 1), "norm": nn.BatchNorm2d(3), "head": nn.Linear(2, 2)}
    model, x = trained(Lambda(mixed, **parts, gain=torch.rand(3))), torch.randn(1, 2, 4, 4)
    config = EdgeCompileConfig(_skip_dim_order=each is passes.fold_constants)
    manager = to_edge(export(model, x), compile_config=config)
    before = count(manager.exported_program(), fewer)
    assert count(each(manager.exported_program()), fewer) < before
    assert_valid_edge(manager, [x], model(x))


def test_manager_serves_in_transform_passes():
    def model(x, layer):
        return layer(x.permute(0, 2, 1).unsqueeze(2).square().squeeze(2).permute(0, 2, 1))

    model, x = Lambda(model, layer=nn.Linear(4, 2)), torch.randn(2, 3, 4)
    ours = PassManager([passes.remove_permutes, passes.fold_constants])
    manager = to_edge_transform_and_lower(export(model, x), [ours], [XnnpackPartitioner()])
    delegates = manager.exported_program().graph_module.children()
    inside = [each.original_module for each in delegates]
    assert [sum(count(p, op) for p in inside) for op in ("linear", "permute_copy")] == [1, 0]
    passes.canonicalize(manager.exported_program())
    assert_valid_edge(manager, [x], model(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("model/")])
def test_public_passes_on_edge_models(name):
    model, inputs, dynamic = CASES[name].sample()
    with torch.no_grad():
        manager = to_edge(torch.export.export(model, inputs, dynamic_shapes=dynamic))
    for node in manager.exported_program().graph.find_nodes(op="placeholder"):
        node.meta["et_init_buffer"] = True
    PassManager([each for each, _ in PUBLIC], check_structure=True)(manager.exported_program())
    assert_valid_edge(manager, inputs, copy.deepcopy(model)(*inputs))
