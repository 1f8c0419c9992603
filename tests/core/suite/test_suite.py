"""The conformance plugin, on flows that fail in every way."""

import json
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from lowerdeck.suite import Outcome, judge, render
from lowerdeck.suite.results import CaseResult, Results
from toolkit import assert_passes

FAULTY = """
import ctypes, time
from dataclasses import dataclass

import torch

from lowerdeck import errors
from lowerdeck.suite import Case, ExpectedFailure, Flow, Outcome, Trial
from lowerdeck.suite.flows import MissingKernels

ERRORS = {
    "refused": errors.UnsupportedError("no such op"),
    "quantize_failed": errors.LoweringError("no range", "quantize"),
    "lower_failed": KeyError("<b>|x"),
    "compile_failed": errors.LoweringError("the vendor says no", "compile"),
    "load_failed": errors.ExecutionError("bad blob", "load"),
    "missing_kernel": MissingKernels(["aten::median.out"]),
}


class Does(torch.nn.Module):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def forward(self, x):
        return x * 1e-9


@dataclass(frozen=True, kw_only=True)
class Scripted(Flow):
    def run(self, sample):
        what, y = sample.model.what, sample.model(*sample.inputs)
        if what in ERRORS:
            raise ERRORS[what]
        if what == "crash":
            ctypes.string_at(0)
        if what == "timeout":
            time.sleep(600)
        host_ops = ["aten.sin"] * (what == "passed_with_host_ops")
        if what == "lowered_not_run":
            return Trial(None, 1, [])
        return Trial([y * (what != "mismatch")], 1, host_ops, ["a cut"] * (what == "needed_repair"))


NAMES = [*Outcome, "refused/listed", "passed/listed", "mismatch/listed", "missing_kernel/listed"]
CASES = [Case(str(n), lambda n=n: (Does(n.split("/")[0]), (torch.randn(9),))) for n in NAMES]
FLOW = Scripted(
    name="scripted",
    timeout=3,
    expected_failures=[
        ExpectedFailure("refused/listed", Outcome.REFUSED, "it has no kernel"),
        ExpectedFailure("needed_repair", Outcome.NEEDED_REPAIR, "the vendor fuses it wrongly"),
        ExpectedFailure("passed/listed", Outcome.CRASH, "it used to crash"),
        ExpectedFailure("mismatch/listed", Outcome.REFUSED, "it fails in another way"),
        ExpectedFailure("timeout", Outcome.MISMATCH, "a hang is another way too"),
        ExpectedFailure("missing_kernel/listed", Outcome.MISSING_KERNEL, "not allowed"),
        ExpectedFailure("no/such/case", Outcome.CRASH, "stale"),
    ],
)
"""
FAULTY_RUN = ["--flow", "faulty:FLOW", "--flow", "absent:FLOW", "--cases", "faulty:CASES"]


