"""The report and the page, after a real decoder has followed a trainer that resumed."""

import csv
import json
import os
import shutil
import time

import pytest
from selenium.webdriver.common.by import By

from heartbeat.monitor import Monitor
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import PATTERN, save_numbers, scorer
from tests.runner.pages.browser import complaints, texts
from tests.runner.pages.test_status_page import served, shows

LOSS = """
import numpy as np

def score(checkpoint):
    loss = float(np.load(checkpoint.path)["w"])
    return {"loss": loss}, [{"said": f"it is {loss}"}]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The trainer reached step 400, resumed from 100, and has since saved 200 and 250."""
    run = tmp_path_factory.mktemp("resumed") / "run"
    options = {"scorer": scorer(run.parent, LOSS), "checkpoint_pattern": PATTERN}
    for age, losses in (
        (600, {100: 1, 200: 0.125, 300: 0.25, 400: 0.375}),
        (60, {200: 0.75, 250: 0.5}),
    ):
        save_numbers(run, losses)
        for step in losses:
            os.utime(run / PATTERN.format(step=step), (time.time() - age,) * 2)
        decoding.once(run, keep_best=1, best_metric="loss", **options)
    (run / PATTERN.format(step=300)).unlink()
    return run


def test_the_report_marks_abandoned_scores_and_names_one_as_best(report, run):
    lines = [" ".join(line.split()) for line in report("--ckpt_dir", run)[1].splitlines()]
    assert lines[2:9] == [
        "100 1",
        "200.old1 0.125 * abandoned",
        "200 0.75",
        "250 0.5",
        "300 0.25 abandoned",
        "400 0.375 abandoned",
        "* lowest loss: step 200.old1 (abandoned)",
    ]


def test_programs_are_told_in_version_1(report, run):
    states = ["live", "replaced", "live", "live", "abandoned", "abandoned"]
    rows = list(csv.DictReader(report("--ckpt_dir", run, "--format=csv")[1].splitlines()))
    assert [row["state"] for row in rows] == states
    with open(rows[1]["outputs"]) as outputs:
        assert "it is 0.125" in outputs.read()
    stored = json.loads(report("--ckpt_dir", run, "--format=json")[1])
    dev = stored["datasets"]["dev"]
    assert stored["version"] == 1
    assert [score.get("state", "live") for score in dev["scores"]] == states
    assert dev["best"] == {
        "loss": {"step": 200, "value": 0.125, "lower_is_better": True, "state": "replaced"}
    }


@pytest.mark.parametrize(
    ("names", "heading", "said"),
    [
        ("best,latest", "step 200.old1 (abandoned) to step 250", 0.5),
        ("200.old1,200", "step 200.old1 (abandoned) to step 200", 0.75),
    ],
)
def test_best_may_be_abandoned_and_latest_is_not(report, run, names, heading, said):
    text = report("--ckpt_dir", run, "--compare", names)[1]
    assert text.startswith(f"dev, {heading}:")
    assert "it is 0.125" in text and f"it is {said}" in text


def test_a_kept_checkpoint_whose_record_was_overwritten_is_still_best(report, run, tmp_path):
    shutil.copytree(run / "decoder_dev", tmp_path / "decoder_dev")
    for path in tmp_path.glob("decoder_dev/*.replaced-*"):
        path.unlink()
    assert "* lowest loss: step 200.old1 (abandoned)" in report("--output_dir", tmp_path)[1]


def test_the_page_draws_the_live_line_alone_and_rings_the_abandoned_best(browser, run):
    monitor = Monitor()
    monitor.describe(job="decode", output_dir=str(run))
    with served(monitor) as server:
        browser.get(server.url)
        assert texts(browser, "figcaption div") == [
            "dev best 0.125 at step 200.old1 (abandoned) latest 0.5 3 abandoned"
        ]

        def places(selector):
            found = browser.find_elements(By.CSS_SELECTOR, f".chart svg:not(.narrow) {selector}")
            return [",".join(map(each.get_attribute, ("cx", "cy"))) for each in found]

        line = browser.find_element(By.TAG_NAME, "polyline").get_attribute("points").split()
        assert line == places(".dot:not(.abandoned)") and len(line) == 3
        assert places(".best") == places(".dot.abandoned")[:1]
        assert texts(browser, ".scores td:first-child") == [
            *("400 (abandoned)", "300 (abandoned)", "250", "200", "200.old1 (abandoned)", "100")
        ]
        browser.find_elements(By.LINK_TEXT, "previous")[1].click()
        shows(browser, "#comparison h2", "from step 100 to step 200")
        browser.back()
        browser.find_element(By.NAME, "before").send_keys("200.old1 (abandoned)\n")
        shows(browser, "#comparison h2", "from step 200.old1 (abandoned) to step 250")
        assert complaints(browser) == []
