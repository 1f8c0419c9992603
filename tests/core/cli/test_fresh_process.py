"""`run` and `reduce` work in a fresh process. The macOS job runs this file too."""

import os

import numpy as np
import pytest
import torch

from lowerdeck.worker import Worker
from toolkit import assert_matches, lowered_case

PLANTED = """
import os

import torch
from torch import nn


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), (torch.randn(2, 4),)


def _replace_tanh(program):
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.neg.default


unpicklable = lambda program: _replace_tanh(program)
"""


@pytest.fixture(autouse=True)
def no_fork(monkeypatch, tmp_path):
    """The runtime is loaded here, and macOS does not survive a fork after that."""
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    monkeypatch.chdir(tmp_path)


def test_run(cli):
    lowered, model, inputs = lowered_case("layer/linear")
    lowered.save("m.pte")
    np.save("x.npy", inputs[0])
    status, _, err = cli("run", "m.pte", "x.npy", "-o", "y.npy")
    assert status == 0, err
    assert_matches(torch.tensor(np.load("y.npy")), model(*inputs))


def test_reduce(cli, tmp_path):
    (tmp_path / "faulty.py").write_text(PLANTED)
    status, out, err = cli("reduce", "faulty.py:model", "--pass", "faulty.py:unpicklable")
    assert status == 0 and "1 of 2 ops fail" in out, err
    calls = [n for n in torch.export.load("reduced.pt2").graph.nodes if n.op == "call_function"]
    assert [node.target for node in calls] == [torch.ops.aten.tanh.default]


def test_worker_carries_tensors_of_any_dtype_and_layout(tmp_path):
    (tmp_path / "tempfile.py").write_text("raise ImportError('the current folder was searched')")
    wide = torch.arange(65500, 65524).view(1, 2, 3, 4).to(torch.uint16)
    given = [wide.contiguous(memory_format=torch.channels_last), torch.ones(2).bfloat16()]
    worker = Worker()
    for mine, theirs in zip(given, worker.call(list, given), strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert mine.tolist() == theirs.tolist()
    worker.close()
