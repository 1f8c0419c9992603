"""The commands, as a script would call them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from lowerdeck import registry
from toolkit import assert_matches, export, lowered_case, mlp

MODELS = """
import torch
from torch import nn

class Branchy(nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x

def chatty():
    print("chatter")
    return nn.Sequential(nn.Linear(8, 4), nn.ReLU()).eval(), (torch.ones(3, 8),)

def training():
    return nn.Sequential(nn.Linear(8, 4), nn.Dropout()), (torch.ones(3, 8),)

def unexportable():
    return Branchy().eval(), (torch.ones(3),)

def nothing():
    return 3

def wrong(program):
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
        node.target = torch.ops.aten.neg.default
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a model as source, as an archive and as a program, with inputs for it."""
    monkeypatch.chdir(tmp_path)
    x = torch.randn(3, 8)
    (tmp_path / "nets.py").write_text(MODELS)
    torch.export.save(export(mlp(), x), "model.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:900])
    lowered_case("model/host_op_between")[0].save("two.pte")
    np.save("x.npy", x.numpy())
    np.save("narrow.npy", x[:, :5].numpy())
    return tmp_path


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lowerdeck", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "explain" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize("suffix", ["npy", "npz", "pt"])
def test_lower_then_run(cli, folder, suffix):
    status, out, _ = cli("lower", "model.pt2", "--target", "xnnpack-fp32", "-o", "m.pte", "--json")
    report, x = json.loads(out), torch.tensor(np.load("x.npy"))
    assert status == 0 and report["verification"][0]["outputs"][0]["snr_db"] > 80
    assert {"version", "partitions", "fallbacks", "kernels", "seconds", "cost"} <= set(report)
    np.savez("x.npz", x=x)
    torch.save(x, "x.pt")
    assert cli("run", "m.pte", f"x.{suffix}", "-o", "y.npy")[0] == 0
    assert_matches(torch.tensor(np.load("y.npy")), torch.export.load("model.pt2").module()(x))


def test_only_the_report_reaches_stdout(folder):
    command = [sys.executable, "-m", "lowerdeck", "lower", "nets.py:chatty", "--json"]
    command += ["-t", "xnnpack-int8", "--calibration", "x.npy"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["target"] == "xnnpack-int8"
    assert "verify" in done.stderr and "chatter" not in done.stderr and "W1" not in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("lower gone.pt2", "gone.pt2: No such file"),
        ("lower cut.pt2", "cut.pt2 is truncated"),
        ("lower model.pt2 -t xnnpack-fp23", "did you mean xnnpack-fp32"),
        ("lower model.pt2 --soc SM8650", "xnnpack-fp32 has no option --soc"),
        ("lower model.pt2 -o gone/m.pte", "gone does not exist"),
        ("lower model.pt2 -t xnnpack-int8 --calibration narrow.npy", "narrow.npy"),
        ("lower nets.py", "nets.py:function"),
        ("lower nets.py:absent", "no function"),
        ("lower nets.py:training", "training mode"),
        ("lower nets.py:unexportable", "does not export"),
        ("lower nets.py:nothing", "must return"),
        ("run two.pte x.npy", "takes 2 tensors"),
        ("run two.pte x.npy narrow.npy", "input 1 has the wrong shape"),
        ("run two.pte x.npy x.npy --method other", "no method 'other'"),
        ("run model.pt2 x.npy", "not an ExecuTorch program"),
        ("runner build two.pte --runner abacus", "unknown runner"),
        ("runner check two.pte nets.py", "is not a kernel's name"),
    ],
)
def test_bad_input_is_one_short_message(cli, folder, command, message):
    status, out, err = cli(*command.split())
    assert (status, out) == (2, "") and "Traceback" not in err
    assert message in err.splitlines()[-1]


def test_failed_verification_leaves_the_output_and_names_the_pass(cli, folder):
    before = (folder / "two.pte").read_bytes()
    status, _, err = cli("lower", "nets.py:chatty", "--pass", "nets.py:wrong", "-o", "two.pte")
    assert status == 1 and "the pass wrong changes the result" in err
    assert (folder / "two.pte").read_bytes() == before


@pytest.mark.parametrize(
    "command", ["run bad.pte", "kernels bad.pte", "runner build bad.pte", "runner check bad.pte ."]
)
@pytest.mark.parametrize("damage", ["cut", "empty", "scrambled"])
def test_damaged_program(cli, folder, command, damage):
    data = (folder / "two.pte").read_bytes()
    damaged = {"cut": data[:-99], "empty": b"", "scrambled": data[:48] + data[:47:-1]}
    (folder / "bad.pte").write_bytes(damaged[damage])
    status, _, err = cli(*command.split())
    assert status == 2 and "error: bad.pte is" in err


def test_kernels_in_each_form(cli, folder):
    expected = {"version": 1, "kernels": ["aten::cumsum.out"], "delegates": ["XnnpackBackend"]}
    assert json.loads(cli("kernels", "two.pte", "--json")[1]) == expected
    assert cli("kernels", "two.pte", "--format", "select-ops")[1] == "aten::cumsum.out\n"
    (folder / "list.txt").write_text(cli("kernels", "two.pte")[1])
    assert cli("runner", "check", "two.pte", "list.txt")[0] == 0


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("aten::add.out,aten::cumsum.out", ""),
        ("\ufeff# mine\r\naten::cumsum.out\r\n\r\nXnnpackBackend\r\n", ""),
        ("aten::add.out", "missing kernel aten::cumsum.out"),
        ("aten::cumsum.out QnnBackend", "missing delegate XnnpackBackend"),
    ],
)
def test_runner_check_takes_a_plain_list(cli, folder, text, missing):
    (folder / "list.txt").write_bytes(text.encode())
    status, out, _ = cli("runner", "check", "two.pte", "list.txt")
    assert status == bool(missing) and missing in out


def test_external_weights_travel_beside_the_program(cli, folder):
    flags = ["--keep-on-host", "2", "--external-weights"]
    assert cli("lower", "model.pt2", "-o", "m.pte", *flags)[0] == 0
    assert cli("lower", "model.pt2", "-o", "whole.pte")[0] == 0
    status, out, err = cli("run", "m.pte", "x.npy")
    assert status == 0, err
    assert out[:40] == cli("run", "whole.pte", "x.npy")[1][:40]
    (folder / "m.ptd").rename("moved.ptd")
    assert "weights are in a .ptd file" in cli("run", "m.pte", "x.npy")[2]
    assert cli("run", "m.pte", "x.npy", "--weights", "moved.ptd")[0] == 0


def test_what_is_missing_comes_with_its_install_command(cli, monkeypatch):
    absent = registry.python_package("no_such_vendor", "vendor")
    backend = registry.Backend("vendor", {"vendor-int8": "a chip"}, "nowhere:Target", [absent])
    monkeypatch.setattr(registry, "backends", lambda: [backend])
    for command in (["targets"], ["doctor"], ["lower", "m.pt2", "-t", "vendor-int8"]):
        assert 'pip install ".[vendor]"' in "".join(cli(*command)[1:])
