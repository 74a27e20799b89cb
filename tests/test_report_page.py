"""The report's page, in Chromium."""

import shutil

import pytest
from helpers import ROOT, train_on_cpu
from playwright.sync_api import sync_playwright
from report_records import write_held_out_runs, write_record

from refimpl.common import records
from refimpl.report import write_report

VIEWPORT = {"width": 1280, "height": 800}
MARKUP = "<img src=x onerror=document.title=1></td><b>&amp;"
LONG_NAME = "w" * 300

# The elements that extend past the viewport, or whose content is clipped or scrolls sideways.
FIND_OVERFLOWS = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const overflows = element => element.getBoundingClientRect().right > innerWidth
        || (element.clientWidth && element.scrollWidth > element.clientWidth + 1);
    const elements = [...document.querySelectorAll("body, body *")];
    return elements.filter(overflows).map(element => element.outerHTML.slice(0, 200));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs the chromium executable")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def open_page(browser, root):
    """Load the report of `root` without its directory, and check that it requests nothing else."""
    write_report(root)
    page = browser.new_page(viewport=VIEWPORT, offline=True)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.set_content((root / "index.html").read_text("utf-8"))
    assert [url for url in requested_urls if not url.startswith("data:")] == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def test_page_of_the_papers_opens_with_verdicts_and_fits(browser, tmp_path):
    pack = records.read_records(ROOT / "results" / "standard-cpu.jsonl.xz")
    for record in pack:
        if record["config"]["method"] not in ("fond", "tsda"):
            record.pop("encodings", None)  # each method's panel takes a second to draw
    records.write_pack(tmp_path / "pack.jsonl.xz", pack)
    page = open_page(browser, tmp_path)
    assert page.locator("h2").all_inner_texts()[:2] == ["The papers' claims", "Contents"]
    assert page.locator(".verdict").first.bounding_box()["y"] < VIEWPORT["height"]
    assert page.locator("#opening0 img").count() == 1
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")

    terms = page.locator("dt:visible").all_inner_texts()
    assert len(terms) == len(set(terms))
    assert {"Linked classes:", "Low, High:", "FOND\\FBA:"} <= set(page.locator("#opening0 dt").all_inner_texts())
    assert {"SelfReg:", "Majority:", "a ± b:"} <= set(terms)
    assert page.evaluate(FIND_OVERFLOWS) == []


def test_page_of_a_sweep_opens_with_the_recommendation_and_keeps_names_as_text(browser, table, tmp_path):
    root = tmp_path / "out"
    rows, _ = table
    rows.write_text(
        rows.read_text().replace("west", MARKUP).replace("south", LONG_NAME).replace("wet", "$\\frac$" + MARKUP)
    )
    train_on_cpu(root / "trained", "tsda", rows)
    write_held_out_runs(
        root, "linear", [70, 80, 90], {MARKUP: 9.0, "a": 1.0, "b": 1.0}, data=f"{MARKUP}{LONG_NAME}.csv"
    )
    write_held_out_runs(root, "linear", [60, 70, 80], {MARKUP: 9.0, "a": 1.0, "b": 1.0}, target_skew=True)
    for index in range(30):
        metrics = {"target": 100, "per_domain": {MARKUP: 100, LONG_NAME: 100}}
        write_record(root, f"method{index}", metrics, title=f"{MARKUP}{index}", study=MARKUP)
    page = open_page(browser, root)
    assert page.locator("h3").first.inner_text() == "Recommended: linear."
    assert page.evaluate(FIND_OVERFLOWS) == []
    assert page.title() == "refimpl results"
    assert page.locator("b, img[src=x]").count() == 0
    assert MARKUP in page.locator("td").all_inner_texts()
    assert MARKUP in page.locator(".recommendation").inner_text()
