"""A second target takes what the first leaves."""

import json

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import lowerdeck
from lowerdeck import InputError, registry
from lowerdeck.execute import loading
from lowerdeck.pte import Pte
from toolkit import (
    assert_matches,
    export,
    lacking,
    lowered_and_verified,
    mlp,
    needs_runner,
    target_or_skip,
)

aten = torch.ops.aten
IMAGE, X = torch.randn(1, 4, 10, 10), torch.randn(3, 8)


def network():
    layers = nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(288, 16), nn.Tanh(), nn.Linear(16, 4)).eval()


def places(lowered):
    return [partition.target for partition in lowered.report.partitions]


@pytest.mark.parametrize(
    ("name", "fallback"),
    [
        ("qnn-8a8w", "xnnpack-int8"),
        ("qnn-fp16", "xnnpack-fp32"),
        ("coreml-fp16", "xnnpack-fp32"),
        ("coreml-fp16", "xnnpack-int8"),
        ("ethos-u85", "xnnpack-int8"),
    ],
)
def test_refused_op_in_the_middle_runs_on_the_fallback(name, fallback):
    target = lacking(name, aten.tanh.default)
    lowered = lowered_and_verified(network(), IMAGE, target=target, fallback=fallback, repair=True)
    assert places(lowered) == [name, fallback, name] and not lowered.report.fallbacks
    ((op, reason),) = [(each.op, each.reason) for each in lowered.report.on_fallback]
    assert op == "aten.tanh.default" and "this NPU lacks it" in reason
    assert not lowered.report.repairs


def test_values_cross_as_integers_where_both_sides_agree():
    target = target_or_skip("ethos-u55")
    lowered = lowered_and_verified(
        network(), IMAGE, target=target, fallback="xnnpack-int8", keep_on_host=["2", "3"]
    )
    assert places(lowered) == [target, "xnnpack-int8", target]
    (plan,) = Pte(lowered.buffer).plans.values()
    kinds = [type(each.instr_args).__name__ for each in plan.chains[0].instructions]
    assert kinds == ["KernelCall", *["DelegateCall"] * 3, "KernelCall"]
    assert lowered.report.cost["cycles"] > 0


def test_what_neither_takes_runs_on_the_host():
    lowered = lowered_and_verified(
        lambda x: x.tanh().topk(2)[0],
        X,
        target=lacking("coreml-fp16", aten.topk.default),
        fallback="xnnpack-fp32",
    )
    assert "aten.topk.default" in [each.op for each in lowered.report.fallbacks]


def test_precision_may_name_a_format_of_the_fallback():
    lowered = lowered_and_verified(
        network(),
        IMAGE,
        target=target_or_skip("ethos-u55"),
        fallback="xnnpack-int8",
        precision={"5": "dynamic-int8", "7": "float"},
    )
    assert [each.module for each in lowered.report.on_fallback] == ["5", "7"]


@needs_runner("host")
def test_host_runner_runs_both_delegates():
    target = lacking("qnn-8a8w", aten.tanh.default)
    lowered = lowered_and_verified(network(), IMAGE, target=target, fallback="xnnpack-int8")
    pte = Pte(lowered.buffer)
    assert pte.delegates == ["QnnBackend", "XnnpackBackend"]
    result = registry.runner_class("host")().run(pte, {}, "forward", [IMAGE])
    assert_matches(result.outputs, lowered.run(IMAGE))


def test_each_method_has_its_own_target():
    targets = {"a": target_or_skip("coreml-fp16"), "b": "xnnpack-fp32"}
    lowered = lowerdeck.lower({"a": mlp(), "b": mlp()}, {"a": (X,), "b": (X,)}, targets)
    lowered.verify()
    assert {each.method: each.target for each in lowered.report.partitions} == targets


@pytest.mark.parametrize(
    ("target", "fallback", "message"),
    [
        ("xnnpack-fp32", "xnnpack-fp32", "its own fallback"),
        ("xnnpack-fp32", {"other": "xnnpack-int8"}, "the methods are forward"),
        ("cadence-int8", "xnnpack-fp32", "cannot share a program"),
        ("ethos-u55", "coreml-fp16", "nothing can run"),
    ],
)
def test_targets_that_do_not_go_together(target, fallback, message):
    fallback = target_or_skip(fallback) if isinstance(fallback, str) else fallback
    with pytest.raises(InputError, match=message):
        lowerdeck.lower(mlp(), (X,), target_or_skip(target), fallback=fallback)


def test_commands_take_a_fallback(cli, tmp_path):
    torch.export.save(export(network(), IMAGE), model := tmp_path / "model.pt2")
    torch.save(IMAGE, image := tmp_path / "image.pt")
    flags = "-t", target_or_skip("coreml-fp16"), "--fallback", "xnnpack-fp32", "--keep-on-host", "2"
    status, out, err = cli("lower", model, *flags, "--json", "-o", tmp_path / "model.pte")
    assert status == 0 and json.loads(out)["methods"][0]["fallback"] == "xnnpack-fp32", err
    assert cli("run", tmp_path / "model.pte", image)[0] == 0
    assert "fallback aten.conv2d.default in 2" in cli("explain", model, *flags)[1]


@pytest.mark.parametrize("target", ["qnn-fp16", "coreml-fp16", "xnnpack-fp16"])
def test_stock_partitioner_takes_the_hosts_layers_from_edge(target):
    model = network()
    lowered = lowerdeck.lower(model, (IMAGE,), target_or_skip(target), keep_on_host=["2", "5"])
    pte = Pte(lowered.edge.to_backend(XnnpackPartitioner()).to_executorch().buffer)
    assert not any("addmm" in kernel or "convolution" in kernel for kernel in pte.kernels)
    assert_matches(loading.load(pte.data, pte.needs, {}).run("forward", [IMAGE]), model(IMAGE), 35)
