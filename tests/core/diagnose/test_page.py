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
    wrong = other | {"report": other["report"] | report, "nanoseconds": None}
    find = show(explanation() | {"targets": [right, wrong, {"target": "npu", "error": "no room"}]})
    rows = comparison(find)
    assert "measured on this machine" in rows["time"][0] and "cannot be ranked" in rows["time"][2]
    assert rows["time"][1].split() == [
        "1,234",
        "cycles",
        "Vela's",
        "estimate",
        "for",
        "the",
        "NPU",
        "alone",
    ]
    assert "Quickest" not in find(".winners")[0].text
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


def test_time_and_memory_are_ranked_only_on_one_basis(show):
    def with_peak(target, peak):
        return target | {"report": target["report"] | {"peak_bytes": peak}}

    first, second = explanation()["targets"]
    find = show(explanation() | {"targets": [with_peak(first, 9000), with_peak(second, 4000)]})
    rows = comparison(find)
    assert all("measured on this machine" in cell for cell in rows["time"][:2])
    assert rows["working memory"][1].startswith("4,000") and "arena bytes" not in rows
    assert "Least memory: xnnpack-int8 (4,000 bytes)" in find(".winners")[0].text
    find = show(explanation() | {"targets": [with_peak(first, None), with_peak(second, 4000)]})
    unmeasured, _, remark = comparison(find)["working memory"]
    assert "without the delegate's memory" in unmeasured and "cannot be ranked" in remark
    assert "Least memory" not in find(".winners")[0].text


def test_stages_add_up_to_the_lowering_time_and_none_is_listed_twice(show):
    first = explanation()["targets"][0]
    seconds = {"seconds": {"quantize": 1.1, "repair": 7.5}, "pass_seconds": {"quantize": 1.0}}
    find = show(explanation() | {"targets": [first | {"report": first["report"] | seconds}]})
    told = find("#times")[0].get_attribute("textContent")
    assert "of 8.60 s" in told and "repair7500.0" in told and told.count("quantize") == 1


def test_sections_take_the_focus_and_layers_have_addresses(find, browser):
    (graph,) = (each for each in find("nav button") if each.text == "Graph")
    graph.send_keys(Keys.ENTER)
    assert browser.switch_to.active_element == find("input")[0]
    find("input")[0].send_keys("narrow", Keys.ENTER)
    address = browser.current_url
    browser.back()
    assert browser.current_url.endswith("page.html#graph")
    browser.get("about:blank")
    browser.get(address)
    assert find("aside h3")[0].text == "block.narrow · conv2d"


@functools.cache
def attention():
    model = nn.Sequential()
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model.add_module("a_name_that_is_far_too_long_to_fit_in_the_width_of_a_phone", layer)
    program = export(model, torch.randn(1, 6, 16))
    options = Options(XnnpackTarget("xnnpack-int8"), calibration="example", min_snr_db=-math.inf)
    return explain.explain([options], program, False)


def test_projections_are_told_apart_and_long_names_keep_their_ends(show, browser):
    find = show(attention(), 390)
    for name in ("in_proj", "out_proj"):
        find("input")[0].clear()
        find("input")[0].send_keys(name, Keys.ENTER)
        assert find("aside h3")[0].text.endswith(f"self_attn.{name} · linear")
    ends = """
    const [box, text] = [arguments[0], arguments[0].firstChild].map(x => x.getBoundingClientRect());
    return [text.left < box.left, text.right <= box.right + 1];
    """
    assert browser.execute_script(ends, find("[aria-current=true] .name")[0]) == [True, True]


def test_no_tensor_is_shown_with_the_shape_of_another(show, browser):
    show(attention())
    script = """
    const ops = nodes.filter(x => x.kind === "op");
    return ops.map(x => [x.name, x.gives, storedBy(lowered[0], x)]);
    """

    def count(text):
        shapes = re.findall(r"\[([\d, ]+)\]", text)
        return sum(math.prod(map(int, shape.split(","))) for shape in shapes)

    stored = [each for each in browser.execute_script(script) if each[2] != "folded"]
    assert len(stored) > 8
    assert [name for name, gives, shown in stored if count(str(gives)) != count(shown)] == []
