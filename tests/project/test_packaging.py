"""Lowerdeck as others install it, and a backend from outside.

Each install goes to a folder of its own, and borrows the other packages of this environment.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from toolkit import ROOT, needs_runner

UV = [sys.executable, "-m", "uv", "--quiet"]


def installed(source, folder, *more_paths):
    """Returns a function that runs the command there. `-S` keeps the checkout's own install out."""
    site = folder / "site"
    subprocess.run(
        [*UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, source],
        check=True,
    )
    shutil.copy(ROOT / "examples/demo.py", folder)
    paths = map(str, (site, *more_paths, sysconfig.get_path("purelib")))
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    environment["PYTHONPATH"] = os.pathsep.join(paths)

    def run(*words):
        command = [sys.executable, "-S", "-m", "lowerdeck", *words]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def sources(tmp_path):
    for name in ("core", "backends", "runners"):
        shutil.copytree(
            ROOT / name, tmp_path / "copy" / name, ignore=shutil.ignore_patterns("*.pyc")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "copy")
    return tmp_path / "copy"


@needs_runner("host")
def test_wheel_lowers_and_its_host_runner_reproduces_run(sources, tmp_path):
    subprocess.run([*UV, "build", "--wheel", "--out-dir", tmp_path, sources], check=True)
    run = installed(next(tmp_path.glob("*.whl")), tmp_path)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype("f4"))
    run(
        "lower",
        "demo.py:classifier",
        "-t",
        "xnnpack-int8",
        "--calibration=x.npy",
        "--keep-on-host",
        "linear",
        "-o",
        "m.pte",
    )
    run("run", "m.pte", "x.npy", "-o", "python.npy")
    run("run", "m.pte", "x.npy", "-o", "native.npy", "--runner", "host")
    python, native = (np.load(tmp_path / f"{name}.npy") for name in ("python", "native"))
    assert python.any() and np.array_equal(python, native)


def test_install_from_git_lowers(sources, tmp_path):
    git = ["git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Sources"]):
        subprocess.run([*git, *command], check=True)
    run = installed(f"git+{sources.as_uri()}", tmp_path)
    assert "matches PyTorch" in run("lower", "demo.py:classifier")


@pytest.mark.parametrize(
    "selection",
    [["-k", "layer/linear", "-k", "model/"], pytest.param([], marks=pytest.mark.slow)],
)
def test_outside_backend_is_listed_and_passes_its_flow(tmp_path, selection):
    roots = (ROOT / name for name in ("core", "backends", "runners"))
    run = installed(ROOT / "examples/toy_backend", tmp_path, *roots)
    assert "toy-fp32" in run("targets")
    results = json.loads(run("suite", "--flow", "toy-fp32", "--json", *selection))
    assert results["counts"]["toy-fp32"].keys() == {"passed", "passed_with_host_ops"}
