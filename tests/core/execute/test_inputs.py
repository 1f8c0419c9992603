"""Inputs as users really give them: by name, with labels, from threads, or the wrong file."""

import os
import shutil
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lowerdeck
from lowerdeck import ExecutionError, InputError, registry
from lowerdeck.execute import hybrid, loading, stock
from lowerdeck.execute.batches import calls_in
from lowerdeck.execute.data_files import CalibrationFiles
from lowerdeck.pte import Pte, weights_file
from lowerdeck.pte.container import read_pte, write_pte
from toolkit import ROOT, Lambda, export, mlp


class Difference(nn.Module):
    def forward(self, a, B, extra):
        return (a - B) * 10 + extra["c"]


def difference(**options):
    return lowerdeck.lower(
        Difference(), (torch.ones(1), torch.ones(1), {"c": torch.ones(1)}), **options
    )


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


A, B, C = (np.array([n], np.float32) for n in (5, 1, 2))


@pytest.mark.parametrize("external_weights", [False, True])
def test_run_binds_names(cli, external_weights):
    difference(external_weights=external_weights).save("m.pte")
    np.savez("named.npz", extra_c=C, B=B, a=A)
    np.savez("ordered.npz", A, B, C)
    np.savez("last.npz", c=C, b=B)
    np.save("a.npy", A)
    a, b, c = map(torch.tensor, (A, B, C))
    torch.save({"extra": {"c": c}, "B": b, "a": a}, "nested.pt")
    for words in (["named.npz"], ["ordered.npz"], ["nested.pt"], ["last.npz", "a.npy"]):
        assert cli("run", "m.pte", *words) == (0, "output 0: float32[1] 42\n", ""), words


class Scaled(nn.Module):
    def forward(self, x, weights, factor):
        return (x * weights["w"] - weights["b"]).sum(0, keepdim=True) * factor


def test_run_refuses_to_guess(cli, tmp_path):
    lowered = difference()
    lowered.save("m.pte")
    file = read_pte(lowered.buffer)
    file.named_data.pop("lowerdeck.input_names")
    (tmp_path / "nameless.pte").write_bytes(write_pte(file))
    np.savez("unknown.npz", p=A, q=B, r=C)
    np.savez("labels.npz", a=A, b=B, labels=C)
    np.savez("twice.npz", a=A, A=B, c=C)
    np.savez("numbered.npz", input_2=C, input_0=A, input_1=B)
    for name, value in zip("abc", (A, B, C), strict=True):
        np.save(name, value)
    for command, told in {
        "m.pte unknown.npz": "which input p in unknown.npz is: forward takes a (float32[1]), b",
        "m.pte labels.npz": "which input labels in labels.npz",
        "m.pte twice.npz": "are both input a",
        "m.pte b.npy a.npy c.npy": "b.npy has the name of input b, and the place of input a",
        "m.pte a.npy b.npy d=c.npy": "cannot tell which input d",
        "nameless.pte unknown.npz": "holds no input names",
    }.items():
        status, out, err = cli("run", *command.split())
        assert (status, out) == (2, "") and told in err, command
    for command, result in {
        "m.pte a.npy b.npy c.npy": 42,
        "m.pte a.npy a.npy c.npy": 2,
        "m.pte c.npy b=a.npy a=b.npy": -38,
        "nameless.pte numbered.npz": 42,
    }.items():
        assert cli("run", *command.split()) == (0, f"output 0: float32[1] {result}\n", "")


def test_run_goes_by_nested_names_or_the_only_fit_and_checks_numbers(cli):
    x, w, b = torch.tensor([1.0, 2.0]), torch.tensor([3.0]), torch.tensor(4.0)
    lowerdeck.lower(Scaled(), (x, {"w": w, "b": b}, 2)).save("m.pte")
    for content in ((x, {"b": b, "w": w}, 2), {"bias": b, "gain": w, "data": x}):
        torch.save(content, "x.pt")
        assert cli("run", "m.pte", "x.pt") == (0, "output 0: float32[1] 2\n", "")
    torch.save((x, {"w": w, "b": b}, 5), "x.pt")
    status, _, err = cli("run", "m.pte", "x.pt")
    assert status == 2 and "gives 5" in err and "takes only 2" in err


