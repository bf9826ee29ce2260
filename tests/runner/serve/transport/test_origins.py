"""Which hosts and web sites may use the HTTP ports."""

import contextlib
import socket

import pytest

from heartbeat.endpoints import Endpoints, EndpointServer, Reply
from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from heartbeat.origins import OriginPolicy
from tests.processes import get, wait_for
from tests.runner.pages.browser import chromium
from tests.runner.serve.servers import MODEL, new_run, serving

BODY = {"instances": [[1, 1]]}
BROWSER = {"user-agent": "Mozilla/5.0"}
LOOPBACK = OriginPolicy.for_port("127.0.0.1")
PROXIED = OriginPolicy.for_port("::1", ["A.example", "*.b.example"], ["https://ui.example/"])
OPEN = OriginPolicy.for_port("0.0.0.0")
LISTED = OriginPolicy.for_port("0.0.0.0", ["a.example"], has_token=True)
WITH_TOKEN = OriginPolicy.for_port("0.0.0.0", has_token=True)


def fetched(site, dest="empty", **more):
    return {"sec-fetch-site": site, "sec-fetch-dest": dest, **more}


@pytest.mark.parametrize(
    "policy, host, headers, flag",
    [
        (LOOPBACK, "", {}, None),
        (LOOPBACK, "LOCALHOST.:8501", {}, None),
        (LOOPBACK, "[::1]:8501", {}, None),
        (LOOPBACK, "10.0.0.7:9401", {}, None),
        (LOOPBACK, socket.gethostname(), BROWSER, None),
        (LOOPBACK, "a.example", {}, "hosts"),
        (LOOPBACK, "localhost.a.example", {}, "hosts"),
        (LOOPBACK, "127.0.0.1.a.example:8501", {}, "hosts"),
        (LOOPBACK, "localhost:1@a.example", {}, "hosts"),
        (LOOPBACK, "localhost:1", {"origin": "http://localhost:1"}, None),
        (LOOPBACK, "localhost:1", {"origin": "http://localhost:2"}, "origins"),
        (LOOPBACK, "", {"origin": "null"}, "origins"),
        (LOOPBACK, "localhost", fetched("same-origin", origin="https://a.example"), None),
        (LOOPBACK, "localhost", fetched("same-site"), "origins"),
        (LOOPBACK, "localhost", fetched("cross-site", "iframe"), "origins"),
        (LOOPBACK, "localhost", fetched("cross-site", "document"), None),
        (LOOPBACK, "localhost", fetched("cross-site", "document", origin="null"), "origins"),
        (PROXIED, "a.example:443", BROWSER, None),
        (PROXIED, "x.b.example", {}, None),
        (PROXIED, "xb.example", {}, "hosts"),
        (PROXIED, "a.example", fetched("cross-site", origin="https://ui.example"), None),
        (PROXIED, "a.example", fetched("cross-site", origin="http://ui.example"), "origins"),
        (OPEN, "decoder.default.svc:8501", {"user-agent": "Prometheus/2.42.0"}, None),
        (OPEN, "a.example", BROWSER, "hosts"),
        (OPEN, "a.example", {"origin": "http://a.example"}, "hosts"),
        (LISTED, "b.example", {}, "hosts"),
        (WITH_TOKEN, "a.example", BROWSER, None),
        (WITH_TOKEN, "a.example", {"origin": "http://b.example"}, "origins"),
    ],
)
def test_a_refusal_names_the_flag_that_would_allow_the_request(policy, host, headers, flag):
    sent = {name.encode(): value.encode() for name, value in {"host": host, **headers}.items()}
    refusal = policy.refusal(sent)
    assert (refusal and refusal.rpartition("--allowed_")[2]) == flag


@pytest.mark.parametrize(
    "hosts, origins", [(["a.example:80"], []), (["http://a"], []), ([], ["a.example"]), ([], ["*"])]
)
def test_an_entry_that_could_never_match_is_refused(hosts, origins):
    with pytest.raises(BadInputError, match="--allowed_"):
        OriginPolicy.for_port("127.0.0.1", hosts, origins)


def test_front_processes_keep_to_the_flags(tmp_path):
    flags = "--processes=2", "--allowed_hosts=proxy.example", "--rest_api_enable_cors_support"
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}", *flags) as server:
        assert server.post(BODY, headers={"Host": "proxy.example"})[0] == 200
        assert server.post(BODY, headers={"Host": "other.example"})[0] == 403
        assert get(server.url + "/metrics", {"Host": "other.example"})[0] == 403
        # CORS opens the API to other sites, and leaves the pages closed.
        origin = {"Origin": "https://other.example"}
        assert server.post(BODY, headers=origin)[0] == 200
        assert get(server.url + "/metrics", origin)[0] == 403


def test_in_a_browser_only_our_own_and_allowed_pages_reach_the_model(tmp_path):
    """The browser resolves every name to loopback, as it would after DNS rebinding."""
    blank = Endpoints(Monitor(), pages={"/": lambda _: Reply(b"a page")})
    site = EndpointServer(blank, "127.0.0.1", 0, OriginPolicy(("*.test",)))
    metrics = EndpointServer(Endpoints(Monitor()), "127.0.0.1", 0)
    post = """
        const [url, mode, done] = arguments;
        fetch(url, {method: "POST", mode, body: '{"instances": [[1, 1]]}'})
          .then(reply => done(reply.status), () => done("failed"));
    """

    def named(url, name):
        return url.replace("127.0.0.1", name)

    allowed = f"--allowed_origins={named(site.url, 'allowed.test')}"
    with (
        contextlib.closing(site),
        contextlib.closing(metrics),
        serving(f"--ckpt_dir={new_run(tmp_path, 1)}", allowed) as server,
        chromium(
            "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        ) as browser,
    ):
        predict = f"{server.url}{MODEL}:predict"

        def count(status):
            return server.metric("request_latency_seconds_count", status=status) or 0

        browser.get(named(site.url, "other.test"))
        for url in (predict, named(predict, "other.test")):
            browser.execute_async_script(post, url, "no-cors")
        assert (count("PERMISSION_DENIED"), count("OK")) == (2, 0)

        browser.execute_script("location = arguments[0]", server.url + "/readyz")
        wait_for(lambda: ">ok\n<" in browser.page_source, "a link from another site")
        assert browser.execute_async_script(post, predict, "cors") == 200
        browser.get(named(site.url, "allowed.test"))
        assert browser.execute_async_script(post, predict, "cors") == 200

        for url in (server.url, metrics.url):
            browser.get(named(url, "other.test") + "/metrics")
            assert "--allowed_hosts" in browser.page_source
