"""The page of `lowerdeck explain`, in a real browser, at a phone's width and a laptop's."""

import functools
import math
import re
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from torch import nn

from lowerdeck.diagnose import explain
from lowerdeck.options import Options
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck_xnnpack import XnnpackTarget
from toolkit import export

HOSTILE = '<img src=x onerror="alert(1)"></script>'
IS_WHOLLY_SHOWN = """
const box = arguments[0].getBoundingClientRect();
return box.width > 0 && box.right <= innerWidth && arguments[0].scrollWidth <= box.width + 1;
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.narrow = nn.Conv2d(4, 24, 3, padding=1), nn.Conv2d(24, 4, 1)

    def forward(self, x):
        return x + self.narrow(self.widen(x).relu())


@functools.cache
def explanation():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Conv2d(3, 4, 1))
    model.add_module("block", Block())
    model.add_module(HOSTILE, nn.Sequential(nn.Flatten(), Lambda(lambda x: x.sort(1)[0])))
    model.add_module("head", nn.Linear(256, 2))
    with torch.no_grad():
        # One huge weight that meets a dead channel leaves few steps for the layer's others.
        model.block.widen.bias[0] = -100
        model.block.narrow.weight[:, 0] = 40
    unseen = [(torch.randn(1, 3, 8, 8),) for _ in range(4)]
    program = export(model, torch.randn(1, 3, 8, 8))
    data = {"calibration": [program.example_inputs[0]], "test_data": unseen}
    options = [
        Options(XnnpackTarget(name), min_snr_db=-math.inf, **data)
        for name in ("xnnpack-fp32", "xnnpack-int8")
    ]
    return explain.explain(options, program, True)


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    if not driver:
        pytest.skip("apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and gives a function that finds its elements."""

    def show(found, width=1280):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        (tmp_path / "page.html").write_text(explain.as_page(found, HOSTILE), "utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        return functools.partial(browser.find_elements, "css selector")

    yield show
    assert not browser.get_log("browser")


@pytest.fixture(params=[390, 1280])
def find(show, request):
    return show(explanation(), request.param)


def texts(elements):
    script = "return arguments[0].filter(x => x.checkVisibility()).map(x => x.innerText)"
    return elements[0].parent.execute_script(script, elements)


def comparison(find):
    (table,) = find(".comparison")
    script = "return [...arguments[0].rows].map(row => [...row.cells].map(x => x.innerText))"
    return {name: cells for name, *cells in table.parent.execute_script(script, table)}


def test_names_stay_text_and_nothing_is_out_of_sight(find, browser):
    assert browser.title == HOSTILE and not find("img, [src], [href]")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    names = [each for each in find("#graph .name") if "<img" not in each.text]
    assert {"input input_1", "block.widen · conv2d", "output 0"} <= set(texts(names))
    lines = find("#host .line")
    assert re.fullmatch(r"tools.py:\d+", lines[0].text)
    assert "canonicalize" in find("#times")[0].get_attribute("textContent")
    assert all(browser.execute_script(IS_WHOLLY_SHOWN, each) for each in names + lines)
    bars = {s.get_attribute("title"): s.get_attribute("style") for s in find(".row .places span")}
    assert len({bars[f"xnnpack-int8, {x}: 1"] for x in ("partition 1", "partition 2", "host")}) == 3


def test_which_layers_cost_most(find):
    buttons = find("#costs .columns > :first-child .choice button")
    assert texts(buttons) == ["time", "work", "weight bytes"] and "µs" in find("#costs")[0].text
    buttons[1].click()
    assert texts(find("#costs td"))[:2] == ["block.widen · conv2d", f"{64 * 24 * 4 * 9:,}"]
    find("#costs td button")[0].click()
    assert find("aside h3")[0].text == "block.widen · conv2d"


def test_which_target_is_best(find):
    rows, targets = comparison(find), explanation()["targets"]
    assert rows[""][:2] == ["xnnpack-fp32", "xnnpack-int8"]
    ratios = [each["report"]["verification"][0]["outputs"][0]["snr_db"] for each in targets]
    assert rows["accuracy"][:2] == [f"{ratio:.1f} dB" for ratio in ratios]
    judged = [each["report"]["evaluation"] for each in targets]
    assert rows["on the data"][:2] == [f"{each['snr_db']:.1f} dB" for each in judged]
    assert rows["top class"][0] == "100.0%"
    assert all(all(cells[:2]) for cells in rows.values())
    assert find(".winners li")[0].text.startswith("Most accurate: xnnpack-fp32")
    first, second = (texts(plot.find_elements("css selector", ".tick")) for plot in find(".plot"))
    assert first == second and len(first) > 2
    remarks = find("#remarks .columns > *")[1].text
    assert "calibration=given, test_data=given" in remarks and "block_size=32" in remarks


def test_a_missing_figure_is_explained_and_a_wrong_program_wins_nothing(show):
    right, other = explanation()["targets"]
    check = {"name": "output 0", "problem": "is NaN", "snr_db": float("nan"), "agreement": None}
    report = {"cost": {"cycles": 1234}, "bytes": 1, "verification": [{"outputs": [check]}]}
    wrong = other | {"report": other["report"] | report}
    find = show(explanation() | {"targets": [right, wrong, {"target": "npu", "error": "no room"}]})
    rows = comparison(find)
    assert rows["cycles"] == ["n/a", "1,234", "the vendor's estimate; n/a: its compiler gives none"]
    assert rows["verify"][:2] == ["passed", "WRONG"] and "int8" not in find(".winners")[0].text
    assert texts(find(".problem"))[1:] == ["npu does not lower: no room", "output 0 is NaN"]


def test_what_flows_through_a_module_and_an_op(find, browser):
    find("input")[0].send_keys("block", Keys.ENTER)
    assert find("aside h3")[0].text == "block"
    given, result = texts(find("aside li"))
    assert given.startswith("float32 [1, 4, 8, 8]\nfrom stem · conv2d")
    assert "xnnpack-int8 int8 [1, 8, 8, 4], scale" in result and "flatten" in result
    assert (len(find("path.in")), len(find("path.out"))) == (2, 1)
    find("input")[0].send_keys(" narrow", Keys.ENTER)
    told = find("aside")[0].get_attribute("textContent")
    assert "float32 [1, 24, 8, 8]" in told and "int8 [4, 24, 1, 1], 4 scales" in told
    assert (len(find("path.in")), len(find("path.out"))) == (1, 1)
    # The details must not cover the row that they are about.
    covering = "const b = arguments[0].getBoundingClientRect(); return document.elementFromPoint"
    covering += "(b.left + 40, b.top + 8).closest('button')"
    assert browser.execute_script(covering, row := find("[aria-current=true]")[0]) == row


def test_layers_that_lose_most_are_listed_and_the_line_reaches_the_output(find):
    exact, quantized = find("#errors .columns > *")
    assert quantized.find_element("css selector", "td").text.startswith("1. block.narrow")
    assert "Measured at all" in quantized.text and "No layer takes it under" in exact.text
    points = quantized.find_element("css selector", "polyline").get_attribute("points").split()
    assert points[-1].split(",")[0] == find(".plot .total")[1].get_attribute("cx") == "350"


def test_a_thousand_ops_are_grouped_and_the_keyboard_keeps_its_place(show, browser):
    def stack(count, make):
        return nn.Sequential(*(make() for _ in range(count)))

    program = export(stack(10, lambda: stack(10, lambda: stack(10, nn.Tanh))), torch.randn(2, 4))
    find = show(explain.explain([Options(XnnpackTarget())], program, False), 390)
    assert len(find("#graph .label")) == 12
    find("#graph .label")[4].send_keys(Keys.ENTER)
    assert len(find("#graph .label")) == 22
    assert browser.switch_to.active_element.text.startswith("▾ 3 (100 ops)")
    webdriver.ActionChains(browser).send_keys(Keys.TAB, Keys.SPACE, Keys.ESCAPE).perform()
    assert browser.switch_to.active_element.text.startswith("▾ 3.0 (10 ops)")
    assert not find("aside")[0].is_displayed()
    find("input")[0].send_keys("7.8.9", Keys.ENTER)
    assert browser.switch_to.active_element.text.startswith("7.8.9 · tanh")