@pytest.mark.parametrize("external_weights", [False, True])
def test_run_refuses_shapes_that_break_a_guard(cli, external_weights):
    shapes, x, y = torch.export.ShapesCollection(), torch.ones(4), torch.ones(4)
    shapes[x] = shapes[y] = {0: torch.export.Dim("n", min=3, max=8)}
    options = {"dynamic_shapes": shapes, "external_weights": external_weights}
    lowerdeck.lower(Lambda(torch.add), (x, y), **options).save("m.pte")
    for sizes, told in {(3, 3): "", (4, 3): "shape[0] == ", (2, 2): "where 3 <= "}.items():
        torch.save(list(map(torch.ones, sizes)), "x.pt")
        status, _, err = cli("run", "m.pte", "x.pt")
        assert status == 2 * bool(told) and told in err


@pytest.mark.parametrize(
    ("function", "bound", "told"),
    [
        (torch.tanh, 2**31, "input .* an axis holds at most 2,147,483,647"),
        (torch.tanh, 2**70, "input .* an axis holds at most"),
        (torch.tanh, 2**31 - 1, "input .* over the limit of 16 GiB"),
        (lambda x: x @ x.T, 2**20, r"\[1048576, 1048576\], .* over the limit"),
        (lambda x: torch.cat([x, x, x]).flatten(), 2**27, "an axis holds at most"),
    ],
)
def test_bound_that_no_program_can_hold_is_refused(function, bound, told):
    shapes = torch.export.ShapesCollection()
    shapes[x := torch.ones(3, 8)] = {0: torch.export.Dim("n", max=bound)}
    with pytest.raises(InputError, match=f"{told}.*lower its max"):
        lowerdeck.lower(Lambda(function), (x,), dynamic_shapes=shapes)


def test_stock_runtime_ignores_the_names_and_a_lone_input_has_none():
    program = Runtime.get().load_program(difference().buffer)
    assert program.load_method("forward").execute([*map(torch.tensor, (A, B, C))])[0] == 42
    assert b"lowerdeck." not in lowerdeck.lower(mlp(), (torch.ones(1, 8),)).buffer


