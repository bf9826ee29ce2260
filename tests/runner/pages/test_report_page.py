"""The report's HTML file, in a real browser."""

import math
import re

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from predictor.checkpoints.scores import Score
from runner.pages.charts import charts_of
from runner.report.curves import make_report
from tests.processes import wait_for
from tests.runner.pages.browser import complaints, texts
from tests.runner.pages.stored import HOSTILE, store, store_a_drop


@pytest.fixture
def open_report(browser, report, tmp_path):
    def run(*flags):
        path = tmp_path / "report.html"
        assert report("--ckpt_dir", tmp_path, "--html", path, *flags)[0] == 0
        browser.get(path.as_uri())
        wait_for(lambda: texts(browser, "#found") != ["Loading…"], "the changes", 60)
        return path

    return run


def test_the_file_has_a_curve_for_each_dataset_with_the_best_marked(browser, open_report, tmp_path):
    store_a_drop(tmp_path)
    path = open_report()
    assert texts(browser, ".chart h2") == ["bleu higher is better", "wer lower is better"]
    assert texts(browser, ".chart figcaption div")[:2] == [
        "dev best 0.875 at step 200 latest 0.5",
        "test best 0.75 at step 200 latest 0.75",
    ]
    bleu = browser.find_element(By.CSS_SELECTOR, ".chart .c0")
    ring, dots = bleu.find_element(By.CLASS_NAME, "best"), bleu.find_elements(By.CLASS_NAME, "dot")
    highest = min(dots, key=lambda dot: dot.rect["y"])
    assert dots.index(highest) == 1
    assert all(ring.get_attribute(at) == highest.get_attribute(at) for at in ("cx", "cy"))
    ActionChains(browser).move_to_element(dots[2]).perform()
    assert texts(browser, "#tip") == ["dev · step 300 · 0.5"]
    assert not re.search(r"https?:|\bsrc=|url\(", path.read_text())
    assert complaints(browser) == []


def test_differences_are_marked_side_by_side_and_can_be_filtered(browser, open_report, tmp_path):
    store_a_drop(tmp_path)
    open_report("--compare=best,latest")
    assert texts(browser, ".key") == ["one two three", "four five", "six"]
    assert texts(browser, "del") == ["zwei drei", "fünf", "sieben"]
    assert texts(browser, "ins") == ["vier", "sechs"]
    old, new = (browser.find_elements(By.TAG_NAME, tag)[-1].rect for tag in ("del", "ins"))
    assert old["y"] == new["y"] and old["x"] + 200 < new["x"]

    browser.find_element(By.CSS_SELECTOR, ".kind.minor").click()
    Select(browser.find_element(By.ID, "field")).select_by_value("score0")
    assert texts(browser, ".key") == ["nine"]
    Select(browser.find_element(By.ID, "field")).select_by_value("")
    browser.find_element(By.ID, "search").send_keys("FÜNF")
    assert texts(browser, ".key, #found") == ["1 found", "four five"]
    assert complaints(browser) == []


def test_model_output_stays_text(browser, open_report, tmp_path):
    metrics, dataset = {HOSTILE[2].replace("{", "("): 1.0}, "<i id='injected'>"
    store(tmp_path, dataset, 1, metrics, [(t, {HOSTILE[2]: "", "truth": t}) for t in HOSTILE])
    store(tmp_path, dataset, 2, metrics, [(t, {HOSTILE[2]: t, "truth": t}) for t in HOSTILE])
    open_report("--compare=1,2")
    assert texts(browser, "#found") == ["5 found"]
    assert browser.title != "taken"
    assert not browser.find_elements(By.CSS_SELECTOR, "#injected, img")
    is_shown = (
        "return [...document.querySelectorAll('.value')].some(e => e.textContent == arguments[0])"
    )
    assert all(browser.execute_script(is_shown, text) for text in HOSTILE[:4])
    assert complaints(browser) == []


def test_a_file_that_was_cut_short_says_so(browser, open_report, tmp_path):
    store_a_drop(tmp_path)
    path = open_report("--compare=best,latest")
    path.write_text(re.sub(r'(id="packed".*?>.{40}).*?<', r"\1<", path.read_text()))
    browser.refresh()
    wait_for(lambda: "cannot unpack" in texts(browser, "#changes")[0], "the message", 60)


