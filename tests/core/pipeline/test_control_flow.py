"""The bodies of conditions and loops are lowered like any other graph."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import lowerdeck
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db
from toolkit import target_or_skip

TARGETS = [
    *("xnnpack-fp32", "xnnpack-int8", "ethos-u85", "qnn-16a8w"),
    *("coreml-fp16", "cortex-m-int8", "cadence-int8"),
]


def either(x, a, b):
    return torch.cond(x[0, 0] > 0, lambda x: a(x).relu(), lambda x: b(x) + x, (x,))


def thrice(x, a, b):
    step = lambda n, x: (n + 1, a(x).tanh())  # noqa: E731
    return b(torch.while_loop(lambda n, x: n < 3, step, (torch.tensor(0), x))[1])


def recurrence(x, a, b):
    def step(state, row):
        state = (a(state) + row).tanh()
        return state, b(state)

    return scan(step, torch.zeros(1, 16), x[:, None])[1]


def each_row(x, a, b):
    return map_rows(lambda row: either(row, a, b), x[:, None].clone())


def running_product(x, a, b):
    return b(associative_scan(lambda p, q: p * q, a(x).sigmoid(), 0, combine_mode="generic"))


def built(function):
    model = Lambda(function, a=nn.Linear(16, 16), b=nn.Linear(16, 16)).eval()
    return model, [(torch.randn(4, 16),) for _ in range(16)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [either, thrice, recurrence, each_row, running_product])
def test_the_layers_of_a_body_run_on_the_target(function, target):
    model, data = built(function)
    lowered = lowerdeck.lower(model, data[0], target_or_skip(target), calibration=data)
    assert not [each for each in lowered.report.fallbacks if "linear" in each.op]
    with torch.no_grad():
        for (x,) in data[:4]:
            assert snr_db(lowered.run(x)[0], model(x)) > (100 if "fp32" in target else 22)


def test_a_pointwise_associative_scan_is_a_loop():
    def function(x):
        return associative_scan(lambda p, q: p * 0.5 + q, x, 0, combine_mode="pointwise")

    x, rows = torch.randn(5, 3), []
    for row in x:
        rows.append(rows[-1] * 0.5 + row if rows else row)
    lowered = lowerdeck.lower(Lambda(function), (x,), verify=False)
    torch.testing.assert_close(lowered.run(x)[0], torch.stack(rows))


def test_a_branch_that_calibration_never_takes_has_ranges():
    model, data = built(either)
    for (x,) in data:
        x[0, 0] = 1
    lowered = lowerdeck.lower(model, data[0], "xnnpack-int8", calibration=data)
    x = -data[0][0]
    assert snr_db(lowered.run(x)[0], model(x)) > 25


def test_a_branch_that_cannot_run_on_the_data_is_named():
    def function(x, at, a):
        return torch.cond(at[0] < 4, lambda x: a(x[at]), lambda x: x[:1] * 2, (x,))

    model, inputs = Lambda(function, a=nn.Linear(16, 16)), (torch.randn(4, 16), torch.tensor([9]))
    with pytest.raises(lowerdeck.InputError, match="no calibration sample reaches"):
        lowerdeck.lower(model, inputs, "xnnpack-int8", calibration=[inputs])


def test_what_ends_a_loop_is_not_quantized():
    """In integers the value would saturate below the bound, and the loop would never end."""

    def function(x, bound):
        return torch.while_loop(lambda x: x.amax() < bound, lambda x: (x * 2,), (x,))[0]

    data = [(torch.rand(8) + 1, torch.tensor(10.0)) for _ in range(4)]
    lowered = lowerdeck.lower(Lambda(function), data[0], "cortex-m-int8", calibration=data)
    assert not lowered.report.partitions
    assert lowered.run(torch.ones(8), torch.tensor(1000.0))[0].tolist() == [1024] * 8


def test_a_draw_in_a_body_is_made_in_each_round():
    model = Lambda(lambda x: map_rows(lambda row: row + torch.randn(3), x))
    (drawn,) = lowerdeck.lower(model, (torch.zeros(4, 3),)).run(torch.zeros(4, 3))
    assert len(drawn.unique()) == 12


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-8da4w", "cortex-m-int8"])
def test_a_weight_that_bodies_share_is_stored_once(target):
    layer, data = nn.Linear(256, 256), [(torch.randn(4, 256),) for _ in range(4)]
    alone, both = (
        lowerdeck.lower(model, data[0], target, calibration=data)
        for model in (layer, Lambda(lambda x, a: either(x, a, a), a=layer))
    )
    assert len(both.buffer) < 1.2 * len(alone.buffer)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrence_of_dynamic_length_is_a_loop_around_one_call(layer):
    model = Lambda(lambda x, net: net(x)[0], net=layer(8, 16)).eval()
    shapes = (({0: Dim.DYNAMIC(min=2, max=50)},),)
    lowered = lowerdeck.lower(model, (torch.randn(5, 1, 8),), dynamic_shapes=shapes)
    assert len(lowered.report.partitions) == 2  # One projects the inputs of all steps.
    x = torch.randn(41, 1, 8)
    torch.testing.assert_close(lowered.run(x)[0], model(x))


def test_the_edge_program_and_its_record_keep_the_control_flow(tmp_path):
    model, data = built(each_row)
    lowered = lowerdeck.lower(model, data[0])
    lowered.save(tmp_path / "a.pte", etrecord=tmp_path / "a.etrecord")
    targets = {node.target for node in lowered.edge.exported_program().graph.nodes}
    assert torch.ops.higher_order.map_impl in targets


def test_a_loops_result_may_be_written_in_place():
    def looped(x, layer):
        first = torch.zeros((), dtype=torch.int64), layer(x)
        return torch.while_loop(lambda n, x: n < 0, lambda n, x: (n + 1, x.tanh()), first)[
            1
        ].relu_()

    model, x = Lambda(looped, layer=torch.nn.Linear(4, 4)), torch.randn(3, 4)
    with pytest.raises(RuntimeError, match="Autograd"):
        torch.export.export(model, (x,))
    torch.testing.assert_close(lowerdeck.lower(model, (x,)).run(x)[0], model.layer(x).relu())
