"""The C++ runner, linked against the executorch wheel."""

import contextlib
import json
import subprocess

import numpy as np
import torch

from lowerdeck.pte.container import read_pte, write_pte
from lowerdeck_runners.host.build import HostRunner
from lowerdeck_runners.host.server import Server
from streaming import assert_shares_state
from toolkit import lowered_case, needs_runner

pytestmark = needs_runner("host")


def test_runner_needs_no_python_and_links_only_what_it_must(cli, tmp_path):
    lowered, _, inputs = lowered_case("model/classifier", external_weights=True)
    lowered.save(tmp_path / "m.pte")
    folder = tmp_path / "build é $x"
    status, out, err = cli("runner", "build", tmp_path / "m.pte", "-o", folder, "--json")
    assert status == 0, err
    assert json.loads(out)["libraries"] == ["executorch::runtime", "executorch::backend_xnnpack"]
    program = folder / "lowerdeck-runner"
    linked = subprocess.check_output(["ldd", program], text=True)
    assert not any(name in linked for name in ("libpython", "libtorch", "kernels_optimized"))

    def run(*words):
        command = [program, "m.pte", "--weights", "m.ptd", *words]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    np.save(tmp_path / "x.npy", inputs[0])
    assert "median_ms" in run("x.npy", "--output", "out", "--repeat", "3").stdout
    assert torch.equal(
        torch.tensor(np.load(tmp_path / "out/output_0.npy")), lowered.run(*inputs)[0]
    )
    np.save(tmp_path / "output_0.npy", inputs[0])
    assert "would overwrite the input" in run("output_0.npy", "--output", ".").stderr
    bare = read_pte(lowered.buffer)
    bare.named_data = {}  # as in a stock program
    (tmp_path / "bare.pte").write_bytes(write_pte(bare))
    for name in ("m.pte", "bare.pte"):
        done = subprocess.run(
            [program, name, "x.npy"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 2 and "are in a .ptd file" in done.stderr
    np.save(tmp_path / "x.npy", inputs[0][:, :2])
    assert run("x.npy").returncode == 2

    lowered_case("model/host_op_between")[0].save(tmp_path / "other.pte")
    assert cli("runner", "check", tmp_path / "m.pte", folder)[0] == 0
    missing = cli("runner", "check", tmp_path / "other.pte", folder / "manifest.json")
    assert missing[:2] == (1, "missing kernel aten::cumsum.out\n")


def test_methods_share_their_state_until_a_reset(tmp_path):
    runner = HostRunner()
    with contextlib.closing(Server(runner.command(), tmp_path)) as server:

        def load(pte):
            runner.build(pte, {}, tmp_path)
            return server.loaded(pte)

        assert_shares_state("xnnpack-fp32", load, db=80)
