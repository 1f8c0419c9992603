"""A bug in one of our forms or rewrites stops lowering. It never passes for an unsupported op."""

import contextlib
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from lowerdeck import UnsupportedError
from lowerdeck.errors import LoweringError, require
from lowerdeck.forms import FIRST_OUTPUT_FORMS, FORMS
from lowerdeck.ir.nodes import aten
from lowerdeck.passes import canonicalize
from lowerdeck.rewrites import Rewrite, Rewrites
from lowerdeck_xnnpack.targets import XnnpackTarget
from toolkit import export, host_ops, lowered_and_verified, needs_target

NAMED = r"misspelt, which rewrites {op}, has a bug: NameError: name 'tensro'"


def misspelt(*args, **kwargs):
    return tensro  # noqa: F821


def with_rewrites(op, *functions):
    @dataclasses.dataclass(frozen=True)
    class Extended(XnnpackTarget):
        own = Rewrites(*(Rewrite((op,), function) for function in functions))
        rewrites = XnnpackTarget.rewrites.extended_with(own)

    return Extended()


@pytest.mark.parametrize(
    ("table", "op", "model"),
    [
        (FORMS, aten.relu.default, torch.relu),
        (FIRST_OUTPUT_FORMS, aten.max.dim, lambda x: x.max(1).values),
        (FORMS, aten.mul.Tensor, lambda x: F.glu(x, 0)),
        (FORMS, aten.cat.default, lambda x: x.roll(1, 0)),
        (FORMS, aten.slice.Tensor, lambda x: x.narrow(0, 1, 2)),
        (FORMS, aten.mul.Tensor, lambda x: x.sinc()),
    ],
    ids=[
        "called by the model",
        "of a first output",
        "inside another form",
        "inside a rewrite",
        "inside a composite op of torch's",
        "inside a decomposition of torch's",
    ],
)
def test_bug_in_a_form_is_named(monkeypatch, table, op, model):
    lowered_and_verified(model, torch.randn(4, 6))
    monkeypatch.setitem(table, op, misspelt)
    with pytest.raises(LoweringError, match=NAMED.format(op=op)) as caught:
        lowered_and_verified(model, torch.randn(4, 6))
    assert isinstance(caught.value.__cause__, NameError)


def test_bug_in_a_form_stops_the_public_pass(monkeypatch):
    monkeypatch.setitem(FORMS, aten.relu.default, misspelt)
    with pytest.raises(LoweringError, match=NAMED.format(op=aten.relu.default)):
        canonicalize(export(torch.relu, torch.randn(3)))


def writes_then_fails(x, *args):
    x.view(-1).add_(1)
    return misspelt()


@pytest.mark.parametrize("function", [misspelt, writes_then_fails])
def test_bug_in_a_rewrite_is_named_though_the_host_could_run_the_op(function):
    target = with_rewrites(aten.cumsum.default, function)
    with pytest.raises(LoweringError, match=f"{function.__name__}, .* has a bug: NameError"):
        lowered_and_verified(lambda x: x.cumsum(0), torch.randn(4), target=target)


def test_bug_in_a_rewrite_of_a_decompositions_piece_is_named():
    target = with_rewrites(aten.where.self, misspelt)
    with pytest.raises(LoweringError, match=NAMED.format(op=aten.where.self)):
        lowered_and_verified(torch.sinc, torch.randn(4), target=target)


def test_refusal_and_shape_guard_only_pass_a_rewrite_over():
    asked = []

    def refuses(x, *args):
        asked.append("refuses")
        require(False, "not today")

    def asks_a_dynamic_size(x, *args):
        asked.append("asks")
        return x if x.shape[0] > 5 else -x

    lowered = lowered_and_verified(
        lambda x: x.cumsum(0),
        torch.randn(4),
        target=with_rewrites(aten.cumsum.default, refuses, asks_a_dynamic_size),
        dynamic_shapes=(({0: torch.export.Dim("size", min=2, max=9)},),),
    )
    assert asked == ["refuses", "asks"] and host_ops(lowered) == ["cumsum"]


@torch.library.custom_op("own_bugs::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)


opaque.register_fake(torch.empty_like)


def test_every_rewrites_reason_is_given_when_none_fits():
    def first(x):
        require(x.ndim == 2, "it is no matrix")

    def second(x):
        require(not x.is_floating_point(), "it takes floats")

    target = with_rewrites(torch.ops.own_bugs.opaque.default, first, second)
    with pytest.raises(UnsupportedError, match="in pieces, it is no matrix; or it takes floats"):
        lowered_and_verified(lambda x: opaque(x), torch.randn(4), target=target)


def test_decomposition_that_fails_gives_the_real_reason():
    def spectrum(x):
        return torch.stft(x, 16, center=False, return_complex=True, align_to_window=True).abs()

    with pytest.raises(UnsupportedError, match=r"stft.*aligned to the window.*writes in place"):
        lowered_and_verified(spectrum, torch.randn(64))


def dynamic_image():
    sizes = {axis: torch.export.Dim(f"size{axis}", min=3, max=20) for axis in (2, 3)}
    return {"dynamic_shapes": ((sizes,),)}


def test_ratio_of_dynamic_sizes_leaves_a_resize_to_the_host():
    x = torch.randn(1, 2, 9, 8)
    lowered = lowered_and_verified(lambda x: F.interpolate(x, (13, 5)), x, **dynamic_image())
    assert host_ops(lowered) == ["upsample_nearest2d"]


def test_size_that_is_a_root_of_a_dynamic_one_is_refused():
    with pytest.raises(UnsupportedError, match="arithmetic on a dynamic size"):
        lowered_and_verified(
            lambda x: x + torch.sym_int(x.shape[2] ** 0.5),
            torch.randn(1, 2, 9, 8),
            **dynamic_image(),
        )


def test_order_statistics_of_a_single_number():
    lowered_and_verified(lambda x: [*x.sort(0), *x.median(0), *x.kthvalue(1)], torch.tensor(1.5))


def test_resize_of_an_empty_batch_has_a_canonical_form():
    program = canonicalize(export(lambda x: F.interpolate(x, (9, 4)), torch.randn(0, 2, 3, 3)))
    assert program.module()(torch.randn(0, 2, 3, 3)).shape == (0, 2, 9, 4)


@needs_target("cadence-int8")
@pytest.mark.parametrize("function", [lambda x: x.cumsum(0), lambda x: x.log_softmax(0)])
def test_empty_tensor_is_right_or_refused(function):
    with contextlib.suppress(UnsupportedError):
        lowered_and_verified(function, torch.randn(0, 4), target="cadence-int8")