def test_a_hundred_thousand_changes_are_searched_but_not_all_drawn(browser, open_report, tmp_path):
    for step, word in ((1, "right"), (2, "wrong")):
        rows = [(f"#{n}#", {"truth": f"{n} right", "said": f"{n} {word}"}) for n in range(100_000)]
        store(tmp_path, "dev", step, {"accuracy": 1 / step}, rows)
    open_report("--compare=1,2")
    assert texts(browser, "#found") == ["100,000 found"]
    drawn = len(texts(browser, "article"))
    assert drawn <= 100
    browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    wait_for(lambda: len(texts(browser, "article")) > drawn, "more changes", 60)
    browser.find_element(By.ID, "search").send_keys("#99998#")
    assert texts(browser, ".key, del, ins") == ["#99998#", "right", "wrong"]


def test_a_huge_first_value_is_marked_at_the_edge_of_its_chart(browser, open_report, tmp_path):
    for step, loss in enumerate([48_000, 0.5, 0.3, 0.4]):
        store(tmp_path, "dev", step, {"loss": loss, "bleu": step})
    open_report()
    (mark,) = browser.find_elements(By.CLASS_NAME, "off-scale")
    assert "(1 off the scale)" in texts(browser, "figcaption")[1]
    ActionChains(browser).move_to_element(mark).perform()
    assert texts(browser, "#tip") == ["dev · step 0 · 48,000"]
    dots = browser.find_elements(By.CSS_SELECTOR, ".chart:last-child .dot")
    line = browser.find_element(By.CSS_SELECTOR, ".chart:last-child polyline")
    assert line.get_attribute("points").split()[0].endswith(",-100000.0")
    assert dots[2].rect["y"] - dots[1].rect["y"] > 100


@pytest.mark.parametrize(
    ("metric", "values", "off_scale"),
    [
        ("loss", [10.8, 2.5, 2.4, 2.35], [0]),
        ("perplexity", [50_000, 3000, 200, 30, 25, 24, 23, 22.5], [0, 1, 2]),
        ("loss", [0.5, 0.4, 900, 0.3, 1e9], [2, 4]),
        ("log_likelihood", [-5000, -3, -2, -2.5], [0]),
        ("loss", [2, 1, 0.5, 0.2, 0.05, 0.01, 0.011, 0.01, 0.012], []),
        ("loss", [2.3, 1.1, 0.6, 0.4, 0.3], []),
        ("accuracy", [0.01, 0.95, 0.96, 0.955], []),
        ("accuracy", [0.001, 0.002, 0.001, 0.8, 0.9], []),
        ("error", [0.3, 0, 0, 0], []),
    ],
)
def test_only_values_that_dwarf_the_rest_leave_the_scale(metric, values, off_scale):
    (line,) = chart(dict(enumerate(values)), metric).lines
    assert [point.step for point in line.off_scale] == off_scale


def chart(points, metric="gain"):
    scores = {step: Score(step, step, {metric: value}) for step, value in points.items()}
    return charts_of(make_report("", {"dev": scores}))[0]


def test_a_long_curve_is_thinned_but_keeps_its_dip_and_its_best():
    points = {step: 0.5 + step % 7 / 100 for step in range(20_000)} | {7777: 0.0, 12_345: 0.9}
    (line,) = chart(points).lines
    assert len(line.points) < 500
    assert {0, 7777, 12_345, 19_999} <= {point.step for point in line.points}
    assert line.best.step == 12_345


@pytest.mark.parametrize(
    "values",
    [[0.0], [3.0, 3.0], [1.0, 1.0000001], [1e-40, 3e-40], [-3e38, 3e38], [math.nan, 1.0, math.inf]],
)
@pytest.mark.parametrize("first_step", [0, 1, 10**9])
def test_awkward_values_stay_inside_the_frame(values, first_step):
    drawn = chart(dict(enumerate(values, first_step)))
    (line,), frame = drawn.lines, drawn.frame
    assert len(line.points) == sum(map(math.isfinite, values)) == len(values) - line.undrawn
    assert all(frame.left <= p.x <= frame.right for p in line.points)
    assert all(frame.top <= p.y <= frame.bottom for p in line.points)
    for ticks in (drawn.x_ticks, drawn.y_ticks):
        assert 1 <= len({label for _, label in ticks}) == len(ticks) <= 8
