"""What each script installs exists, in versions that fit together, on each system."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from toolkit import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "optional-dependencies"
]
BACKENDS = {
    path.name.removeprefix("lowerdeck_").replace("_", "-")
    for path in ROOT.glob("backends/lowerdeck_*")
}
# Debian 12 and Ubuntu 22.04 have at least this glibc.
SYSTEMS = ["x86_64-manylinux_2_35", "aarch64-manylinux_2_35", "aarch64-apple-darwin"]
# It is published only as source, and is pure Python.
FROM_SOURCE = "antlr4-python3-runtime"


def extras_of(script):
    """The most that it can ask scripts/setup for."""
    lists = re.findall(r'(?:/setup" |\bextras\+?=)"?([\w,$]+)', script.read_text("utf-8"))
    words = set(",".join(lists).split(",")) - {"", "$extras"}
    return {extra for word in words for extra in (BACKENDS if word[0] == "$" else [word])}


SCRIPTS = {path.name: found for path in ROOT.glob("scripts/*") if (found := extras_of(path))}
# Where some extras resolve, any fewer do too.
WIDEST = sorted(k for k, own in SCRIPTS.items() if not any(own < s for s in SCRIPTS.values()))


def test_every_script_that_installs_is_found():
    assert SCRIPTS.keys() >= {"bench", "demo", "lint", "suite", "test"}
    assert SCRIPTS["test"] >= {"all", "dev", "examples", "qnn"}
    assert set().union(*SCRIPTS.values()) <= EXTRAS.keys()


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("script", WIDEST)
def test_extras_resolve(script, system):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--quiet"]
    command += ["--constraint=constraints.txt", "--python-version=3.11"]
    command += [f"--python-platform={system}", "--only-binary=:all:", f"--no-binary={FROM_SOURCE}"]
    command += [f"--extra={extra}" for extra in SCRIPTS[script]]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "executorch==" in done.stdout