def run_suite(folder, *flags):
    (folder / "faulty.py").write_text(FAULTY)
    command = [sys.executable, "-m", "lowerdeck", "suite", *flags, "-o", "out"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("jobs", [pytest.param("1", marks=pytest.mark.slow), "2"])
def test_every_outcome_and_every_rule(tmp_path, jobs):
    done = run_suite(tmp_path, *FAULTY_RUN, "--jobs", jobs)
    assert done.returncode == 1, done.stderr
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert len(results["cases"]) == len(Outcome) + 4
    assert all(each["outcome"] == each["case"].split("/")[0] for each in results["cases"])
    assert {
        each["case"]: each["status"] for each in results["cases"] if each["status"] != "failed"
    } == {
        "passed": "ok",
        "passed_with_host_ops": "ok",
        "lowered_not_run": "ok",
        "refused/listed": "expected_failure",
        "needed_repair": "expected_failure",
        "passed/listed": "unexpected_pass",
    }
    sections = dict(part.split("\n", 1) for part in done.stdout.split("### ")[1:])
    unlisted = set(Outcome) - {Outcome.NEEDED_REPAIR, Outcome.NOT_RUN}
    assert all(f"| {kind} |" in sections["Failures"] for kind in unlisted if not kind.is_pass)
    assert "| a cut |" in sections["Repairs"] and results["repaired"]["scripted"] == 1
    assert "SIGSEGV" in sections["Failures"] and "| timeout | mismatch |" in sections["Failures"]
    assert "| refused | it has no kernel | no such op |" in sections["Expected failures"]
    assert "passed/listed" in sections["Unexpected passes"]
    for problem in ("does not load", "matches no case", "a missing kernel cannot be listed"):
        assert problem in sections["Problems"]
    suite = ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite[@name='scripted']")
    assert [suite.get(count) for count in ("failures", "errors", "skipped")] == ["12", "2", "3"]


def test_a_real_shard_passes(tmp_path):
    done = run_suite(
        tmp_path, "--flow", "xnnpack-fp32", "-k", "op/s?n", "-k", "op/cos", "--shard", "2/2"
    )
    assert done.returncode == 0, done.stderr
    assert [result.case for result in Results.load(tmp_path / "out").cases] == ["op/sin"]


def saved(folder, *cases, shard=None):
    results = [CaseResult("flow", *each) for each in cases]
    render.write_reports(Results(results, [], {"flow": "runtime"}, shard), folder)
    return folder


def test_merge_needs_every_shard(cli, tmp_path):
    shards = [saved(tmp_path / i, (i, Outcome.PASSED), shard=f"{i}/2") for i in "12"]
    status, out, _ = cli("suite", "merge", *shards, "--json")
    assert status == 0 and json.loads(out)["counts"] == {"flow": {"passed": 2}}
    status, out, _ = cli("suite", "merge", shards[0])
    assert status == 1 and "shard 2/2 is missing" in out
    assert cli("suite", "merge", shards[0], shards[0])[0] == 2


def test_compare_lists_regressions_and_lost_delegation(cli, tmp_path):
    before = saved(tmp_path / "a", *((name, Outcome.PASSED) for name in "abcd"))
    lost = ("b", Outcome.PASSED_WITH_HOST_OPS, "", 1, ["aten.sin"])
    after = saved(tmp_path / "b", ("a", Outcome.PASSED), lost, ("c", Outcome.CRASH))
    status, out, _ = cli("suite", "compare", before, after, "--json")
    assert status == 1 and {each["case"]: each["change"] for each in json.loads(out)} == {
        "b": "lost delegation: aten.sin now on the host",
        "c": "was passed, and is crash",
        "d": "was passed, and was not run",
    }
    assert cli("suite", "compare", before, before)[:2] == (0, "No regressions.\n")


@pytest.mark.parametrize("figure", ["cycles", "bytes", "sram_bytes", "arena_bytes", "snr_db"])
def test_compare_sees_a_figure_get_worse(cli, tmp_path, figure):
    def results(name, change):
        figures = dict.fromkeys(["cycles", "bytes", "sram_bytes", "arena_bytes"], 1000)
        figures = {k: n + 100 * change * (k == figure) for k, n in figures.items()}
        ratio = 40 - 3 * change * (figure == "snr_db")
        case = CaseResult("flow", "a", Outcome.PASSED, snr_db=ratio, figures=figures)
        render.write_reports(Results([case], [], {}), tmp_path / name)
        return tmp_path / name

    before, after = results("before", 0), results("after", 1)
    status, out, _ = cli("suite", "compare", before, after)
    assert status == 1 and ("40.0 to 37.0 dB" if figure == "snr_db" else "1,000 to 1,100") in out
    assert cli("suite", "compare", after, before)[0] == 0
    lenient = "--max-growth", 11, "--max-db-loss", 4
    assert cli("suite", "compare", before, after, *lenient)[0] == 0


def test_a_case_keeps_its_figures():
    result = judge.run_case("xnnpack-fp32", ("lowerdeck.suite.cases:built_in",), "layer/linear")
    assert result.figures["bytes"] > 100 and result.figures["arena_bytes"] > 0


@pytest.mark.parametrize("flow", ["stock-vulkan", "stock-webgpu"])
def test_a_flow_that_cannot_run_here_says_so(flow):
    result = judge.run_case(flow, ("lowerdeck.suite.cases:built_in",), "layer/linear")
    assert (result.outcome, result.partitions) == (Outcome.NOT_RUN, 1), result.description
    assert not result.outcome.is_pass


def test_a_stopped_suite_keeps_what_it_has(tmp_path):
    scripted = FAULTY.replace("time.sleep(600)", "open('begun', 'w'), time.sleep(600)")
    (tmp_path / "faulty.py").write_text(scripted.replace("timeout=3", "timeout=500"))
    words = "--flow", "faulty:FLOW", "--cases", "faulty:CASES", "-k", "passed", "-k", "timeout"
    command = [sys.executable, "-m", "lowerdeck", "suite", *words, "-o", "out"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        while not (tmp_path / "begun").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.terminate()
    assert process.returncode != 0
    assert "passed" in [each.case for each in Results.load(tmp_path / "out").cases]


def test_names_and_messages_stay_text(tmp_path):
    text = "a|b <img src=x> [link](http://x) `code` @user\n# title \x00\x1b]]>"
    saved(tmp_path, (text, Outcome.CRASH, text))
    row = (tmp_path / "summary.md").read_text().splitlines()[-1]
    assert row.count("|") == 6 and not set("<>[`@\x00") & set(row)
    name = ElementTree.parse(tmp_path / "junit.xml").find(".//testcase").get("name")
    assert name == text.replace("\x00\x1b", "\ufffd\ufffd")


@pytest.mark.parametrize("flow", ["portable", "stock-xnnpack"])
def test_stock_flows(flow):
    assert_passes(flow, "layer/linear", wholly=flow != "portable")
