"""A real Prometheus, with the shipped config and rules, watching a decoder and two servers.

The decoder's device is a gRPC worker, and the daemons ask for a token.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
import signal
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from selenium.webdriver.common.by import By

from tests import runs
from tests.language.support import ENDLESS, SMALL, client_of, folder
from tests.processes import Daemon, Process, Worker, free_port, get, wait_for
from tests.runner.pages.browser import chromium, complaints, texts
from tests.runner.serve.servers import serving_process

MODEL = "case_image.Digits"
CONFIGS = runs.ROOT / "configs"
TOKEN = "s3cret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
VARIABLES = {"$__rate_interval": "10m", "$job": "decoder", "$instance": ".+"}


@dataclasses.dataclass
class Watched:
    log_dir: Path
    worker: Worker
    decoder: Daemon
    server: Daemon
    prometheus: str

    def ask(self, path, **parameters):
        time.sleep(0.05)
        status, text = get(f"{self.prometheus}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def values(self, query):
        return [float(row["value"][1]) for row in self.ask("query", query=query)["result"]]

    def firing(self):
        alerts = self.ask("alerts")["alerts"]
        return {
            (alert["labels"]["alertname"], "http://" + alert["labels"]["instance"])
            for alert in alerts
            if alert["state"] == "firing"
        }

    def predict(self):
        body = {"inputs": {"normalized_image": [[[0.0]] * 8] * 8}}
        address = self.server.expect(r"REST at (\S+)")[1]
        request = urllib.request.Request(
            f"{address}/v1/models/default:predict", json.dumps(body).encode(), BEARER
        )
        urllib.request.urlopen(request, timeout=60).close()


def prometheus(directory, port, daemons):
    """Only the intervals, the targets and the token differ from the shipped config."""
    config = yaml.safe_load((CONFIGS / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(CONFIGS / "prometheus" / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["authorization"] = {"credentials_file": str(directory / "token")}
    job["static_configs"] = [{"targets": [d.url.removeprefix("http://") for d in daemons]}]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    return Process(
        [
            "prometheus",
            f"--config.file={directory / 'prometheus.yml'}",
            f"--storage.tsdb.path={directory / 'tsdb'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
    )


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("live"), free_port()
    log_dir = runs.new_run(MODEL, directory / "run", slice(1))
    (directory / "token").write_text(TOKEN)
    shared = f"--ckpt_dir={log_dir}", "--metrics_port=0", f"--token_file={directory / 'token'}"
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(Worker())
        decoder = stack.enter_context(
            Daemon(
                *shared,
                f"--tf_master={worker.target}",
                "--heartbeat_interval=0.5",
                "--heartbeat_timeout=5",
            )
        )
        server = stack.enter_context(Daemon("serve", *shared, "--port=-1", "--rest_api_port=0"))
        language = stack.enter_context(
            serving_process(f"--ckpt_dir={folder('qwen2')}", *shared[1:], *SMALL)
        )
        daemons = [decoder, server, language.process]
        watching = stack.enter_context(prometheus(directory, port, daemons))
        watching.expect("ready to receive web requests")
        watched = Watched(log_dir, worker, decoder, server, f"http://127.0.0.1:{port}")

        # A rate needs a series to be scraped, and then to grow.
        wait_for(lambda: watched.values("decoder_examples_total"), "the first score")
        wait_for(lambda: get(f"{server.url}/readyz")[0] == 200, "the server")
        watched.predict()
        wait_for(lambda: watched.values("decoder_tokens_total"), "the language model")
        complete = functools.partial(client_of(language, TOKEN).completions.create, **ENDLESS)
        complete(model="qwen2", prompt="a")
        counts = 'decoder_request_latency_seconds_count{subgraph=~"default|completions"}'
        wait_for(lambda: len(watched.values(counts)) == 2, "a request to each server")
        complete(model="qwen2", prompt="a")
        second = runs.copy_checkpoint(runs.checkpoints(runs.trained(MODEL))[1], log_dir / "train")
        watched.predict()
        decoder.expect(rf"step {int(second.name[5:])} ")
        yield watched


def test_promtool_accepts_what_the_daemons_export(watched):
    for daemon in (watched.decoder, watched.server):
        status, text = get(f"{daemon.url}/metrics", BEARER)
        done = subprocess.run(
            ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, timeout=60
        )
        assert (status, done.returncode) == (200, 0), done.stderr
        assert get(f"{daemon.url}/metrics")[0] == 401


def test_every_query_of_the_dashboard_returns_data(watched):
    dashboard = json.loads((CONFIGS / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) > 20
    for template in queries:
        query = re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], template)
        wait_for(lambda q=query: any(map(math.isfinite, watched.values(q))), query, 60)
    assert watched.ask("label/job/values", **{"match[]": "decoder_build_info"}) == ["decoder"]


def test_the_recording_rules_and_the_phases_have_values(watched):
    for query in (
        "instance:decoder_heartbeat_latency_seconds:p99_5m",
        "subgraph:decoder_request_latency_seconds:p99_5m",
        "subgraph:decoder_requests:rate5m",
        *(
            f'decoder_phase_duration_seconds_sum{{phase="{phase}"}}'
            for phase in ("restore", "compile", "fetch", "post_process")
        ),
    ):
        wait_for(lambda q=query: any(value > 0 for value in watched.values(q)), query, 60)


def test_the_pages_of_real_daemons_show_scores_rejections_and_requests(watched):
    damaged = watched.log_dir / "train" / "ckpt-00000002"
    source = runs.checkpoints(runs.trained(MODEL))[0]
    damaged.with_suffix(".index").write_bytes(source.with_suffix(".index").read_bytes())
    with chromium() as browser:
        browser.get(watched.decoder.url.replace("//", f"//me:{TOKEN}@"))
        wait_for(lambda: "no data file" in "".join(texts(browser, ".rejection")), "the reason", 60)
        assert texts(browser, "h1") == [MODEL]
        assert "accuracy higher is better" in texts(browser, ".chart h2")
        browser.get(browser.execute_script("return document.querySelector('.links a').href"))
        wait_for(lambda: "argmax" in texts(browser, "article .name"), "the changes", 60)

        browser.get(watched.server.expect(r"REST at (\S+)")[1].replace("//", f"//me:{TOKEN}@"))
        assert browser.find_elements(By.CSS_SELECTOR, ".chart .best")
        assert "request default · OK" in texts(browser, "#latency td")
        assert complaints(browser) == []


def test_freezing_the_worker_fires_the_heartbeat_alert_until_it_thaws(watched):
    alert = "DecoderHeartbeatLost", watched.decoder.url
    wait_for(lambda: alert not in watched.firing(), "quiet")
    watched.worker.send(signal.SIGSTOP)
    try:
        wait_for(lambda: alert in watched.firing(), "the alert")
        assert ("DecoderHeartbeatLost", watched.server.url) not in watched.firing()
        assert max(watched.values("decoder_heartbeat_failures_total")) >= 1
        assert "Unhealthy" in get(watched.decoder.url, BEARER)[1]
    finally:
        watched.worker.send(signal.SIGCONT)
    wait_for(lambda: alert not in watched.firing(), "the alert to end")
    assert max(watched.values("decoder_session_rebuilds_total")) >= 1
