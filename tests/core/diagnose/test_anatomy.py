"""`lowerdeck inspect` and `diff`, on our programs and on stock ones."""

import json

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import lowerdeck
from toolkit import export, lowered_case, target_or_skip

X = torch.randn(4, 64)


def layers():
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)).eval()


def inspected(cli, path):
    status, out, err = cli("inspect", path, "--json")
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize("is_stock", [False, True])
def test_inspect_finds_the_bytes_and_the_ops_of_blobs(cli, tmp_path, is_stock):
    model, path = layers(), tmp_path / "m.pte"
    if is_stock:
        edge = to_edge_transform_and_lower(export(model, X), partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)
    else:
        lowerdeck.lower(model, (X,)).save(path)
    found = inspected(cli, path)
    weights = sum(each.nbytes for each in model.parameters())
    assert weights <= found["parts"]["weights of delegates"] < 1.01 * weights
    assert 0 < found["parts"]["instructions, values and padding"] < 4000
    assert found["methods"][0]["delegates"][0]["ops"] == {"FullyConnected": 2, "Tanh": 1}
    assert "2 FullyConnected, 1 Tanh" in cli("inspect", path)[1]


def test_inspect_says_what_is_live_at_the_peak(cli, tmp_path):
    model = layers()
    lowerdeck.lower(model, (X,), keep_on_host="tanh").save(tmp_path / "m.pte")
    (method,) = inspected(cli, tmp_path / "m.pte")["methods"]
    assert 4 * 256 * 4 <= method["peak"]["bytes"] <= method["arena_bytes"][0]
    assert "[4, 256]" in method["peak"]["tensors"][0]
    assert method["kernels"] == {"aten::tanh.out": 1} and len(method["instructions"]) == 3


@pytest.mark.parametrize("target", ["tosa-int8", "ethos-u55", "coreml-fp16"])
def test_inspect_reads_the_blobs_of_other_backends(cli, tmp_path, target):
    lowered_case("model/classifier", target_or_skip(target))[0].save(tmp_path / "m.pte")
    (delegate,) = inspected(cli, tmp_path / "m.pte")["methods"][0]["delegates"]
    assert any("conv" in op.lower() for op in delegate["ops"])


def test_diff_names_what_changed(cli, tmp_path):
    model, before, after = layers(), tmp_path / "a.pte", tmp_path / "b.pte"
    lowerdeck.lower(model, (X,)).save(before)
    lowerdeck.lower(model, (X,), keep_on_host="tanh").save(after)
    status, out, _ = cli("diff", before, after)
    assert status == 0 and "forward: calls of aten::tanh.out: 0 -> 1" in out
    assert "calls of XnnpackBackend: 1 -> 2" in out and "arena bytes" in out
    assert cli("diff", before, before)[1] == "They are the same.\n"
    lowerdeck.lower(layers(), (X,)).save(after)
    assert "Only their weights" in cli("diff", before, after)[1]


def test_a_file_that_is_no_program_is_refused(cli, tmp_path):
    (tmp_path / "m.pte").write_bytes(b"text" * 20)
    status, _, err = cli("inspect", tmp_path / "m.pte")
    assert status == 2 and "m.pte" in err
