"""What a backend's author works with: dumps, `lowerdeck.testing`, and the refusal of dead rules."""

import itertools

import pytest
import torch
from torch import nn

import lowerdeck
from lowerdeck import InputError, UnsupportedError, testing
from lowerdeck.rules import Rules
from toolkit import aten, mlp


def test_dumps_show_each_change_with_formats_and_places(tmp_path):
    x = torch.randn(2, 8)
    options = {"calibration": [(x,)], "keep_on_host": "tanh", "dump_dir": tmp_path}
    (tmp_path / "mine.txt").write_text("kept")
    lowerdeck.lower(mlp(), (x,), "xnnpack-int8", **options)
    texts = [path.read_text() for path in sorted(tmp_path.glob("0*.txt"))]
    assert len(texts) > 2 and all(a != b for a, b in itertools.pairwise(texts))
    assert "float32[2, 8] = tanh(" in texts[0] and "@" not in texts[0]
    assert "int8[2, 8] * " in texts[-1] and "@ target int8" in texts[-1]
    assert "@ host: keep_on_host asks for it" in texts[-1]
    lowerdeck.lower(nn.ReLU().eval(), (x,), dump_dir=tmp_path)
    assert not any("tanh" in path.read_text() for path in tmp_path.glob("0*.txt"))
    assert (tmp_path / "mine.txt").read_text() == "kept"


def test_a_failed_lowering_leaves_its_dumps(tmp_path):
    with pytest.raises(UnsupportedError):
        lowerdeck.lower(testing.export(torch.linalg.svdvals, torch.eye(3)), dump_dir=tmp_path)
    assert any("svd" in path.read_text() for path in tmp_path.glob("0*.txt"))


def test_assertions_fail_when_they_should():
    lowered = testing.lowered_and_verified(mlp(), torch.randn(2, 8), keep_on_host="tanh")
    testing.assert_placed(lowered, on_host=["tanh"], partitions=2)
    with pytest.raises(AssertionError, match=r"tanh.*keep_on_host"):
        testing.assert_placed(lowered)
    with pytest.raises(AssertionError, match="there are 2"):
        testing.assert_placed(lowered, ["tanh"], partitions=1)
    program = testing.export(torch.neg, torch.randn(3))
    text = "inputs_0: float32[3]\n%0: float32[3] = neg(inputs_0)\nreturn %0"
    testing.assert_graph(program, text)
    with pytest.raises(AssertionError, match="differs"):
        testing.assert_graph(program, text.replace("neg", "abs"))

    def wrong(program):
        program.graph.find_nodes(op="call_function", target=aten.neg.default)[
            0
        ].target = aten.abs.default
        program.graph_module.recompile()

    with pytest.raises(AssertionError, match="the result"):
        testing.run_checked(wrong, testing.export(torch.neg, torch.ones(3)))


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        (aten.relu.default, "aten.clamp.default"),
        (aten.relu_.default, "aten.clamp.default"),
        (aten.conv2d.default, "aten.convolution.default"),
        (aten.linear, "aten.linear.default"),
        (aten.topk, "aten.topk.default"),
    ],
)
def test_a_rule_that_would_never_be_called_is_refused(op, advice):
    with pytest.raises(InputError, match=advice):
        Rules().add(op)
