"""Limits, failures of the machine, and processes that die or hang."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import lowerdeck
from lowerdeck import InputError
from lowerdeck.util import limits
from lowerdeck.worker import Worker, WorkerDied, WorkerTimedOut
from toolkit import ROOT, lowered_case, mlp


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("limit", "message"), [("MAX_OPS", "6 ops"), ("MAX_BYTES", "648 bytes")])
def test_model_past_a_limit_is_refused(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 4)
    with pytest.raises(InputError, match=f"{message}, and the limit is"):
        lowerdeck.lower(mlp(), (torch.randn(1, 8),))


def test_huge_file_is_refused_unread(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**30)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30 + 1)
    for command in ("lower", "kernels"):
        status, _, err = cli(command, tmp_path / "huge")
        assert status == 2 and "the limit is 1 GiB" in err


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_failure_while_saving_changes_nothing(tmp_path, monkeypatch, error):
    lowered, _, _ = lowered_case("layer/linear", external_weights=True)
    lowered.artifacts = {"deep/graph.bin": b"graph"}
    (tmp_path / "m.pte").write_text("earlier")
    write = Path.write_bytes

    def failing(path, data):
        write(path, data[:3])
        if data is lowered.buffer:
            raise error

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.raises(type(error)):
        lowered.save(tmp_path / "m.pte")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.pte": "earlier"}


def test_worker_outlives_a_crash_and_a_hang():
    worker = Worker()
    first = worker.call(os.getpid)
    with pytest.raises(WorkerDied, match="SIGABRT"):
        worker.call(os.abort)
    with pytest.raises(WorkerTimedOut):
        worker.call(time.sleep, 600, timeout=0.2)
    with pytest.raises(ValueError, match="invalid literal"):
        worker.call(int, "x")
    last = worker.call(os.getpid)
    worker.close()
    assert first != last and not is_alive(first) and not is_alive(last)


HANGS = """
import os, pathlib, tempfile, time
from lowerdeck.worker import Worker

def vendor_tool(program):
    worker = Worker()
    with tempfile.TemporaryDirectory():
        pathlib.Path("pid").write_text(str(worker.call(os.getpid)))
        worker.call(time.sleep, 600)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_nothing_behind(tmp_path, how):
    (tmp_path / "hangs.py").write_text(HANGS)
    (scratch := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-B", "-m", "lowerdeck", "lower", "-o", "m.pte"]
    command += [f"{ROOT}/examples/demo.py:classifier", "--pass", "hangs.py:vendor_tool"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts a background job with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1] and process.returncode
    wait_until(lambda: not is_alive((tmp_path / "pid").read_text()))
    left = [path.name for path in tmp_path.rglob("*") if "torchinductor" not in path.name]
    assert sorted(left) == ["hangs.py", "pid", "tmp"]


def test_two_lowerings_in_one_folder_give_the_same_bytes(tmp_path):
    command = [sys.executable, "-m", "lowerdeck", "lower", f"{ROOT}/examples/demo.py:classifier"]
    processes = [
        subprocess.Popen(
            [*command, "-t", "xnnpack-int8", "--calibration=example", "-o", f"{seed} é.pte"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    first, second = (path.read_bytes() for path in tmp_path.iterdir())
    assert first == second


def test_long_chain_needs_no_recursion():
    class Chain(torch.nn.Module):
        def forward(self, x):
            for _ in range(sys.getrecursionlimit() // 2):
                x = (x.t() + 1).tanh()
            return x

    lowered = lowerdeck.lower(Chain(), (torch.randn(3, 4),))
    lowered.verify()
    assert len(lowered.report.partitions) == 1
