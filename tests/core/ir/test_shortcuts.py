"""Each quicker way to do a step of lowering gives what the plain way does."""

import numpy as np
import pytest
import torch

from lowerdeck.ir.editor import Editor
from lowerdeck.ir.nodes import aten
from lowerdeck.ir.program import user_inputs
from lowerdeck.quantize.histogram import BINS, Histogram
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util import pieces


@pytest.mark.parametrize("shape", [(5,), (700, 301), (1, 1, 3, 200_001), (3, 50_000, 2)])
def test_a_formula_in_pieces_is_the_formula(shape):
    for x in (torch.randn(shape), torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))):
        scale = torch.rand(*shape[:-1], 1) / 9 + 0.1
        found = pieces.elementwise(lambda a, b: (a / b).round(), torch.int8, x, scale)
        assert torch.equal(found, (x / scale).round().to(torch.int8))
        assert torch.equal(torch.cat(pieces.flat_pieces(x)).sort()[0], x.flatten().sort()[0])


def histogram_of(batches):
    histogram, low, high = Histogram(), np.inf, -np.inf
    for batch in batches:
        low, high = min(low, batch.min().item()), max(high, batch.max().item())
        histogram.add(batch, low, high)
    everything = torch.cat([batch.flatten() for batch in batches]).double().numpy()
    return histogram.counts, np.histogram(everything, BINS, (low, high))[0]


@pytest.mark.parametrize("scale", [1, 1e-38, 1e-20, 1e25, 1.5e37])
def test_histogram_counts_as_numpy_does_while_its_range_grows(scale):
    batches = [(torch.randn(3, 50_000) * spread + spread) * scale for spread in (0.01, 1, 0.5, 3)]
    found, expected = histogram_of(batches)
    assert found.sum() == pytest.approx(expected.sum())
    assert np.abs(found.cumsum() - expected.cumsum()).max() < 0.002 * expected.sum()


@pytest.mark.parametrize("constant", [-1.0, 0.3, 2.0])
def test_histogram_keeps_a_constant_batch_in_its_own_bin(constant):
    found, expected = histogram_of([torch.full([100], constant), torch.tensor([-1.0, 2.0])])
    assert np.array_equal(found, expected)


def test_remembered_types_tell_sizes_apart_and_never_share_a_length_from_the_data():
    rows, columns = (torch.export.Dim(name, max=9) for name in ("rows", "columns"))
    program = torch.export.export(
        Lambda(torch.relu), (torch.randn(3, 3),), dynamic_shapes=(({0: rows, 1: columns},),)
    )
    types, x = Editor(program).types, user_inputs(program)[0].meta["val"]

    def formulas(op, *args):
        return [size.node.expr for size in types.infer(op, args, {}).shape[:1]]

    turned = types.val_for(types.infer(aten.t.default, (x,), {}))
    for _ in range(2):
        assert formulas(aten.relu.default, x) == [x.shape[0].node.expr]
        assert formulas(aten.relu.default, turned) == [x.shape[1].node.expr]
    assert formulas(aten.nonzero.default, x) != formulas(aten.nonzero.default, x)
