import math
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from lowerdeck.options import Options


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_mended_unless_asked(request, monkeypatch):
    """Repair and mending would hide a bug of ours, and untrained weights may quantize poorly.

    A test that is marked `defaults` gets what users get.
    """
    if not request.node.get_closest_marker("defaults"):
        monkeypatch.setitem(Options.__init__.__kwdefaults__, "repair", False)
        monkeypatch.setitem(Options.__init__.__kwdefaults__, "min_snr_db", -math.inf)


def _refuse_skip(report):
    """CI installs every tool, so there a skip for a missing one is a failure."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = str(report.longrepr)
        if ("install" in reason or "could not import" in reason) and sys.platform == "linux":
            report.outcome, report.longrepr = "failed", f"CI may not skip this: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, and returns (status, stdout, stderr)."""
    from lowerdeck.cli import app

    def run(*words):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            app([str(word) for word in words], prog_name="lowerdeck")
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def run_page(cli, tmp_path, monkeypatch):
    """Runs a page's Python blocks in one namespace, and the `$ lowerdeck` lines between them."""
    (tmp_path / "examples").symlink_to(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(page):
        from examples.demo import save_photographs

        save_photographs()
        names = {"__name__": "manual"}
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        for language, code in blocks:
            if language == "python":
                exec(compile(code, str(page), "exec"), names)
            if language == "toml" and "[jobs." in code:
                Path("lowerdeck.toml").write_text(code, "utf-8")
            for line in re.findall(r"^\$ lowerdeck (.*)", code, re.M):
                status, _, err = cli(*shlex.split(line, comments=True))
                assert status == 0, f"{line}: {err}"

    return run
