"""Our targets as partitioners in ExecuTorch's own flow."""

import importlib

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lowerdeck_xnnpack
from benchmarks.models import workload
from lowerdeck import InputError, UnsupportedError, registry
from lowerdeck.execute import loading
from lowerdeck.partitioner import Partitioner
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from toolkit import CASES, assert_matches, export, lacking, miscompiling, mlp, target_or_skip

X = torch.randn(3, 8)


def partitioner(name):
    backend = registry.backend_of(target_or_skip(name))
    return importlib.import_module(f"lowerdeck_{backend.name}").Partitioner(name)


def run(edge, *inputs, method="forward"):
    pte = Pte(edge.to_executorch().buffer)
    executor = loading.load(pte.data, pte.needs, {})
    return pte, executor.run(method, pte.fitted_inputs(method, list(inputs), "the test"))


def calls(pte):
    return [delegate.id for delegate in pte.plans["forward"].delegates]


def converted(model, inputs, per_channel=True):
    config = get_symmetric_quantization_config(is_per_channel=per_channel)
    observed = prepare_pt2e(export(model, *inputs).module(), XNNPACKQuantizer().set_global(config))
    observed(*inputs)
    return convert_pt2e(observed)


@pytest.mark.parametrize(
    ("name", "delegate", "db"),
    [
        ("xnnpack-fp32", "XnnpackBackend", 100),
        ("tosa-fp32", "TOSABackend", 100),
        ("qnn-fp16", "QnnBackend", 40),
        ("coreml-fp16", "CoreMLBackend", 40),
    ],
)
@pytest.mark.parametrize("case", ["model/inverted_residual", "model/encoder"])
def test_model_is_one_stock_delegate(name, delegate, db, case):
    model, inputs, _ = CASES[case].sample()
    ours = partitioner(name)
    edge = to_edge_transform_and_lower(export(model, *inputs), partitioner=[ours])
    ((_, lowered, _),) = get_lowered_submodules(edge.exported_program().graph_module)
    assert lowered.backend_id == delegate, ours.report
    pte, outputs = run(edge, *inputs)
    assert (calls(pte), pte.kernels, ours.report.fallbacks) == ([delegate], [], [])
    assert_matches(outputs, model(*inputs), db)


@pytest.mark.parametrize("name", ["xnnpack-int8", "ethos-u55", "qnn-8a8w"])
def test_converted_model_keeps_its_scales(name):
    model, inputs, _ = CASES["model/classifier"].sample()
    quantized, ours = converted(model, inputs), partitioner(name)
    edge = to_edge_transform_and_lower(torch.export.export(quantized, inputs), partitioner=[ours])
    pte, outputs = run(edge, *inputs)
    assert len(calls(pte)) == 1 and not ours.report.fallbacks, ours.report
    assert all("quantize_per_tensor" in kernel for kernel in pte.kernels)
    assert_matches(outputs, quantized(*inputs), 30)


def test_npu_leaves_what_has_no_scale():
    ours = partitioner("ethos-u55")
    model = Lambda(lambda x, fc: fc(x).erf().sigmoid(), fc=converted(nn.Linear(8, 8), (X,)))
    edge = to_edge_transform_and_lower(torch.export.export(model, (X,)), partitioner=[ours])
    assert len(calls(run(edge, X)[0])) == 1 and "stay float" in ours.report.fallbacks[0].reason


def split_by_sort(x, y, a, b):
    first, second = a(y).tanh(), a(x)
    return b(first.topk(8)[0] - second), second, first * y


@pytest.mark.parametrize("name", ["xnnpack-fp32", "tosa-fp32"])
@pytest.mark.parametrize("way", ["manager", "function"])
def test_to_backend_around_a_host_op(name, way):
    model, ours = Lambda(split_by_sort, a=nn.Linear(8, 8), b=nn.Linear(8, 2)), partitioner(name)
    edge = to_edge(export(model, X, X.exp()))
    if way == "manager":
        edge = edge.to_backend(ours)
    else:
        edge = EdgeProgramManager(to_backend(edge.exported_program(), ours))
    pte, outputs = run(edge, X, X.exp())
    assert_matches(outputs, model(X, X.exp()))
    (left,) = ours.report.fallbacks
    assert len(calls(pte)) == 2 and "topk" in left.reason and "tools.py" in left.source


@pytest.mark.parametrize("ours_first", [True, False])
def test_beside_a_stock_partitioner(ours_first):
    model = Lambda(lambda x, layer: layer(x).sigmoid().erf().tanh(), layer=nn.Linear(8, 8))
    both = [
        Partitioner(lacking("coreml-fp32", torch.ops.aten.sigmoid.default)),
        XnnpackPartitioner(),
    ]
    edge = to_edge_transform_and_lower(
        export(model, X), partitioner=both[:: 1 if ours_first else -1]
    )
    pte, outputs = run(edge, X)
    assert len(pte.delegates) == 2
    assert_matches(outputs, model(X))


def test_state_starts_as_it_was_in_the_model():
    model, inputs, _ = CASES["model/mutable_buffer"].sample()
    ours = [partitioner("xnnpack-fp32")]
    edge = to_edge_transform_and_lower(export(model, *inputs), partitioner=ours)
    assert_matches(run(edge, *inputs)[1], model(*inputs), 100)


@pytest.mark.parametrize("case", ["model/classifier_channels_last", "model/text", "op/median"])
def test_what_a_target_cannot_take_at_its_edge_is_left(case):
    model, inputs, _ = CASES[case].sample()
    ours = [partitioner("tosa-fp32")]
    pte, outputs = run(
        to_edge_transform_and_lower(export(model, *inputs), partitioner=ours), *inputs
    )
    assert_matches(outputs, model(*inputs))
    assert case == "op/median" or len(calls(pte)) == 1


