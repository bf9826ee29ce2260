"""The status page over HTTP, in a real browser. tests/configs/ opens that of real daemons."""

import base64
import contextlib
import json
import re
import types

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from heartbeat.endpoints import Endpoints, EndpointServer, is_authorized
from heartbeat.monitor import Backlog, ModelState, Monitor
from runner.pages import conditions, latencies
from runner.pages.render import duration
from runner.pages.status import StatusPage
from tests import runs
from tests.processes import get, wait_for
from tests.runner.pages.browser import complaints, texts
from tests.runner.pages.stored import HOSTILE, store, store_a_drop


@pytest.fixture
def monitor(tmp_path):
    monitor = Monitor()
    monitor.describe(job="decode", model="toy.Model", output_dir=str(store_a_drop(tmp_path)))
    return monitor


def served(monitor, token=None, port=0):
    endpoints = Endpoints(monitor, token, StatusPage(monitor).pages)
    return contextlib.closing(EndpointServer(endpoints, "127.0.0.1", port))


def shows(browser, selector, text):
    wait_for(lambda: text in " ".join(texts(browser, selector)), f"{text!r} in {selector}", 60)


def basic(user, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def test_the_page_follows_the_daemon_without_being_reloaded(browser, monitor, tmp_path):
    with served(monitor) as server:
        browser.get(server.url)
        assert texts(browser, "#health, #now p") == ["Healthy", "waiting for a checkpoint"]
        assert texts(browser, "figcaption div")[0] == "dev best 0.875 at step 200 latest 0.5"

        store(tmp_path, "dev", 400, {"bleu": 0.9375, "wer": 0.5})
        monitor.set_backlog("dev", Backlog([600, 700], {500: "its data file is truncated"}))
        monitor.metrics.heartbeat_latency.observe(0.002)
        monitor.metrics.request_latency.labels("default", "OK").observe(20e-6)
        monitor.health.set_fault("device", "no answer to the heartbeat")
        with monitor.phase("restore", "ckpt-00000600"):
            shows(browser, "#now", "restore ckpt-00000600")
        shows(browser, "figcaption", "best 0.9375 at step 400")
        assert texts(browser, "#health, #reasons") == ["Unhealthy", "no answer to the heartbeat"]
        assert texts(browser, ".chip") == ["600", "700"]
        assert texts(browser, ".rejection") == ["dev, step 500 its data file is truncated"]
        assert texts(browser, "#latency td:nth-child(-n + 3)") == [
            *("heartbeat", "1", "2 ms"),
            *("request default · OK", "1", "20 µs"),
        ]
        loaded = browser.execute_script("return performance.getEntries().map(e => e.name)")
        assert {name for name in loaded if "//" in name} == {
            server.url + "/",
            server.url + "/?refresh",
        }
        assert complaints(browser) == []
    shows(browser, "#silence:not([hidden])", "The daemon has not answered since")


def test_a_browser_gets_in_with_the_token_as_its_password(browser, monitor):
    with served(monitor, "s3cret") as server:
        browser.get(server.url.replace("//", "//anyone:s3cret@"))
        monitor.health.set_hold("job", "stopping")
        shows(browser, "#health", "Not ready")
        browser.find_element(By.LINK_TEXT, "best").click()
        shows(browser, "#comparison h2", "from step 200 to step 300")
        shows(browser, ".key", "one two three")


@pytest.mark.parametrize("path", ["/", "/compare?dataset=dev", "/metrics"])
def test_pages_are_behind_the_token(monitor, path):
    with served(monitor, "pass:wörd") as server:
        for headers in (
            {},
            basic("pass:wörd", ""),
            basic("", "pass"),
            {"Authorization": "Basic é"},
        ):
            status, text = get(server.url + path, headers)
            assert status == 401
            assert "toy.Model" not in text
        assert get(server.url + path, basic("me", "pass:wörd"))[0] == 200


def test_a_browser_is_asked_for_a_password_which_opens_no_api(monitor):
    reply = Endpoints(monitor, "s3cret", StatusPage(monitor).pages).get("/", None)
    assert reply.headers["WWW-Authenticate"].startswith("Basic ")
    assert not is_authorized(basic("me", "s3cret")["Authorization"], "s3cret")


def test_reasons_and_facts_stay_text(browser, monitor):
    monitor.describe(model=HOSTILE[0], engine=HOSTILE[2])
    monitor.set_backlog(HOSTILE[2], Backlog([1], dict(enumerate(HOSTILE))))
    monitor.metrics.request_latency.labels(HOSTILE[1], "OK").observe(1)
    with served(monitor) as server, monitor.phase("restore", HOSTILE[1]):
        browser.get(server.url)
        assert texts(browser, "h1") == [HOSTILE[0]]
        assert not browser.find_elements(By.CSS_SELECTOR, "#injected, img")
        assert complaints(browser) == []


@pytest.mark.parametrize("job", ["decode", "serve", "generate", "predict"])
def test_a_job_that_has_only_just_started_has_a_page(job):
    monitor = Monitor()
    monitor.describe(job=job)
    with served(monitor) as server:
        status, text = get(server.url)
    assert status == 200
    assert f"decoder {job}" in text


def test_a_checkpoint_held_up_on_two_datasets_counts_once(monitor):
    for dataset in ("dev", "test"):
        monitor.set_backlog(dataset, Backlog([600, 700], {500: "cut short"}))
    with served(monitor) as server:
        assert "2 waiting, 1 rejected" in get(server.url)[1]


def test_two_models_that_reject_the_same_number_count_twice(monitor):
    monitor.describe(job="serve")
    for name in ("a", "b"):
        monitor.set_model(name, ModelState(f"/{name}", 1))
        monitor.set_backlog(name, Backlog([3], {2: "cut short"}))
    with served(monitor) as server:
        assert "2 waiting, 2 rejected" in get(server.url)[1]


def test_unreadable_scores_do_not_take_the_page_down(monitor, tmp_path):
    (tmp_path / "decoder_dev" / "record-00000100.json").write_text(json.dumps({"version": 99}))
    with served(monitor) as server:
        status, text = get(server.url)
    assert status == 200
    assert "format version 99" in text


def test_a_bad_comparison_is_refused_with_the_reason(monitor):
    with served(monitor) as server:
        assert get(f"{server.url}/compare?dataset=../dev")[0] == 404
        assert get(f"{server.url}/compare?dataset=dev&before=7")[0] == 400
        monitor.describe(job="serve")
        assert get(f"{server.url}/compare?dataset=dev")[0] == 404


def test_the_compare_form_takes_steps_as_printed_and_a_mistake_can_be_mended(
    browser, monitor, tmp_path
):
    for step in (1001, 1_002_000):
        store(tmp_path, "test", step, {"bleu": 0.5}, [("key", step)])
    with served(monitor) as server:
        browser.get(server.url)
        after, before = texts(browser, ".scores:last-child td:first-child")[:2]
        assert before == "1,001"
        Select(browser.find_element(By.ID, "datasets")).select_by_value("test")
        browser.find_element(By.NAME, "before").send_keys(before)
        browser.find_element(By.NAME, "after").send_keys("<i>10,01\n")
        shows(browser, "#reasons", "test has no score for '<i>10,01'")
        assert browser.find_elements(By.CSS_SELECTOR, "a[href='./']")
        browser.find_element(By.NAME, "after").clear()
        browser.find_element(By.NAME, "after").send_keys(f"Step {after}\n")
        shows(browser, "#comparison h2", "on test, from step 1001 to step 1002000")


def test_latency_is_that_of_the_recent_past():
    metrics = Monitor().metrics
    history = latencies.Latencies(metrics)
    metrics.heartbeat_latency.observe(100.0)
    for _ in range(latencies.SAMPLES):
        history.sample()
        metrics.heartbeat_latency.observe(0.002)
    (heartbeat,) = history.recent()
    assert heartbeat.recent.count == len(heartbeat.bars) == latencies.SAMPLES
    assert heartbeat.recent.mean == pytest.approx(0.002)
    assert 0.001 < heartbeat.recent.quantile(0.99) <= 0.0025


@pytest.mark.parametrize(("seconds", "text"), [(20e-6, "20 µs"), (3600.0, "60 min")])
def test_buckets_resolve_a_tiny_call_and_a_long_compile(seconds, text):
    histogram = Monitor().metrics.phase_duration
    for _ in range(100):
        histogram.labels("compile").observe(seconds)
    tally = latencies.tallies(histogram)[("compile",)]
    assert seconds / 2 <= tally.quantile(0.01) <= tally.quantile(0.99) <= seconds * 2
    assert duration(tally.mean) == text


def test_an_open_page_gets_the_last_score_and_the_way_to_the_report(browser, monitor, tmp_path):
    page = StatusPage(monitor)
    with contextlib.closing(
        EndpointServer(Endpoints(monitor, None, page.pages), "127.0.0.1", 0)
    ) as server:
        browser.get(server.url)
        store(tmp_path, "dev", 400, {"bleu": 0.9375, "wer": 0.5})
        page.finish(conditions.FINISHED)
        shows(browser, "#health", "Finished")
    assert "best 0.9375 at step 400" in texts(browser, "figcaption")[0]
    assert f"decoder report --output_dir {tmp_path}" in texts(browser, "#reasons")[0]
    browser.execute_async_script("setTimeout(arguments[0], 2500)")
    assert not texts(browser, "#silence:not([hidden])")

    with served(monitor, port=server.server_address[1]):
        shows(browser, "#health", "Healthy")
        assert texts(browser, "#reasons") == [""]
    monitor.describe(job="serve")
    with served(monitor, port=server.server_address[1]):
        wait_for(lambda: browser.find_elements(By.ID, "try"), "the parts of a server's page", 60)


def test_the_page_fails_requests_by_the_alerts_own_rule():
    rules = (runs.ROOT / "configs" / "prometheus" / "rules.yml").read_text()
    assert set(re.search(r'status!~"(.*)"', rules)[1].split("|")) == conditions.NOT_FAILURES
    minutes, share = re.search(r"request_errors:ratio_rate(\d+)m > (\S+)", rules).groups()
    assert (int(minutes) * 60, float(share)) == (
        conditions.FAILING_SECONDS,
        conditions.FAILING_SHARE,
    )


def pill(page):
    body = page.pages["/"]({}).body.decode()
    return re.search(r'id="health" class="pill (\w+)".*?>(.*)<', body).groups()


def test_one_failing_model_is_not_hidden_by_a_busy_one_nor_shown_for_ever(monitor):
    page, latency = StatusPage(monitor), monitor.metrics.request_latency
    latency.labels("busy/default", "OK").observe_all([0.001] * 10_000)
    for status in conditions.NOT_FAILURES:
        latency.labels("quiet/default", status).observe(0.001)
    assert pill(page) == ("good", "Healthy")
    latency.labels("quiet/default", "INTERNAL").observe(0.001)
    for _ in range(29):
        page.latencies.sample()
    assert pill(page) == ("bad", "Requests failing")
    page.latencies.sample()
    assert pill(page) == ("good", "Healthy")


@pytest.mark.parametrize(
    ("state", "backlog", "facts", "shown"),
    [
        ({"rollout": ("on trial", "", "")}, {"waiting": [2]}, {}, ("good", "Healthy")),
        ({"step": None}, {}, {}, ("bad", "1 of 2 models not ready")),
        ({"trouble": "cannot read /b"}, {}, {}, ("warn", "A model has trouble")),
        ({"rollout": ("rolled back", "errors", "")}, {}, {}, ("warn", "Rolled back")),
        ({}, {"rejected": {2: "cut short"}}, {}, ("warn", "Checkpoint rejected")),
        ({}, {"lost": [2]}, {}, ("warn", "Checkpoint lost")),
        ({}, {}, {"refused_config": "line 1"}, ("warn", "Config refused")),
        ({}, {}, {"trouble": "cannot read /a"}, ("warn", "Storage failing")),
    ],
)
def test_the_page_is_green_only_while_nothing_is_wrong(monitor, state, backlog, facts, shown):
    monitor.describe(job="serve", **facts)
    monitor.set_model("a", ModelState("/a", 1))
    monitor.set_model("b", ModelState("/b", **{"step": 1} | state))
    monitor.set_backlog("b", Backlog(**backlog))
    assert pill(StatusPage(monitor)) == shown


def test_failing_requests_no_checkpoint_and_a_lost_one_are_shown(browser, monitor):
    monitor.describe(job="serve")
    monitor.set_backlog("dev", Backlog(lost=[700]))
    for status in ["INTERNAL", "UNAVAILABLE", "UNAUTHENTICATED"] * 100:
        monitor.metrics.request_latency.labels("default", status).observe(0.001)
    with served(monitor) as server:
        browser.get(server.url)
        assert texts(browser, "#health.bad") == ["Requests failing"]
        assert texts(browser, ".tile p")[1:3] == ["none", "200"]
        assert texts(browser, "#reasons") == [
            "200 of 300 requests for default failed in the last 5 min: INTERNAL, UNAVAILABLE"
        ]
        assert texts(browser, ".rejection") == ["dev, step 700 deleted before being scored"]
        monitor.describe(served_step="0")
        shows(browser, ".tile:nth-child(2) p", "0")


def test_each_signatures_batching_is_shown_with_its_reason(browser, monitor):
    monitor.describe(job="serve")
    monitor.metrics.show_batching("<i>a</i>", "on trial", "too few")
    with served(monitor) as server:
        browser.get(server.url)
        assert texts(browser, "#batching p") == [
            "<i>a</i>: checking that merged answers match too few"
        ]
        bar = browser.find_element(By.CSS_SELECTOR, "#batching p")
        card = browser.find_element(By.ID, "batching")
        assert len({e.value_of_css_property("border-left-color") for e in (bar, card)}) == 1
        monitor.metrics.show_batching("<i>a</i>", "merging", "")
        shows(browser, "#batching p", "<i>a</i>: merging")


def test_a_refused_token_is_not_a_dead_daemon_and_the_banner_stays_in_view(browser, monitor):
    changed, challenges = Endpoints(monitor, "new", StatusPage(monitor).pages), []

    def refuse(*request):
        reply = changed.get(*request)
        challenges.append(reply.headers["WWW-Authenticate"])
        return reply

    with served(monitor, "old") as server:
        browser.set_window_size(1280, 500)
        browser.get(server.url.replace("//", "//anyone:old@"))
        server.endpoints = types.SimpleNamespace(get=refuse)
        shows(browser, "#silence", "refuses this page's token")
        # To "Basic" a headed browser opens a sign-in box, which holds the page's fetch.
        assert set(challenges) == {"Bearer"}
        top = "scrollTo(0, 9999); return [scrollY, silence.getBoundingClientRect().top]"
        scrolled, place = browser.execute_script(top)
        browser.set_window_size(1280, 1000)
    assert scrolled > 100 and place >= 0


def test_an_update_keeps_scroll_and_focus_and_says_what_it_holds_back(browser, monitor, tmp_path):
    many = {f"a_long_metric_name_{n}": n for n in range(20)}
    store(tmp_path, "dev", 400, many)
    with served(monitor) as server:
        browser.get(server.url)
        link = browser.execute_script(
            "const link = document.querySelector('#scores .links a'); link.focus();"
            "document.querySelector('#scores .scroll').scrollLeft = 150;"
            "getSelection().selectAllChildren(document.querySelector('figcaption'));"
            "return link.href"
        )
        store(tmp_path, "dev", 500, many | {"bleu": 0})
        shows(browser, "#scores td", "500")
        state = (
            "return [document.querySelector('#scores .scroll').scrollLeft,"
            " document.activeElement.href]"
        )
        assert browser.execute_script(state) == [150, link]
        sign = "return getComputedStyle(document.getElementById('charts'), '::after').content"
        assert "paused" in browser.execute_script(sign)
        browser.execute_script("getSelection().empty()")
        wait_for(lambda: browser.execute_script(sign) == "none", "the sign to go", 60)


def test_any_two_steps_can_be_compared(browser, monitor, tmp_path):
    for step in range(400, 420):
        store(tmp_path, "dev", step, {"bleu": 0.95})
    with served(monitor) as server:
        browser.get(server.url)
        browser.find_element(By.NAME, "before").send_keys("200")
        browser.find_element(By.NAME, "after").send_keys(" 300\n")
        shows(browser, "#comparison h2", "from step 200 to step 300")
        browser.find_element(By.ID, "search").send_keys(" one two three  ")
        assert texts(browser, "#found") == ["1 found"]


def test_on_a_phone_a_lone_chart_shows_its_axis_and_its_best_step(browser, monitor, tmp_path):
    for step, value in ((1, 0.9), (2, 0.1), (3, 0.2)):
        store(tmp_path / "lone", "dev", step, {"bleu": value})
    monitor.describe(output_dir=str(tmp_path / "lone"))
    with served(monitor) as server:
        browser.set_window_size(390, 800)
        browser.get(server.url)
        edges = browser.execute_script(
            "return [...document.querySelectorAll('.chart .best, .chart text')]"
            ".map(e => e.getBoundingClientRect()).filter(box => box.width)"
            ".map(box => [box.left, innerWidth - box.right])"
        )
        browser.set_window_size(1280, 1000)
    assert len(edges) > 5 and min(map(min, edges)) >= 0
