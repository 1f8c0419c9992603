import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerdeck import InputError
from lowerdeck.ir.program import copy_program
from lowerdeck.passes import (
    RewriteOps,
    canonicalize,
    fold_constants,
    fuse_batch_norm,
    remove_permutes,
)
from lowerdeck.rewrites import REWRITES
from lowerdeck.suite.cases.fuzz import random_program
from lowerdeck.suite.cases.tools import Lambda, trained
from toolkit import CASES, export, final_graph, lowered_and_verified, ops, run_checked


def between_permutes(x, gain):
    return (x.permute(0, 2, 3, 1) * gain).permute(0, 3, 1, 2)


@pytest.mark.parametrize("shape", [(1, 256, 1, 1), (2, 256, 3, 5)])
@pytest.mark.parametrize("gain_shape", [(), (1,), (256,), (1, 1, 256)])
def test_permutes_go_around_a_broadcast_constant(shape, gain_shape):
    program = export(between_permutes, torch.randn(shape), gain=torch.randn(gain_shape))
    assert ops(run_checked(remove_permutes, program)) == ["mul"]


def test_shared_constant_is_copied():
    def model(x, y, gain):
        return between_permutes(x, gain), y + gain

    program = export(model, torch.randn(2, 4, 3, 5), torch.randn(4), gain=torch.randn(4))
    assert ops(run_checked(remove_permutes, program)) == ["mul", "add"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(0, 2, 1).cumsum(-1).permute(0, 2, 1),
        lambda x: F.layer_norm(x.permute(0, 2, 1), [3]).permute(0, 2, 1),
        lambda x: (x.permute(0, 2, 1) + 1).reshape(2, 3, 4).permute(0, 2, 1),
    ],
)
def test_permutes_stay_where_order_matters(function):
    assert (
        ops(run_checked(remove_permutes, export(function, torch.randn(2, 3, 4)))).count("permute")
        == 2
    )


def turned(function):
    return lambda x: function(x.permute(0, 2, 1)).permute(0, 2, 1)


ACROSS_RESHAPES = {
    "unsqueeze": turned(lambda x: x.unsqueeze(2).square().squeeze(2)),
    "unsqueeze_last": turned(lambda x: x.unsqueeze(-1).sin().squeeze(3)),
    "several_units": turned(lambda x: x[:, None, None].cos().squeeze((1, 2)) + x),
    "split_axis": turned(
        lambda x: (x.reshape(2, 2, 3, 4) * torch.arange(3.0)[:, None]).flatten(1, 2)
    ),
    "repeat_last": turned(lambda x: F.hardtanh((x * x).repeat_interleave(2, -1))),
    "repeat_middle": turned(lambda x: x.repeat_interleave(4, 1)),
    "repeat_both": turned(lambda x: x.repeat_interleave(2, 1).relu().repeat_interleave(3, 2)),
    "stack": turned(lambda x: torch.cat([x[:, None], -x[:, None]], 1).exp().mean(1)),
    "mean": lambda x: x.permute(2, 0, 1).mean(1).t(),
    "squeeze": lambda x: x[None].permute(0, 3, 1, 2).squeeze(0).relu().permute(1, 2, 0),
}


@pytest.mark.parametrize("name", ACROSS_RESHAPES)
def test_permutes_cancel_across_reshapes(name):
    program = export(ACROSS_RESHAPES[name], torch.randn(2, 4, 6))
    assert "permute" not in ops(run_checked(remove_permutes, program))


def test_lowering_cancels_them_too():
    lowered = lowered_and_verified(ACROSS_RESHAPES["repeat_last"], torch.randn(2, 4, 6))
    assert "permute" not in ops(final_graph(lowered))


def moved_elements(program):
    permutes = program.graph.find_nodes(op="call_function", target=torch.ops.aten.permute.default)
    return sum(node.meta["val"].numel() for node in permutes)


