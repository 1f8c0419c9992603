import os
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