NET = """
import argparse

import torch

import widths

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=widths.WIDTH)
WIDTH = parser.parse_args().width


def make():
    return torch.nn.Linear(WIDTH, 2).eval(), (torch.ones(1, WIDTH),)
"""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """One file of each kind that a command reads, and links to them under outputs' names."""
    monkeypatch.delitem(sys.modules, "widths", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "test_net.py").write_text(NET)
    (tmp_path / "widths.py").write_text("WIDTH = 8")
    torch.export.save(export(mlp(), torch.ones(1, 8)), "m.pt2")
    shutil.copy("m.pt2", "w.ptd")
    lowerdeck.lower(mlp(), (torch.ones(1, 8),), external_weights=True).save("m.pte")
    for folder in ("data", "m.artifacts", "shard"):
        os.mkdir(folder)
    for name in ("x.npy", "data/0.npy", "m.artifacts/a.npy"):
        np.save(name, np.ones((1, 8), np.float32))
    shutil.copy(ROOT / "tests/release/stored/results.json", "shard")
    os.symlink("m.pt2", "soft.pte")
    os.link("m.pt2", "hard.pte")
    os.symlink("m.ptd", "weights.npy")
    return lambda: {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_no_output_overwrites_an_input(cli, inputs):
    before = inputs()
    for command in (
        "lower m.pt2 -o m.pt2",
        "lower m.pt2 -o data/../soft.pte",
        "lower m.pt2 -o hard.pte",
        "lower w.ptd -o w.pte --external-weights",
        "lower m.pt2 -o new.pte --etrecord m.pt2",
        "lower test_net.py:make -o widths.py",
        "lower test_net.py:make -o test_net.py",
        "lower m.pt2 --calibration x.npy -o x.npy",
        "lower m.pt2 -t xnnpack-int8 --calibration data -o data/0.npy",
        "explain m.pt2 --html m.pt2",
        "reduce m.pt2 -o m.pt2",
        "reduce test_net.py:make -o net.pt2",
        "run m.pte x.npy -o x.npy",
        "run m.pte x.npy -o weights.npy",
        "run m.pte x.npy -o m.artifacts/a.npy",
        "suite merge shard -o shard",
    ):
        status, _, err = cli(*command.split())
        assert status == 2 and "would overwrite the input" in err, command
    for command in ("-o n.pte --etrecord n.pte", "-o n.pte --etrecord n.ptd --external-weights"):
        assert "two of the outputs" in cli("lower", "m.pt2", *command.split())[2]
    assert inputs() == before


def test_artifact_cannot_overwrite_an_input(cli, inputs, monkeypatch):
    monkeypatch.setattr("lowerdeck.target.Delegate.__init__", _with_artifact("a.npy"))
    before = inputs()
    status, _, err = cli("lower", "m.pt2", "--calibration", "m.artifacts", "-o", "m.pte")
    assert status == 2 and "would overwrite the input" in err and inputs() == before


def _with_artifact(name):
    from lowerdeck.target import Delegate

    real = Delegate.__init__
    return lambda *args, **fields: real(*args, **fields | {"artifacts": {name: b"graph"}})


def test_earlier_output_is_replaced_and_a_model_sees_no_arguments(cli, inputs, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lowerdeck", "lower", "--width=nonsense"])
    for _ in range(2):
        status, _, err = cli(
            "lower", "test_net.py:make", "--calibration", "data", "-o", "data/m.pte"
        )
        assert status == 0, err


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit()", "called sys.exit(): put"),
        ("sys.exit('no GPU')", "sys.exit('no GPU')"),
        ("p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()", "__main__"),
        ("def make(): sys.exit(0)", "net.py:make called sys.exit(0)"),
        ("def make(): return torch.nn.Linear(2, 2).state_dict()", "returned a state dict"),
        (
            "class Net(torch.nn.Module):\n def forward(self, x): sys.exit(0)\n"
            "def make(): return Net().eval(), (torch.ones(1),)",
            "called sys.exit(0)",
        ),
    ],
)
def test_model_file_that_is_a_script(cli, tmp_path, code, message):
    (tmp_path / "net.py").write_text(f"import argparse, sys, torch\n{code}")
    status, _, err = cli("lower", "net.py:make")
    assert status == 2 and message in err


def damaged_archive(path):
    torch.export.save(export(mlp(), torch.ones(1, 8)), "whole.pt2")
    with zipfile.ZipFile("whole.pt2") as whole, zipfile.ZipFile(path, "w") as copy:
        for name in whole.namelist():
            copy.writestr(name, whole.read(name).replace(b"aten.tanh", b"mine.tanh"))


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: torch.save(mlp().state_dict(), path), "holds a state dict"),
        (lambda path: torch.save(mlp(), path, _use_new_zipfile_serialization=False), "pickled"),
        (lambda path: torch.jit.trace(mlp(), torch.ones(1, 8)).save(path), "is a TorchScript file"),
        (lambda path: difference().save(path), "already lowered"),
        (damaged_archive, "mine.tanh"),
    ],
)
def test_file_that_is_no_exported_program_is_named(cli, save, message):
    save("model.pt")
    status, _, err = cli("lower", "model.pt")
    assert status == 2 and message in err and "warnings above" not in err


def without_notes(pte):
    """As the stock flow writes one: nothing says that the delegate's weights are elsewhere."""
    file = read_pte(pte)
    file.named_data = {}
    return write_pte(file)


def test_missing_weights_are_an_error(cli, tmp_path):
    x = torch.ones(1, 8)
    lowered, other = (lowerdeck.lower(mlp(), (x,), external_weights=True) for _ in range(2))
    np.save("x.npy", x)
    (tmp_path / "other.ptd").write_bytes(other.weights)
    for pte in (lowered.buffer, without_notes(lowered.buffer)):
        with pytest.raises(ExecutionError, match=r"weights are in a \.ptd"):
            loading.load(pte, ["XnnpackBackend"], {}).run("forward", [x])
        (tmp_path / "m.pte").write_bytes(pte)
        for flags in ([], ["--weights", "other.ptd"]):
            status, _, err = cli("run", "m.pte", "x.npy", *flags)
            assert status and ".ptd" in err and "crashed" not in err
    with pytest.raises(RuntimeError, match="Failed to load"):
        Runtime.get().load_program(lowered.buffer).load_method("forward")
    whole = weights_file.joined(Pte(lowered.buffer), lowered.weights)
    assert not weights_file.may_need(whole)