def test_a_rewrite_into_an_op_that_is_no_edge_op_either():
    model, inputs, _ = CASES["op/median"].sample()
    ours = [partitioner("qnn-fp16")]
    edge = to_edge_transform_and_lower(export(model, *inputs), partitioner=ours)
    assert_matches(run(edge, *inputs)[1], model(*inputs), 40)


@pytest.mark.parametrize("size, with_indices", [(4, False), (5, False), (5, True)])
def test_an_op_that_decomposes_into_no_edge_op(size, with_indices):
    model, x = torch.nn.AdaptiveMaxPool1d(size, with_indices), torch.randn(2, 3, 12)
    edge = to_edge_transform_and_lower(export(model, x), partitioner=[partitioner("xnnpack-fp32")])
    assert_matches(run(edge, x)[1], model(x))


def test_an_op_that_the_runtime_has_no_kernel_for():
    model, inputs = nn.EmbeddingBag(10, 4), (torch.randint(10, (8,)), torch.tensor([0, 3]))
    ours = [partitioner("xnnpack-fp32")]
    edge = to_edge_transform_and_lower(export(model, *inputs), partitioner=ours)
    assert_matches(run(edge, *inputs)[1], model(*inputs))


def test_a_rewrite_that_lacks_an_output_is_passed_over():
    model, x = Lambda(lambda x: tuple(x.median(1))), torch.randn(3, 5, 4)
    edge = to_edge_transform_and_lower(export(model, x), partitioner=[partitioner("xnnpack-fp32")])
    assert_matches(run(edge, x)[1], model(x))


def test_several_methods():
    models = {"a": mlp(), "b": mlp()}
    programs = {name: export(model, X) for name, model in models.items()}
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner("qnn-fp16")])
    assert_matches(run(edge, X, method="b")[1], models["b"](X), 40)


def test_partitioner_takes_only_its_backends_targets():
    assert lowerdeck_xnnpack.Partitioner().target.name == "xnnpack-fp32"
    with pytest.raises(InputError, match="another backend"):
        lowerdeck_xnnpack.Partitioner(target_or_skip("coreml-fp16"))


def test_cadence_is_a_transform_pass():
    target_or_skip("cadence-int8")
    from lowerdeck_cadence import TransformPass

    model, inputs, _ = CASES["model/classifier"].sample()
    quantized, ours = converted(model, inputs, per_channel=False), TransformPass()
    edge = to_edge_transform_and_lower(
        torch.export.export(quantized, inputs),
        transform_passes=[ours],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    pte, outputs = run(edge, *inputs)
    assert any("cadence::quantized_conv" in kernel for kernel in pte.kernels), ours.report
    assert_matches(outputs, quantized(*inputs), 30)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "encoder", "resnet18"])
def test_benchmark_model_is_one_delegate(name):
    work, quantized = workload(name), name == "resnet18"
    model = converted(work.model, work.example) if quantized else work.model
    ours = partitioner("xnnpack-int8" if quantized else "xnnpack-fp32")
    edge = to_edge_transform_and_lower(torch.export.export(model, work.example), partitioner=[ours])
    pte, outputs = run(edge, *work.example)
    assert (calls(pte), pte.kernels) == (["XnnpackBackend"], []), ours.report
    assert_matches(outputs, model(*work.example), 25 if quantized else 80)


def test_partitioner_repairs_or_leaves_a_miscompiled_op():
    wrong = miscompiling(torch.ops.aten.sigmoid.default)
    ours, model = Partitioner(wrong), mlp()
    edge = to_edge_transform_and_lower(export(model, X), partitioner=[ours])
    assert_matches(run(edge, X)[1], [model(X)])
    assert "miscompiled" in ours.report.fallbacks[0].reason and len(ours.report.verification) == 2
    unchecked = [Partitioner(wrong, verify=False)]
    edge = to_edge_transform_and_lower(export(model, X), partitioner=unchecked)
    assert not run(edge, X)[1][0].allclose(model(X), atol=1e-3)


def test_partitioner_widens_what_overflows_on_the_example():
    model = Lambda(lambda x: ((x.atan() + 100) ** 2).sum(-1).sqrt())
    ours = partitioner("xnnpack-fp16")
    edge = to_edge_transform_and_lower(export(model, X), partitioner=[ours])
    assert_matches(run(edge, X)[1], [model(X)], 40)
    assert {repair.remedy for repair in ours.report.repairs} == {"format"}


def test_ops_left_to_a_faulty_kernel_are_rewritten_or_refused():
    model = Lambda(lambda a, b: (a % b, (a * 3) ** 14, (a * 2**40 + 1).sum(0)))
    a, b = torch.tensor([-7, 7]), torch.tensor([3, -3])
    ours = partitioner("xnnpack-fp32")
    edge = to_edge_transform_and_lower(export(model, a, b), partitioner=[ours])
    assert_matches(run(edge, a, b)[1], model(a, b))
    with pytest.raises(UnsupportedError, match="dividend's sign"):
        to_edge(export(model, a, b)).to_backend(ours)


def test_quantized_partitioner_refuses_a_float_model():
    with pytest.raises(InputError, match="needs scales"):
        to_edge_transform_and_lower(export(mlp(), X), partitioner=[partitioner("xnnpack-int8")])


def test_partitioner_refuses_one_example_for_two_inputs():
    with pytest.raises(InputError, match="one tensor was the example"):
        to_edge_transform_and_lower(
            export(torch.sub, X, X), partitioner=[Partitioner("xnnpack-fp32")]
        )
