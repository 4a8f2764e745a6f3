"""The pages as a user meets them: written by a command, opened in a browser, and worked with the mouse."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from mnnconv import convert
from tests.report import browser as chromium
from tests.support import randn
from tests.support.commands import mnnconv, save_onnx

NET = """net (float[1,8,16,16] x) => (float[1,8,16,16] y) {
    [narrow] a = Conv(x, w1)
    [squash] b = Tanh(a)
    [wide] c = Conv <pads = [2,2,2,2]> (b, w2)
    [arc] d = Atan(c)
    [last] e = Conv <pads = [1,1,1,1]> (d, w3)
    [join] y = Mul(e, x)
}"""
HOSTILE = [
    "</script><script>window.pwned = 1</script>",
    "<!--<script>",
    '"><img src=x onerror="window.pwned = 1">',
    "$script ${style} &amp; 名",
    "__proto__",
]


def save(path, change=0, text=NET):
    weights = {"w1": randn(8, 8, 1, 1) / 3, "w2": randn(8, 8, 5, 5) / 14 + change, "w3": randn(8, 8, 3, 3) / 8}
    return save_onnx(path, text, **weights)


@pytest.fixture
def model(tmp_path):
    return convert(save(tmp_path / "net.onnx"), tmp_path / "net.mnn").path


@pytest.fixture(scope="module")
def browser():
    if not chromium.PROGRAM:
        pytest.skip("Chromium is not on PATH")
    with chromium.launched() as launched:
        yield launched


@pytest.fixture
def page(browser, tmp_path):
    """It runs a command with `--html` and opens the page, which must raise no error and ask for nothing else."""
    path = tmp_path / "report.html"

    def opened(*arguments, code=0):
        ran = mnnconv(*arguments, "--html", path, "--json")
        assert ran.code == code, ran
        browser.open(path)
        return ran.json

    yield opened
    assert browser.reported("Runtime.exceptionThrown") + browser.reported("Log.entryAdded") == []
    urls = [sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")]
    assert [url for url in urls if url != "data:,"] == [path.as_uri()]


def column(browser, title):
    return browser.each(f"#layers td:nth-child({browser.each('#layers th').index(title) + 1})")


def cells(browser, title):
    return {name: text for name, text in zip(column(browser, "Name"), column(browser, title), strict=True) if text}


def selected(browser):
    """The graph, the table and the panel agree on it."""
    places = ".box.selected title", "#layers .selected td:nth-child(2)", "#details .name"
    (name,) = {text for place in places for text in browser.each(place)}
    return name


def heats(browser):
    return dict(browser.each(".box.measured", "[e.firstChild.textContent, +e.style.getPropertyValue('--heat')]"))


def test_the_table_sorts_filters_and_steers(page, browser, model):
    page("inspect", model)
    assert column(browser, "Name") == ["x", "narrow", "squash", "wide", "arc", "last", "join", "y"]
    assert selected(browser) == "wide"
    parameters = f"#layers th:nth-child({browser.each('#layers th').index('Parameters') + 1}) button"
    browser.click(parameters)
    assert column(browser, "Parameters")[:4] == ["1.61 k", "584", "72", ""]
    browser.click(parameters)
    assert column(browser, "Parameters")[:4] == ["72", "584", "1.61 k", ""]
    browser.click("#filter")
    browser.call("Input.insertText", text="CONV la")
    browser.click("#layers tbody tr")
    assert (column(browser, "Name"), browser.each("#count")) == (["last"], ["1 of 8"])
    assert selected(browser) == "last"


def test_the_graph_zooms_pans_and_takes_another_colour(page, browser, model):
    page("inspect", model)
    assert heats(browser)["narrow"] == pytest.approx(1 / 25)
    browser.click("#measures button:last-child")
    assert set(heats(browser).values()) == {1}  # every tensor has the same size
    browser.click('[data-layer="2"] rect')
    assert selected(browser) == "squash"

    def box():
        return browser.each(".box.selected rect", "e.getBoundingClientRect().toJSON()")[0]

    point, before = browser.point(".box.selected rect"), box()
    for _ in range(2):
        browser.mouse("mouseWheel", **point, deltaX=0, deltaY=-100, modifiers=2)
    zoomed = box()
    assert zoomed["width"] > 1.9 * before["width"]
    assert zoomed["y"] + zoomed["height"] / 2 == pytest.approx(point["y"], abs=3)
    browser.mouse("mouseMoved", **point)
    browser.mouse("mousePressed", **point, button="left", clickCount=1)
    browser.mouse("mouseMoved", x=point["x"], y=point["y"] - 60, button="left", buttons=1)
    browser.mouse("mouseReleased", x=point["x"], y=point["y"] - 60, button="left")
    assert box()["y"] == pytest.approx(zoomed["y"] - 60, abs=1)
    browser.click("#zoom-fit")
    assert browser.each("#viewport", "e.scrollHeight - e.clientHeight") == [0]
    browser.click("#profile .bar:first-child")
    assert selected(browser) == "x"


def test_inspect_marks_what_leaves_the_target(page, browser, tmp_path):
    path = convert(save(tmp_path / "net.onnx", text=NET.replace("Atan", "Erf")), tmp_path / "net.mnn").path
    page("inspect", path, "--target", "vulkan")
    assert (selected(browser), browser.each(".box .mark")) == ("arc", ["on the CPU"])
    *outcomes, caveat = browser.each("#findings li")[:3]
    assert all("would go back to the CPU" in outcome for outcome in outcomes)
    assert "not run on a device" in caveat


def test_bench_colours_by_time(page, browser, model):
    result = page("bench", model, "-n", "3", "--profile")
    named = [step for step in result["profile"] if step["name"] in column(browser, "Name")]
    assert {"narrow", "wide", "last"} <= heats(browser).keys() == {step["name"] for step in named}
    assert heats(browser)[max(named, key=lambda step: step["ms"])["name"]] == 1
    assert "profile" not in page("bench", model, "-n", "3", "--max-size", "1kB", code=1)
    assert (browser.each("#verdict"), "wide" in cells(browser, "Time")) == (["failed"], True)


def test_verify_opens_at_the_first_divergence(page, browser, model, tmp_path):
    page("verify", model, "--against", tmp_path / "net.onnx", "--save-reference", tmp_path / "saved.npz")
    assert (browser.each("#verdict"), browser.each(".marked")) == (["passed"], [])
    assert max(heats(browser).values()) < 1
    page("verify", model, "--reference", tmp_path / "saved.npz")
    assert list(cells(browser, "Error in the run")) == ["y"]
    page("verify", model, "--against", save(tmp_path / "other.onnx", change=0.05), code=1)
    assert (selected(browser), browser.each(".box .mark")) == ("wide", ["first divergence", "failed"])
    assert heats(browser)["narrow"] < 0.5 < 0.9 < heats(browser)["last"]
    browser.click("#measures button:nth-child(2)")
    assert [name for name, heat in heats(browser).items() if heat > 0.5] == ["wide"]


def test_quantize_shows_noise_even_if_it_writes_no_model(page, browser, model, tmp_path):
    np.save(data := tmp_path / "data.npy", randn(10, 8, 16, 16))
    result = page("quantize", model, "--data", data, "--skip", "narrow", "-t", "1")
    wanted = {layer["name"]: f"{layer['sqnr_db']:.1f} dB" for layer in result["layers"] if layer["mode"] != "float"}
    assert {"wide", "last"} <= wanted.keys()
    assert wanted.items() <= cells(browser, "Own SQNR").items()
    assert selected(browser) == "narrow"
    page("quantize", model, "--data", data, "--min-sqnr", "150", "-t", "1", "-o", tmp_path / "none.mnn", code=1)
    assert (browser.each("#verdict"), browser.each(".box")) == (["failed"], [])
    assert "wide" in column(browser, "Name")


def test_names_stay_text(page, browser, tmp_path):
    source = onnx.load(save(tmp_path / "net.onnx"))
    for node, name in zip(source.graph.node, [*HOSTILE, "a\u202eb\n"], strict=True):
        node.name = name
    onnx.save(source, tmp_path / "net.onnx")
    page("inspect", convert(tmp_path / "net.onnx", tmp_path / "<b>&.mnn").path, "--ops")
    assert column(browser, "Name")[1:-1] == browser.each(".box title")[1:-1] == [*HOSTILE, r"a\u{202e}b\u{a}"]
    assert set(HOSTILE) <= set(browser.each("#printed td"))
    assert browser.each("#model") == ["<b>&.mnn"]
    assert browser.value("[typeof pwned, document.images.length, document.scripts.length]") == ["undefined", 0, 2]
    assert re.findall(r"https?://[^\"]*", (tmp_path / "report.html").read_text("utf-8")) == [
        "http://www.w3.org/2000/svg"
    ]


def test_a_model_with_no_ops(page, browser, tmp_path):
    source = save_onnx(tmp_path / "net.onnx", "net (float[N,M] x) => (float[N,M] y) { y = Identity(x) }")
    page("inspect", convert(source, tmp_path / "net.mnn").path)
    assert (column(browser, "Op"), selected(browser)) == (["Input", "Output"], "x")


def test_costs_wait_for_the_sizes_of_the_inputs(page, browser, tmp_path):
    source = save(tmp_path / "net.onnx", text=NET.replace("16,16", "H,W"))
    page("inspect", convert(source, tmp_path / "net.mnn").path)
    assert browser.each("#measures button") == ["Parameters"]


def test_the_page_cannot_replace_the_model(model):
    assert mnnconv("inspect", model, "--html", model).failed(2, "--html would replace")


def test_the_page_is_written_though_the_reader_has_gone(model, tmp_path):
    command = [sys.executable, "-m", "mnnconv", "inspect", model, "--html", tmp_path / "report.html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert (tmp_path / "report.html").exists()
