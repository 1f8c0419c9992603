"""The program is held to the user's own module, and ordinary models lower."""

import io
import math
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck import InputError, UnsupportedError, VerificationError
from lowerdeck.execute.stock import StockExecutor
from lowerdeck.suite.cases.tools import Lambda
from toolkit import CASES, assert_matches, export, lowered_and_verified, mlp

X = torch.randn(4, 8)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def dynamic(function, *inputs, sizes):
    return lowerdeck.lower(Lambda(function), inputs, dynamic_shapes=(sizes,))


def test_one_tensor_given_twice_is_two_inputs():
    cell, zeros = nn.LSTMCell(8, 6), torch.zeros(4, 6)
    lowered, state = lowerdeck.lower(cell, (X, (zeros, zeros))), tuple(torch.randn(2, 4, 6))
    lowered.verify()
    assert_matches(lowered.run(X, state), cell(X, state))


def test_example_that_is_the_models_own_buffer_is_an_input():
    model = Lambda(lambda x, offset: x - 2 * offset, offset=X.clone())
    assert_matches(lowerdeck.lower(model, (model.offset,)).run(X * 3), X)


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
def test_program_exported_with_one_tensor_twice_is_refused(load):
    with pytest.raises(InputError, match="one tensor was the example for both"):
        lowerdeck.lower(load(export(lambda a, b: a - 2 * b, X, X)))


def assigns(self, x):
    self.h = self.h + x
    return self.h


def starts_empty(self, x):
    self.last, previous = x, getattr(self, "last", 0)
    return x + previous


def writes_in_place(self, x):
    return self.h.add_(x) * 1


def appends(self, x):
    self.seen.append(x)
    return sum(self.seen)


def counts(self, x):
    self.count += 1
    return x * self.count


def holds_an_object(self, x):
    self.cache.h = self.cache.h + x
    return self.cache.h


def with_attributes(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.h, model.seen, model.count = torch.zeros(4, 8), [], 0
    model.cache = types.SimpleNamespace(h=torch.zeros(4, 8))
    return model


@pytest.mark.parametrize(
    "forward", [assigns, starts_empty, writes_in_place, appends, counts, holds_an_object]
)
def test_state_in_a_plain_attribute_is_refused(forward):
    model = with_attributes(forward)
    with pytest.raises(InputError, match="register_buffer"):
        lowerdeck.lower(model, (torch.zeros(4, 8),))
    assert not (model.h.any() or model.seen or model.count or model.cache.h.any())


def test_attribute_that_is_not_state_is_no_obstacle():
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(8.0)
        self.last_output, self.count = x * self.table, self.count + 1
        return self.last_output

    assert_matches(lowered_and_verified(with_attributes(forward), X).run(X), X * torch.arange(8.0))


def test_verify_starts_from_the_state_that_was_lowered_and_leaves_the_model_alone():
    model, inputs, _ = CASES["model/mutable_buffer"].sample()
    lowered = lowerdeck.lower(model, inputs)
    model(*inputs)
    total = model.total.clone()
    lowered.verify()
    assert torch.equal(model.total, total)


def test_graph_that_is_not_the_module_is_named():
    with pytest.raises(VerificationError, match="exported graph already differs"):
        lowerdeck.lower(Lambda(lambda x: x * (2 + torch.compiler.is_exporting())), (X,))


def test_command_line_holds_the_program_to_the_module(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x): return x * (2 + torch.compiler.is_exporting())\n"
        "def make(): return Net().eval(), (torch.ones(3),)\n"
    )
    status, _, err = cli("lower", f"{tmp_path}/net.py:make")
    assert status == 1 and "exported graph already differs" in " ".join(err.split())


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
def test_sizes_that_break_a_guard_are_refused(load):
    class Model(nn.Module):
        def forward(self, x, more, *, twice):
            fits = x.shape[0] % 2 == 0 and more["a"][0].shape[0] > x.shape[0]
            return x * (2 if fits else 3), more["a"][0] + 1, twice + 1

    def inputs(rows, more, twice):
        return (torch.randn(rows, 3), {"a": [torch.randn(more)]}), {"twice": torch.randn(twice)}

    sizes = {0: Dim.DYNAMIC(max=7)}, {"a": [{0: Dim.DYNAMIC(max=9)}]}, {0: 2 * Dim("half", max=5)}
    program = torch.export.export(Model(), *inputs(4, 6, 4), dynamic_shapes=sizes)
    lowered = lowerdeck.lower(load(program))
    assert lowered.verify()[0].calls >= 5
    guards = lowered.report.to_dict()["methods"][0]["guards"]
    assert {"x.shape[0] % 2 == 0", "more_a_0.shape[0] > x.shape[0]"} <= set(guards)
    assert "2 <= x.shape[0] <= 7" in guards and "x.shape[0] % 2 == 0" in str(lowered.report)
    args, kwargs = inputs(6, 9, 10)
    assert_matches(lowered.run(*args, **kwargs), Model()(*args, **kwargs))
    for args, kwargs in (inputs(3, 6, 4), inputs(4, 4, 4), inputs(4, 6, 5)):
        with pytest.raises(InputError, match="exported only for inputs where"):
            lowered.run(*args, **kwargs)


