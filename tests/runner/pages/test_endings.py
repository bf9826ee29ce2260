"""What an open status page says when a real job ends."""

import signal

from tests.processes import Daemon, free_port, wait_for
from tests.runner.decode.scorers.support import PATTERN, save_numbers, scorer
from tests.runner.pages.browser import texts

FAILS_WHEN_TOLD = """
import os, time

def score(checkpoint):
    while not os.path.exists({signal!r}):
        time.sleep(0.05)
    raise ValueError("no score")
"""


def test_one_page_sees_a_job_stopped_then_started_again_and_failed(browser, tmp_path):
    run, go = save_numbers(tmp_path / "run", {1: 0.5}), tmp_path / "go"
    flags = (
        *(f"--ckpt_dir={run}", f"--checkpoint_pattern={PATTERN}", "--once"),
        f"--scorer={scorer(tmp_path, FAILS_WHEN_TOLD.format(signal=str(go)))}",
        f"--metrics_port={free_port()}",
    )

    def await_decoding():
        wait_for(lambda: "decode" in texts(browser, "#now p")[0], "the page to show the work")

    with Daemon(*flags) as job:
        browser.get(job.url)
        await_decoding()
        job.send(signal.SIGTERM)
        assert job.wait() == 0
    assert texts(browser, "#health:not(.good)") == ["Stopped"]

    with Daemon(*flags) as job:
        await_decoding()
        go.touch()
        assert job.wait() == 1
    assert texts(browser, "#health.bad, #reasons") == [
        "Failed",
        "The job has failed (handled what was there: 0 scored, 1 not scored).",
    ]
