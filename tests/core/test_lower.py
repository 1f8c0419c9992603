"""What `lower` promises on any target, shown on XNNPACK."""

import copy
import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim

import lowerdeck
from lowerdeck import InputError, UnsupportedError, VerificationError
from lowerdeck.errors import Refusal
from lowerdeck.rules import Rules
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_xnnpack import XnnpackTarget
from lowerdeck_xnnpack.builder import Builder
from toolkit import CASES, assert_matches, export, host_ops, lowered_and_verified, mlp

aten = torch.ops.aten
X = torch.randn(3, 8)


def test_saved_file_runs_on_the_stock_runtime(tmp_path):
    model = mlp()
    lowered = lowerdeck.lower(model, (X,), target="xnnpack-fp32")
    lowered.save(tmp_path / "model.pte")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [lowered.buffer]
    program = Runtime.get().load_program(tmp_path / "model.pte")
    assert_matches(program.load_method("forward").execute([X]), model(X))
    report = json.loads(json.dumps(lowered.report.to_dict(), allow_nan=False))
    assert (report["version"], report["fallbacks"], report["kernels"]) == (1, [], [])
    assert report["partitions"][0]["ops"]["aten.linear.default"] == 3


@pytest.mark.parametrize("name", ["model/classifier", "model/mutable_buffer", "model/cond"])
def test_program_is_left_alone_and_gives_the_same_bytes(name):
    model, inputs, _ = CASES[name].sample()
    program = export(model, *inputs)
    before, tensors = str(program), copy.deepcopy(program.state_dict)
    buffers = []
    for target in ("xnnpack-fp32", "xnnpack-int8", "xnnpack-fp32"):
        lowered = lowerdeck.lower(program, target=target, calibration=[inputs])
        lowered.verify()
        lowered.edge.exported_program().module()(*inputs)
        buffers.append(lowered.buffer)
    assert str(program) == before and buffers[0] == buffers[2]
    torch.testing.assert_close(program.state_dict, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("target", "db"), [("xnnpack-fp32", 60), ("xnnpack-int8", 25)])
def test_edge_gives_real_numbers_and_can_be_emitted(target, db):
    model, inputs, _ = CASES["model/host_op_between"].sample()
    lowered = lowered_and_verified(model, *inputs, target=target, keep_on_host=["add"])
    assert_matches(lowered.edge.exported_program().module()(*inputs), model(*inputs), db)
    program = Runtime.get().load_program(lowered.edge.to_executorch().buffer)
    assert_matches(program.load_method("forward").execute(inputs), lowered.run(*inputs))


def test_fallback_gives_op_reason_and_line():
    class Model(nn.Module):
        def forward(self, x):
            return x.relu().cumsum(0).tanh()

    (fallback,) = lowered_and_verified(Model(), X).report.fallbacks
    assert fallback.op == "aten.cumsum.default" and "cumsum" in fallback.reason
    assert fallback.source == f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}"


def test_partitions_are_few_and_never_cyclic():
    def model(x):
        first = x.tanh()
        return first + first.cumsum(0).exp() + x.cumsum(1).sigmoid() + first.sin().cumsum(1)

    assert len(lowered_and_verified(model, X).report.partitions) == 2


@pytest.mark.parametrize(
    ("selector", "kept"),
    [
        (lambda model: model[2], ["linear"]),
        (lambda model: [nn.Tanh, "4"], ["tanh", "linear"]),
        (lambda model: [aten.sigmoid.default], ["sigmoid"]),
        (lambda model: aten.linear, ["linear"] * 3),
        (lambda model: ["aten.tanh", "Sigmoid"], ["tanh", "sigmoid"]),
        (lambda model: [torch.tanh], ["tanh"]),
    ],
)
def test_keep_on_host(selector, kept):
    model = mlp()
    assert host_ops(lowered_and_verified(model, X, keep_on_host=selector(model))) == kept


def test_selector_that_matches_nothing():
    with pytest.raises(InputError, match="'head' matches no"):
        lowerdeck.lower(mlp(), (X,), keep_on_host=["head"])


@pytest.mark.parametrize("name", CASES)
def test_every_case_is_right_on_the_host(name):
    model, inputs, shapes = CASES[name].sample()
    lowered = lowerdeck.lower(model, inputs, dynamic_shapes=shapes, keep_on_host=model)
    lowered.verify()
    assert not lowered.report.partitions