@pytest.mark.parametrize("seed", range(40))
def test_reshapes_between_permutes_never_move_more(seed):
    pick = random.Random(seed)
    ways = [
        lambda t, axis: t.unsqueeze(axis),
        lambda t, axis: t.squeeze() if t.squeeze().ndim else t,
        lambda t, axis: t.repeat_interleave(2, axis),
        lambda t, axis: t.flatten(max(axis - 1, 0), axis),
        lambda t, axis: t.unflatten(axis, (2 - t.shape[axis] % 2, -1)),
        lambda t, axis: t.sum(axis) if t.ndim > 2 else t,
        lambda t, axis: t.movedim(axis, -1),
    ]
    steps = [(pick.choice(ways), pick.random()) for _ in range(pick.randint(2, 6))]

    def model(x):
        values = [x.permute(0, 2, 1)]
        for way, where in steps:
            values.append(way(values[-1], int(where * values[-1].ndim)).sin())
        return values[-1].movedim(1 % values[-1].ndim, -1), values[seed % 3] * 2 if seed % 2 else x

    program = canonicalize(export(model, torch.randn(2, 4, 6)))
    before = moved_elements(program)
    assert moved_elements(run_checked(remove_permutes, program)) <= before


@pytest.mark.parametrize("seed", range(80))
def test_any_rank_order_and_broadcast(seed):
    pick = random.Random(seed)
    shape = [pick.choice((1, 2, 3, 4)) for _ in range(pick.randint(2, 5))]
    order = pick.sample(range(len(shape)), len(shape))
    back = [order.index(axis) for axis in range(len(shape))]

    def operand():
        kept = [shape[axis] for axis in order][pick.randint(0, len(shape)) :]
        return torch.randn([size if pick.random() < 0.7 else 1 for size in kept])

    def model(x, *computed, first, second):
        y = torch.maximum(first - x.permute(order), second).relu()
        return (y * computed[0] if computed else y).permute(back)

    computed = [operand()] * (seed % 2)
    program = export(model, torch.randn(shape), *computed, first=operand(), second=operand())
    assert ops(run_checked(remove_permutes, program)).count("permute") <= len(computed)


@pytest.mark.parametrize("seed", range(60))
def test_chain_of_reshapes_and_permutes(seed):
    pick, steps, probe = random.Random(seed), [], torch.empty(2, 3, 4, 1, 6)
    x = torch.randn(probe.shape)
    for _ in range(pick.randint(2, 5)):
        sizes = pick.choice(
            [(2, 3, 4, 6), (6, 24), (2, 1, 72), (4, 3, 2, 6), (12, 2, 6), (6, 4, 2, 3)]
        )
        order = pick.sample(range(probe.ndim), probe.ndim)
        steps.append(
            pick.choice([lambda t, s=sizes: t.reshape(s), lambda t, o=order: t.permute(o)])
        )
        probe = steps[-1](probe)

    def model(t):
        middle = None
        for index, step in enumerate(steps):
            t = step(t)
            middle = t if index == seed % 4 else middle
        return t, middle

    program = export(model, x)
    before = ops(program).count("permute")
    assert ops(run_checked(remove_permutes, program)).count("permute") <= before


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, bias=False), (2, 4, 7)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
        (lambda: nn.Conv3d(4, 6, 2), (1, 4, 3, 4, 5)),
        (lambda: nn.ConvTranspose1d(4, 6, 3), (2, 4, 7)),
        (lambda: nn.ConvTranspose2d(6, 6, 2, 2), (1, 6, 3, 3)),
        (lambda: nn.ConvTranspose3d(4, 6, 2, groups=2), (1, 4, 2, 3, 2)),
        (lambda: nn.Linear(4, 6), (3, 4)),
    ],
)
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_is_folded(make, shape, affine):
    norm = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(6, affine=affine)
    program = export(trained(nn.Sequential(make(), norm)), torch.randn(shape))
    assert ops(run_checked(fuse_batch_norm, program)) in (["convolution"], ["linear"])