ROWS = torch.arange(56.0).view(7, 8)
LABELS = torch.arange(7)


@pytest.mark.parametrize(
    "batches",
    [
        [(ROWS.double(),)],
        DataLoader(TensorDataset(ROWS, LABELS), batch_size=2),
        DataLoader(TensorDataset(ROWS.double(), LABELS.float()), batch_size=3),
        DataLoader([(row, "cat") for row in ROWS], batch_size=32),
        DataLoader([{"label": row, "input": row} for row in ROWS], batch_size=1),
    ],
)
def test_calibration_takes_what_a_loader_gives(batches):
    model, example = nn.Linear(8, 2), (ROWS[:2],)
    found, expected = (
        lowerdeck.lower(model, example, "xnnpack-int8", calibration=b, calibration_method="minmax")
        for b in (batches, [(ROWS[at : at + 2],) for at in (0, 2, 4, 5)])
    )
    assert found.buffer == expected.buffer


def test_labels_that_look_like_inputs_are_named():
    with pytest.raises(InputError, match=r"batch 1: expected 1 inputs.*labels"):
        lowerdeck.lower(mlp(), (ROWS,), "xnnpack-int8", calibration=[(ROWS, ROWS)])


def test_batch_of_several_inputs_goes_by_name_or_order():
    a, b, c = map(torch.tensor, (A, B, C))
    program = torch.export.export(Difference(), (a, b, {"c": c}))
    named = {"c": c, "B": b, "a": a}
    for batch in ((a, b, {"c": c}), named | {"labels": a * 0}, (named, LABELS), (a, b, c, LABELS)):
        assert list(calls_in(program, batch)) == [[a, b, c]]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("doubles.npy", lambda path: np.save(path, ROWS.double())),
        ("labelled.npz", lambda path: np.savez(path, y=LABELS, input=ROWS)),
        ("ordered.npz", lambda path: np.savez(path, images=ROWS, labels=LABELS)),
        ("whole.pt", lambda path: torch.save((ROWS, LABELS), path)),
        (
            "pairs.pt",
            lambda path: torch.save(list(zip(ROWS.split(3), LABELS.split(3), strict=True)), path),
        ),
    ],
)
def test_calibration_file_with_doubles_or_labels(tmp_path, name, save):
    save(name)
    batches = CalibrationFiles([tmp_path / name], export(nn.Linear(8, 2), ROWS[:1]))
    torch.testing.assert_close(torch.cat([x for (x,) in batches]), ROWS)


def test_threads_get_their_own_results_and_leave_stderr_alone(monkeypatch):
    """The hybrid executor keeps a call's values between its stages."""
    lowered = lowerdeck.lower(nn.Tanh(), (torch.ones(4),), keep_on_host="tanh")
    backend = registry.Backend("cut", {}, "", loaders={"cut": "builtins:cut"})
    monkeypatch.setattr(
        "builtins.cut", lambda pte, _: hybrid.HybridExecutor(pte, {}), raising=False
    )
    monkeypatch.setattr(registry, "backends", lambda: [backend])
    executors = [loading.load(lowered.buffer, needs, {}) for needs in ([], ["cut"])]
    before = os.fstat(2).st_ino

    def is_right(number):
        x = torch.full([4], number / 400)
        return all(torch.allclose(each.run("forward", [x])[0], x.tanh()) for each in executors)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(400)))
    assert os.fstat(2).st_ino == before


def test_what_another_thread_prints_during_a_run_is_kept(capfd):
    with stock.native_errors("run"):
        os.write(2, b"[method.cpp:1] chatter\n")
        (other := threading.Thread(target=os.write, args=(2, b"mine\n"))).start()
        other.join()
    assert capfd.readouterr().err == "mine\n"