class Nested(nn.Module):
    def forward(self, pair, options, count, nothing, *, scale, shift):
        y = (pair[0] + pair[1]) * scale * count + options["bias"] - shift
        return {"y": y, "again": (y, pair[0]), "size": 3, "none": None}


def test_nested_keyword_and_plain_values():
    args = ([X, X * 2], {"bias": torch.randn(8), "unused": X + 1}, 3, None)
    kwargs = {"scale": torch.randn(8), "shift": torch.randn(8)}
    lowered = lowerdeck.lower(Nested(), args, example_kwargs=kwargs)
    lowered.verify()
    assert_matches(lowered.run(*args, **dict(reversed(kwargs.items()))), Nested()(*args, **kwargs))


def test_several_methods():
    model, other = mlp(), nn.Conv1d(3, 2, 3).eval()
    lowered = lowerdeck.lower({"a": export(model, X), "b": other}, {"b": (X,)})
    assert [check.method for check in lowered.verify()] == ["a", "b"]
    assert_matches(lowered.run(X, method="b"), other(X))
    with pytest.raises(InputError, match="it has a, b"):
        lowered.run(X)


def test_methods_share_state():
    model, inputs, _ = CASES["model/mutable_buffer"].sample()
    lowered = lowerdeck.lower({"a": model, "b": model}, {"a": inputs, "b": inputs})
    for name in "aba":
        assert_matches(lowered.run(*inputs, method=name), model(*inputs))


def returns_old_state(x, state):
    old = state.clone()
    state.copy_(x)
    return old.reshape(-1)


def writes_cache_and_input(x, state):
    state[1:2] = x[:1].exp()
    x.add_(state)
    return x * 2


@pytest.mark.parametrize("function", [returns_old_state, writes_cache_and_input])
def test_state_carries_over_between_runs(function):
    model = Lambda(function, state=torch.randn(3, 8))
    lowered = lowerdeck.lower(model, (X.clone(),))
    for _ in range(3):
        x = torch.randn(3, 8)
        theirs = x.clone()
        assert_matches([lowered.run(x), x], [model(theirs), theirs])


def test_both_branches_of_cond():
    model, (x, flag), _ = CASES["model/cond"].sample()
    lowered = lowerdeck.lower(model, (x, flag))
    assert "cond" in [fallback.op for fallback in lowered.report.fallbacks]
    lowered.verify(x, flag), lowered.verify(x, -flag)


def test_dynamic_batch_and_sequence():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    shapes = ({0: Dim("batch", max=6), 1: Dim("length", max=20)},)
    lowered = lowerdeck.lower(model, (torch.randn(3, 7, 16),), dynamic_shapes=shapes)
    for batch, length in ((1, 1), (6, 20), (2, 9), (5, 2)):
        x = torch.randn(batch, length, 16)
        assert_matches(lowered.run(x), model(x))
    assert all(
        "two dynamic" in f.reason or "lone reshape" in f.reason for f in lowered.report.fallbacks
    )
    with pytest.raises(InputError, match=r"shape \[7, 3, 16\]"):
        lowered.run(torch.randn(7, 3, 16))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x.shape[0]).mean(0),
        lambda x: x[1:] + x[:-1],
        lambda x: x[-1] + x.sum(0),
        lambda x: torch.cat([x, x]).relu().flatten(),
        lambda x: (x @ x.t()).reshape(-1).tanh(),
        lambda x: x + torch.arange(x.shape[0])[:, None] + torch.ones_like(x),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        lambda x: F.conv1d(x.t()[None], torch.ones(2, 8, 3), padding=1)[..., ::2],
    ],
)
def test_dynamic_sizes_as_numbers(function):
    model = Lambda(function)
    lowered = lowerdeck.lower(
        model, (torch.randn(6, 8),), dynamic_shapes=(({0: Dim.DYNAMIC(min=3, max=12)},),)
    )
    for rows in (4, 12, 7):
        x = torch.randn(rows, 8)
        assert_matches(lowered.run(x), model(x))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.relu()[x > 0] * 2, lambda x: x.nonzero(), lambda x: x * x.argmax().item()],
)
def test_sizes_that_depend_on_data(function):
    lowered_and_verified(function, X)