def test_guard_on_one_of_several_positional_inputs():
    sizes = {0: Dim.DYNAMIC(max=8)}, {0: Dim.DYNAMIC(max=8)}
    lowered = dynamic(lambda a, b: (a + 1, b * 2 if len_of(b) % 2 else b), X, X[:3], sizes=sizes)
    lowered.run(X[:3], X[:3])
    with pytest.raises(InputError, match=r"inputs_1.shape\[0\] % 2"):
        lowered.run(X, X)


def len_of(x):
    return x.shape[0]


def test_branch_on_a_size_of_one_is_not_silent():
    def model(x):
        return x * (2 if x.shape[0] == 1 else 3)

    with pytest.raises(VerificationError, match=r"sizes \[1, 8\].*Dim\(min=2\)"):
        dynamic(model, X, sizes=({0: Dim("rows", max=8)},)).verify()
    lowered = dynamic(model, X, sizes=({0: Dim("rows", min=2, max=8)},))
    lowered.verify()
    with pytest.raises(InputError, match=r"shape\[0\] >= 2"):
        lowered.run(X[:1])


def test_written_input_is_written_back_and_reported():
    def model(x, cache):
        cache[1:3] = x[:2] * 2
        return cache.mean(0)

    lowered, mine, theirs = lowered_and_verified(model, X, -X), X.exp(), X.exp()
    assert_matches([lowered.run(X, mine), mine], [model(X, theirs), theirs])
    (method,), (check,) = lowered.report.methods, lowered.report.verification
    assert [(port.shape, port.writes) for port in method.outputs] == [
        ([4, 8], "inputs_1"),
        ([8], None),
    ]
    assert [output.name for output in check.outputs] == ["output 0", "input inputs_1"]


DYNAMIC = {
    "conv1d": lambda: (nn.Conv1d(2, 2, 3), (2, 2, 8), 0),
    "conv2d": lambda: (nn.Conv2d(2, 2, 3), (2, 2, 8, 8), 0),
    "layer_norm": lambda: (nn.LayerNorm(8), (2, 3, 8), 0),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8), 0),
    "length": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8), 1),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_program_lowers_alike_after_a_save_and_a_load(name):
    model, shape, dim = DYNAMIC[name]()
    sizes = ({dim: Dim("size", max=4)},)
    program = torch.export.export(model.eval(), (torch.randn(shape),), dynamic_shapes=sizes)
    fresh, loaded = lowerdeck.lower(program), lowerdeck.lower(reloaded(program))
    loaded.verify()
    assert loaded.report.partitions[0].ops == fresh.report.partitions[0].ops


@pytest.mark.parametrize("name", [name for name in CASES if "dynamic" in name])
def test_dynamic_case_after_a_save_and_a_load(name):
    model, inputs, sizes = CASES[name].sample()
    lowerdeck.lower(reloaded(torch.export.export(model, inputs, dynamic_shapes=sizes))).verify()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[1] ** 0.5,
        lambda x: x * (x.shape[1] + 1) ** -0.5 + torch.sym_sqrt(2 * x.shape[1]),
        lambda x: F.scaled_dot_product_attention(x, x, x) * math.sqrt(2) / x.shape[1] ** 2,
    ],
)
def test_roots_of_a_dynamic_size(function):
    lowered = dynamic(function, X, sizes=({1: Dim("width", max=16)},))
    assert lowered.verify()[0].calls >= 5