def test_layers_that_share_weights_are_folded_apart():
    parts = {"conv": nn.Conv2d(2, 2, 1), "a": nn.BatchNorm2d(2), "b": nn.BatchNorm2d(2)}
    model = trained(Lambda(lambda x, conv, a, b: (a(conv(x)), b(conv(-x)), conv(x * 2)), **parts))
    weight = parts["conv"].weight.clone()
    assert "batch_norm" not in ops(
        run_checked(fuse_batch_norm, export(model, torch.randn(1, 2, 3, 3)))
    )
    assert torch.equal(parts["conv"].weight, weight)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x, fc, bn: bn(fc(x)), (2, 4, 4)), (lambda x, fc, bn: bn(y := fc(x)) + y, (2, 4))],
    ids=["other axis", "second user"],
)
def test_batch_norm_stays_where_folding_is_wrong(function, shape):
    model = trained(Lambda(function, fc=nn.Linear(4, 4), bn=nn.BatchNorm1d(4)))
    assert "batch_norm" in ops(run_checked(fuse_batch_norm, export(model, torch.randn(shape))))


def test_constants_are_folded():
    program = export(
        lambda x, w: x + (w.t() * 2).split(1)[0].exp(), torch.randn(3), w=torch.randn(3, 2)
    )
    assert ops(run_checked(fold_constants, program)) == ["add"]
    assert len(program.graph_signature.input_specs) == 2


def test_state_random_numbers_and_huge_results_are_not_folded():
    def model(x, count, row):
        count.add_(1)
        return x + count * 2, x + torch.rand(3), x.sum() + row.expand(4096, 4096)

    program = fold_constants(
        export(model, torch.randn(3), count=torch.zeros(3), row=torch.ones(4096))
    )
    assert {"mul", "rand", "expand"} <= set(ops(program))


def written_through_a_view(x):
    y = x * 2
    y[:, 1].relu_()
    return y


def seen_through_dropout(x):
    y = x + 1
    return F.dropout(y, 0.5, False).neg_() + y


def view_taken_earlier(x):
    y = x.exp()
    row = y[0]
    y.mul_(3)
    return row + 1


@pytest.mark.parametrize(
    "function",
    [
        written_through_a_view,
        seen_through_dropout,
        view_taken_earlier,
        lambda x: (x * 2).relu_().add_(x),
        lambda x: x.half().add_(x),
        lambda x: x.t().contiguous().as_strided([2, 2], [1, 2], 1),
        lambda x: (x * 1.5).t().as_strided([2, 2], [1, 2], 1),
    ],
)
def test_aliases_and_strides(function):
    names = ops(run_checked(canonicalize, export(function, torch.randn(2, 3))))
    assert not any(name.endswith("_") or name == "as_strided" for name in names)


@pytest.mark.parametrize("each", [canonicalize, fold_constants, fuse_batch_norm, remove_permutes])
@pytest.mark.parametrize("seed", range(12))
def test_passes_on_random_programs(each, seed):
    model, inputs = random_program(seed)
    run_checked(each, export(model, *inputs))


@pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("op/", "layer/", "conv2d/", "conv3d/"))]
)
def test_rewrites_that_fit_a_case_keep_its_result(name):
    """Some rewrites fit no case. `test_rewrites.py` has an example for every one."""
    model, inputs, _ = CASES[name].sample()
    source = export(model, *inputs)
    program = run_checked(canonicalize, copy_program(source))
    present = {node.target for node in program.graph.nodes}
    for rewrite in [rewrite for rewrite in REWRITES if present & set(rewrite.ops)]:
        run_checked(RewriteOps([rewrite.name]), copy_program(source))


def test_rewrite_by_name():
    program = export(nn.Conv3d(2, 3, 2), torch.randn(1, 2, 4, 4, 4))
    run_checked(RewriteOps(["conv3d_as_conv2d"]), program)
    (conv,) = [node for node in program.graph.nodes if "convolution" in node.name]
    assert conv.meta["val"].ndim == 4
    with pytest.raises(InputError, match="conv3d_as_conv2d"):
        RewriteOps(["conv4d"])