def test_constant_whose_unit_dimensions_look_channels_last():
    floor = torch.randn(1, 1, 1, 3).permute(0, 3, 1, 2)
    model = Lambda(lambda x, floor: x.maximum(floor), floor=floor)
    lowered_and_verified(model, torch.randn(2, 3, 4, 4), keep_on_host="maximum")


def test_channels_last_input_needs_no_permute():
    model, (x,), _ = CASES["model/classifier_channels_last"].sample()
    lowered = lowered_and_verified(model, x)
    assert (
        "aten.permute.default" not in lowered.report.partitions[0].ops
        and not lowered.report.kernels
    )
    assert_matches(lowered.run(x.contiguous()), model(x))


@pytest.mark.parametrize(
    "op", ["linalg_qr", "to.dtype"], ids=["no kernel", "kernel lacks the dtype"]
)
def test_unsupported_op_is_named_with_its_line(op):
    class Model(nn.Module):
        def forward(self, x):
            return torch.linalg.qr(x.relu())[1] if "qr" in op else x.to(torch.float8_e4m3fn).float()

    with pytest.raises(UnsupportedError, match=rf"{op}.*test_lower.py:\d+"):
        lowerdeck.lower(Model(), (X,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lowerdeck.lower(nn.Dropout(), (X,)), "training mode"),
        (lambda: lowerdeck.lower(nn.BatchNorm1d(8), (X,)), "training mode"),
        (lambda: lowerdeck.lower(mlp(), (X,), "xnnpack-fp23"), "did you mean xnnpack-fp32"),
        (lambda: lowerdeck.lower(mlp()), "needs example inputs"),
        (
            lambda: lowerdeck.lower(Lambda(lambda x: x if x.sum() > 0 else -x), (X,)),
            "does not export",
        ),
        (lambda: lowerdeck.lower(mlp(), (X,), dynamic_shapes=({0: Dim("n")},)), "no upper bound"),
        (lambda: lowerdeck.lower(mlp(), (X,)).run(X.double()), "dtype"),
        (lambda: lowerdeck.lower(mlp(), (X,)).run(X, X), "expected 1 input"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def target_with(op, rule):
    extra = Rules()
    extra.add(op)(rule)
    return type("Altered", (XnnpackTarget,), {"rules": XnnpackTarget.rules + extra})()


def test_verify_catches_a_wrong_rule():
    target = target_with(
        aten.tanh.default, lambda op, out: out.unary("Sin", out.read(op, op.input), out.write(op))
    )
    with pytest.raises(VerificationError, match="output 0"):
        lowerdeck.lower(mlp(), (X,), target).verify()


def test_rule_that_ignores_an_argument_is_refused():
    def forgetful(op, out):
        out.unary("Gelu", out.read(op, op.input), out.write(op))

    target = target_with(aten.gelu.default, forgetful)
    assert not lowered_and_verified(F.gelu, X, target=target).report.fallbacks
    lowered = lowered_and_verified(lambda x: F.gelu(x, approximate="tanh"), X, target=target)
    assert "aten.gelu.default" not in lowered.report.partitions[0].ops


def test_op_that_the_runtime_rejects_is_found_and_left_on_the_host():
    def unloadable(op, out):
        out.unary("StaticTranspose", out.read(op, op.input), out.write(op), num_dims=2, perm=[0, 0])

    lowered = lowered_and_verified(mlp(), X, target=target_with(aten.sigmoid.default, unloadable))
    assert host_ops(lowered) == ["sigmoid"]
    assert "runtime rejects" in lowered.report.fallbacks[0].reason


def test_rejected_piece_sends_the_whole_op_to_the_host():
    class Picky(Builder):
        def finish(self, partition):
            if any(op.target is aten.rsqrt.default for op in partition.ops):
                raise Refusal("the vendor says no")
            return super().finish(partition)

    @dataclasses.dataclass(frozen=True)
    class PickyTarget(XnnpackTarget):
        def builder(self):
            return Picky()

    lowered = lowered_and_verified(
        nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), X, target=PickyTarget()
    )
    assert [(f.op, f.reason) for f in lowered.report.fallbacks] == [
        ("aten.layer_norm.default", "the vendor says no")
    ]
    assert lowered.report.kernels == ["aten::native_layer_norm.out"]