@pytest.mark.parametrize("load", [lambda program: program, reloaded])
@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool3d(2, 2, 1, ceil_mode=True),
        nn.AvgPool3d(3, 2, 1),
        nn.ReflectionPad3d(1),
        nn.CircularPad3d(2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_shape_rules_that_only_hold_within_a_sizes_bounds(layer, load):
    x, sizes = torch.randn(2, 2, 4, 5, 4), ({3: Dim.DYNAMIC(max=8)},)
    lowerdeck.lower(load(torch.export.export(layer, (x,), dynamic_shapes=sizes))).verify()


def test_channels_that_export_wrote_as_a_formula():
    layers = nn.Sequential(
        nn.AvgPool2d(3, 2, 1), Lambda(lambda x: x.transpose(1, 2)), nn.Conv2d(4, 8, 1, groups=4)
    )
    x, sizes = torch.randn(2, 3, 8, 6), ({2: Dim.DYNAMIC(max=8)},)
    lowerdeck.lower(reloaded(torch.export.export(layers, (x,), dynamic_shapes=sizes))).verify()


def test_one_value_written_to_two_buffers():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Buffer(torch.randn_like(X)), nn.Buffer(torch.randn_like(X))

        def forward(self, x):
            before = self.first - 2 * self.second
            self.first.copy_(x)
            self.second.copy_(x)
            return before

    lowered = lowerdeck.lower(Twice(), (X,))
    lowered.verify()
    lowered.run(X)
    assert_matches(lowered.run(X + 1), -X)


def test_strings_are_fixed_and_left_out_of_the_program():
    lowered = lowered_and_verified(lambda x, mode: (mode, x * len(mode)), X, "abc")
    assert_matches(lowered.run(X, "abc"), ["abc", X * 3])
    (method,) = lowered.report.methods
    assert [port.name for port in (*method.inputs, *method.outputs)] == ["inputs_0", "output 1"]
    with pytest.raises(InputError, match="fixed to 'abc'"):
        lowered.run(X, "ab")


@pytest.mark.parametrize("value", [3, 2.5, True, None, (1, 2)])
def test_method_that_returns_a_constant(value):
    class Constant(nn.Module):
        def forward(self):
            return value

    lowered = lowerdeck.lower({"get": Constant(), "forward": mlp()}, {"get": (), "forward": (X,)})
    lowered.verify()
    assert lowered.run(method="get") == (list(value) if isinstance(value, tuple) else [value])


def swaps_until_large(x, layer):
    def step(count, a, b):
        return count + 1, b.flatten().clone().reshape(4, 8), a + layer(b).abs() + 1

    start = torch.tensor(0), layer(x), x.clone()
    count, a, b = torch.while_loop(lambda count, a, b: b.sum() < 300, step, start)
    return count, layer(a - b)


def test_while_loop_runs_as_often_as_the_data_says():
    model = Lambda(swaps_until_large, layer=nn.Linear(8, 8))
    lowered = lowered_and_verified(model, X)
    for x in (X, X + 5, X + 100):
        assert_matches(lowered.run(x), model(x))
    assert lowered.run(X)[0] > 1 and lowered.run(X + 100)[0] == 0


def test_while_loop_that_carries_a_number_is_refused():
    model = Lambda(
        lambda x: torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2), (0, x))[1]
    )
    with pytest.raises(UnsupportedError, match="while_loop"):
        lowerdeck.lower(model, (X,))


def write_and_attend(x, at, layer, cache):
    cache.index_copy_(1, at, layer(x))
    return (layer(x) @ cache.transpose(1, 2)).softmax(-1) @ cache


def write_at_start(x, at, layer, cache):
    cache.index_copy_(1, torch.arange(x.shape[1]) + at[0], layer(x))
    return layer(cache)[:, : x.shape[1]] + x


def write_heads(x, at, layer, cache):
    heads = cache.view(1, 2, 8, 2)
    heads.index_copy_(2, at, layer(x).unflatten(2, (2, 2)).transpose(1, 2))
    return heads * 2


@pytest.mark.parametrize("function", [write_and_attend, write_at_start, write_heads])
def test_edge_with_a_dynamic_write_to_a_buffer(function):
    model, length = (
        Lambda(function, layer=nn.Linear(4, 4), cache=torch.zeros(1, 8, 4)),
        Dim("n", max=7),
    )
    inputs, sizes = (torch.randn(1, 3, 4), torch.arange(3)), (({1: length}, {0: length}),)
    edge = lowerdeck.lower(model, inputs, dynamic_shapes=sizes).edge
    executor = StockExecutor(edge.to_executorch().buffer)
    for count in (3, 7, 2):
        inputs = torch.randn(1, count, 4), torch.arange(count)
        assert_matches(executor.run("forward", inputs), model(*inputs))


def test_exports_error_keeps_its_explanation_and_the_line():
    with pytest.raises(
        InputError, match=r"(?s)Constraints violated.*specialized it to be a constant"
    ):
        lowerdeck.lower(mlp(), (X,), dynamic_shapes=({1: Dim("width", max=16)},))
    with pytest.raises(InputError, match=r"test_reference.py:\d+"):
        lowerdeck.lower(Lambda(lambda x: x if x.sum() > 0 else -x), (X,))


def test_threads_lower_and_verify_side_by_side():
    model = mlp()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: lowered_and_verified(model, X).buffer, range(4)))
    assert len(set(results)) == 1
