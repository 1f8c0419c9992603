"""From a wrong or slow result to the pass, op and line at fault."""

import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch
from executorch.devtools import Inspector
from executorch.runtime import Runtime
from selenium import webdriver
from torch import nn

import lowerdeck
from lowerdeck import VerificationError
from lowerdeck.diagnose import explain
from lowerdeck.diagnose.request import Request
from lowerdeck.passes import batch_norm
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import CASES, export, lowered_case

PLANTED = """
import os

import torch
import torchvision

from lowerdeck.rules import Rules
from lowerdeck.suite.cases.tools import trained
from lowerdeck_xnnpack import XnnpackTarget

aten = torch.ops.aten


def resnet():
    torch.manual_seed(0)
    return trained(torchvision.models.resnet18()), (torch.randn(1, 3, 64, 64),)


def drops_the_shortcut(program):
    for node in program.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if node.meta["val"].shape[1] == 256:
            node.replace_all_uses_with(node.args[0])


def crashes_on_pooling(program):
    if program.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        os.abort()


rules, right = Rules(), XnnpackTarget.rules[aten.convolution.default]


@rules.add(aten.convolution.default, channels_last=True, fuses_clamp=True)
def forgets_the_clamp(op, out):
    if op.weight.shape[:2] == (256, 128):
        op.clamp = (-float("inf"), float("inf"))
    right.function(op, out)


faulty = type("Faulty", (XnnpackTarget,), {"rules": XnnpackTarget.rules + rules})()
"""
HOSTILE = '<img src=x onerror="alert(1)"></script>'


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--pass={}:drops_the_shortcut", "the pass drops_the_shortcut changes the result"),
        ("--target={}:faulty", "aten.conv2d.default in layer3.0.conv1"),
        # Each crash costs a new process.
        pytest.param("--pass={}:crashes_on_pooling", "SIGABRT", marks=pytest.mark.slow),
    ],
)
def test_planted_bug_is_named_and_reduced(cli, tmp_path, flag, named):
    (planted := tmp_path / "planted.py").write_text(PLANTED)
    status, out, err = cli(
        "reduce", f"{planted}:resnet", flag.format(planted), "-o", tmp_path / "small.pt2"
    )
    assert status == 0 and named in out, err
    graph = torch.export.load(tmp_path / "small.pt2").graph
    assert 1 <= sum(node.op == "call_function" for node in graph.nodes) <= 5
    if "faulty" in flag:
        command = [sys.executable, "-m", "pytest", "-q", "test_small.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "1 failed" in done.stdout and "is emitted wrongly" in done.stdout


@pytest.mark.parametrize("target", ["xnnpack-fp32", "xnnpack-int8"])
def test_verify_names_one_of_our_own_passes(monkeypatch, target):
    def wrong(editor):
        batch_norm.fold_into_weights(editor)
        editor.graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default)[
            0
        ].update_arg(1, -1.0)

    monkeypatch.setattr("lowerdeck.pipeline.sequence.fold_into_weights", wrong)
    lowered, _, _ = lowered_case("model/classifier", target)
    with pytest.raises(VerificationError, match="the pass fuse_batch_norm changes the result"):
        lowered.verify()
    assert lowered.report.to_dict()["verification"][0]["cause"]["module"] == "0.2"


def test_explain_gives_reason_line_share_and_advice(cli, tmp_path):
    model, inputs, _ = CASES["model/host_op_between"].sample()
    torch.export.save(export(model, *inputs), path := tmp_path / "model.pt2")
    (column,) = json.loads(cli("explain", path, "--keep-on-host", "b", "--json")[1])["targets"]
    linear, cumsum = column["host_ops"]
    assert linear["share"] == pytest.approx(192 / (3 * 192 + 2 * 24))
    assert linear["advice"] == "leave it out of keep_on_host"
    assert "no aten.cumsum" in cumsum["reason"] and "tools.py:" in cumsum["source"]
    assert "why: the target has no aten.cumsum" in cli("explain", path)[1]


@pytest.fixture
def browse(tmp_path):
    driver = shutil.which("chromedriver")
    if not driver:
        pytest.skip("apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:

        def show(page):
            (tmp_path / "page.html").write_text(page, "utf-8")
            browser.get((tmp_path / "page.html").as_uri())
            return browser

        yield show
        assert not browser.get_log("browser")


def page_of(model, x, *targets):
    requests = [Request(XnnpackTarget(name), [(x,)]) for name in targets]
    return explain.as_page(explain.explain(requests, export(model, x), True), HOSTILE)


def test_page_sets_targets_side_by_side_and_keeps_names_text(browse):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Sequential(nn.Linear(8, 8), Lambda(lambda x: x.cumsum(1))))
    model.add_module("head", nn.Linear(8, 4))
    browser = browse(page_of(model, torch.randn(4, 8), "xnnpack-fp32", "xnnpack-int8"))
    find = functools.partial(browser.find_elements, "css selector")
    assert browser.title == HOSTILE and not find("img, [src], [href]")
    assert HOSTILE in find("#graph")[0].text and "aten.cumsum" in find("#host")[0].text
    assert [each.text for each in find("#summary th")][1:] == ["xnnpack-fp32", "xnnpack-int8"]
    assert len(find("#errors .plot")) == 2 and len(find("#errors circle.own")) == 2
    assert "canonicalize" in find("#times")[0].text
    shown = {s.text: s.value_of_css_property("background-color") for s in find(".places span")}
    assert len({shown[place] for place in ("partition 1", "partition 2", "host")}) == 3


def test_page_groups_a_thousand_ops_by_module(browse):
    def stack(count, make):
        return nn.Sequential(*(make() for _ in range(count)))

    model = stack(10, lambda: stack(10, lambda: stack(10, nn.Tanh)))
    browser = browse(page_of(model, torch.randn(2, 4), "xnnpack-fp32"))
    find = functools.partial(browser.find_elements, "css selector")
    assert len(find("#graph .label")) == 10
    find("#graph button")[3].click()
    assert len(find("#graph .label")) == 20 and "3.9 (10 ops)" in find("#graph")[0].text


def test_etrecord_ties_a_profile_to_source_lines(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            delegated = x.sigmoid()
            return delegated.cumsum(1)

    x, path = torch.randn(3, 8), tmp_path / "m.pte"
    lowerdeck.lower(Model(), (x,)).save(path, etrecord=tmp_path / "m.etrecord")
    program = Runtime.get().load_program(path, enable_etdump=True, debug_buffer_size=2**16)
    program.load_method("forward").execute([x])
    program.write_etdump_result_to_file(str(tmp_path / "m.etdump"), str(tmp_path / "debug.bin"))
    inspector = Inspector(str(tmp_path / "m.etdump"), etrecord=str(tmp_path / "m.etrecord"))
    events = [event for block in inspector.event_blocks for event in block.events]
    traces = {event.name: "".join(event.stack_traces.values()) for event in events}
    assert "delegated.cumsum(1)" in traces["native_call_cumsum.out"]
    assert "x.sigmoid()" in traces["DELEGATE_CALL"]
