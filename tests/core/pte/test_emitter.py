"""Our own emitter, held to ExecuTorch's reader and runtime, and to PyTorch."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import lowerdeck
from lowerdeck.execute.hybrid import HybridExecutor
from lowerdeck.execute.stock import StockExecutor
from lowerdeck.pte import Pte
from lowerdeck.pte.container import read_ptd
from lowerdeck.suite.cases.tools import Lambda
from toolkit import assert_matches, lowered_case


def plain(value):
    """Their classes and ours, as values that can be compared."""
    if dataclasses.is_dataclass(value):
        fields = {name: plain(each) for name, each in vars(value).items()}
        return type(value).__name__, {name: each for name, each in fields.items() if each}
    if isinstance(value, list | bytes):
        return list(map(plain, value))
    return float(value) if value in ("inf", "-inf") else value


def stateful():
    def forward(x, layer, total):
        total.add_(layer(x).cumsum(1).clamp(min=-torch.inf))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (total * 1,)), 2.5, None

    return Lambda(forward, layer=nn.Linear(4, 4), total=torch.ones(2, 4))


@pytest.mark.parametrize("writer", ["ours", "theirs"])
def test_both_readers_find_the_same_program(writer):
    lowered = lowerdeck.lower(stateful(), (torch.randn(2, 4),), constant_methods={"name": "é"})
    data = lowered.buffer if writer == "ours" else lowered.edge.to_executorch().buffer
    ours, theirs = Pte(data), deserialize_pte_binary(data)
    for field in ("execution_plan", "constant_buffer", "backend_delegate_data"):
        assert plain(getattr(ours.file.program, field)) == plain(getattr(theirs.program, field))
    assert plain(ours.file.mutable_data) == plain(theirs.mutable_data) != []
    named = theirs.named_data
    assert ours.named_data == {k: named.buffers[e.buffer_index] for k, e in named.pte_data.items()}


def test_their_reader_finds_our_external_weights():
    weights = lowered_case("model/host_op_between", external_weights=True)[0].weights
    theirs = FlatTensorSerializer().deserialize(Cord(weights))
    found = {key: theirs.buffers[each.buffer_index] for key, each in theirs.named_data.items()}
    assert found and found == read_ptd(weights)


def two_conditions(x, y):
    a = torch.cond(x.sum() > 0, lambda t: t.sin() + 1, lambda t: t.cos() * 2, (x,))
    b = torch.cond(y.sum() > 0, lambda t: t.exp() - 3, lambda t: t.tanh() * 5, (y,))
    return a.reshape(-1) + b.reshape(-1), a


def condition_in_a_loop(x, y):
    scale = y.cos()  # Only the loop's first op reads it, in every round.

    def step(n, a, b):
        c = (a * scale).sin().cos()
        return n + 1, torch.cond(n % 2 == 0, torch.add, torch.sub, (b, c)), a.clone()

    return torch.while_loop(lambda n, a, b: n < 4, step, (torch.tensor(0), x, y))


def scan_and_map(x, y):
    last, rows = scan(lambda c, row: ((c + row).tanh(), (c * row).cos().sin()), y[0] * 1, x)
    return last, map_rows(lambda pair: (pair[0] - pair[1], pair[0].exp()), (rows, y))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [two_conditions, condition_in_a_loop, scan_and_map])
def test_control_flow(function, dynamic):
    sizes = {0: Dim.DYNAMIC(max=5), 1: Dim.DYNAMIC(max=6)} if dynamic else None
    example = torch.randn(3, 4), torch.randn(3, 4)
    lowered = lowerdeck.lower(
        Lambda(function), example, dynamic_shapes=((sizes, sizes),), verify=False
    )
    reference = lowered._methods["forward"].source.module()
    for executor in (StockExecutor(lowered.buffer), HybridExecutor(Pte(lowered.buffer), {})):
        for signs, shape in zip([(1, -1), (-1, 1), (1, 1)], [(5, 6), (2, 3), (4, 2)], strict=True):
            inputs = [sign * torch.rand(shape if dynamic else (3, 4)) for sign in signs]
            assert_matches(executor.run("forward", inputs), reference(*inputs))


def test_a_reshaped_buffer_is_read_before_it_is_written():
    def forward(x, state):
        before = state.reshape(2, 3) * 1
        late = state.reshape(3, 2).clone()
        state.add_(x.reshape(-1).sin())
        return before, (late * 2).reshape(-1)

    model, x = Lambda(forward, state=torch.arange(6.0)), torch.randn(2, 3)
    lowered = lowerdeck.lower(model, (x,), keep_on_host=[model])
    for _ in range(3):
        assert_matches(lowered.run(x), model(x))


def test_an_arena_ends_with_the_bytes_that_xnnpack_may_read():
    lowered = lowerdeck.lower(nn.ReLU(), (torch.randn(8),))
    assert lowered.report.arena_bytes == [32 + 32 + 64]


GUARDED = {
    "parity": lambda x: x * 2 if x.shape[0] % 2 == 0 else x * 3,
    "remainder": lambda x: x * 2 if (5 - x.shape[0]) % 4 == 3 else x * 3,
    "either": lambda x: x * 2 if (x.shape[0] < 5) | (x.shape[0] == 6) | (x.shape[0] > 9) else x * 3,
    "ratio": lambda x: x * 2 if round(x.shape[0] / 4) ** 2 != 1 else x * 3,
    "divisor": lambda x: x * 2 if 12 // (x.shape[0] - 3) < 5 else x * 3,
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_size_that_breaks_a_guard_fails_on_the_runtime(name):
    model = Lambda(GUARDED[name])
    shapes = (({0: Dim.DYNAMIC(min=3, max=12)},),)
    runtime = StockExecutor(
        lowerdeck.lower(model, (torch.ones(6, 2),), dynamic_shapes=shapes).buffer
    )
    for n in range(1, 13):
        x = torch.ones(n, 2)
        if n > 3 - (name != "divisor") and model(x)[0, 0] == 2:
            assert runtime.run("forward", [x])[0].equal(model(x)), n
        else:
            with pytest.raises(lowerdeck.InputError, match=r"only for inputs where .*shape\[0\]"):
                runtime.run("forward", [x])


@pytest.mark.parametrize("shapes", [[(2, 6), (2, 3)], [(7, 3), (7, 2)], [(4, 3), (3, 3)]])
def test_each_dimension_is_checked_and_not_only_the_total(shapes):
    rows = Dim("rows", max=6)
    sizes = (({0: rows}, {0: rows, 1: Dim("columns", max=5)}),)
    model = Lambda(lambda x, y: x.sum() + y.sum())
    lowered = lowerdeck.lower(model, (torch.ones(4, 3), torch.ones(4, 2)), dynamic_shapes=sizes)
    runtime = StockExecutor(lowered.buffer)
    assert runtime.run("forward", [torch.ones(1, 3), torch.ones(1, 5)])[0] == 8
    with pytest.raises((lowerdeck.InputError, lowerdeck.ExecutionError)):
        runtime.run("forward", list(map(torch.ones, shapes)))


def test_a_size_of_one_fails_only_where_the_model_differs():
    model = Lambda(lambda x: x * 2 if x.shape[1] == 1 else x * 3)
    sizes = (({0: Dim.DYNAMIC(max=4), 1: Dim.DYNAMIC(max=4)},),)
    runtime = StockExecutor(
        lowerdeck.lower(model, (torch.ones(2, 3),), dynamic_shapes=sizes).buffer
    )
    assert runtime.run("forward", [torch.ones(1, 2)])[0].tolist() == [[3, 3]]
    with pytest.raises(lowerdeck.InputError, match=r"shape\[1\]"):
        runtime.run("forward", [torch.ones(2, 1)])


def test_a_guard_that_the_runtime_cannot_check_is_refused():
    model = Lambda(lambda x: x * 2 if x.shape[0] & 3 == 1 else x * 3)
    with pytest.raises(lowerdeck.UnsupportedError, match="which the runtime cannot check"):
        lowerdeck.lower(model, (torch.ones(5),), dynamic_shapes=(({0: Dim.DYNAMIC(max=9)},),))


def test_a_dynamic_number_as_an_input_is_refused():
    with pytest.raises(lowerdeck.InputError, match="pass it as a tensor"):
        lowerdeck.lower(
            Lambda(torch.mul), (torch.ones(2), 3), dynamic_shapes=((None, Dim.DYNAMIC),)
        )


def test_a_plain_lowering_does_not_import_executorchs_compiler():
    script = (
        "import sys, torch, lowerdeck\n"
        "x = torch.randn(1, 3, 8, 8).to(memory_format=torch.channels_last)\n"
        "for target in ('xnnpack-fp32', 'xnnpack-int8'):\n"
        "    lowerdeck.lower(torch.nn.Conv2d(3, 4, 3), (x,), target, calibration=[(x,)]).verify()\n"
        "sys.exit('executorch.exir' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
