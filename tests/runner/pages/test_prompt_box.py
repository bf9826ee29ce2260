"""The status page of a language model's server, in a real browser."""

import http.server
import shutil
import socketserver

from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from heartbeat.monitor import ModelState, Monitor
from heartbeat.threads import in_daemon_thread
from runner.pages.status import StatusPage
from runner.serve.api.openai.response import ChoicesResponse
from tests.language.support import SMALL, checkpoint, client_of
from tests.language.templates import with_template
from tests.processes import wait_for
from tests.runner.pages.browser import complaints, texts
from tests.runner.serve.exports import entry, write_config
from tests.runner.serve.servers import serving, serving_process


def send(browser, text=""):
    browser.find_element(By.ID, "prompt").send_keys(text)
    browser.find_element(By.ID, "send").click()
    return wait_for(lambda: texts(browser, "#pace")[0])


def test_a_prompt_is_answered_and_the_tiles_count_it(browser, tmp_path):
    (tmp_path / "token").write_text("sesame")
    flags = f"--output_dir={tmp_path}", f"--token_file={tmp_path}/token", "--metrics_port=0"
    with serving_process(f"--ckpt_dir={checkpoint(240)}", *SMALL, *flags) as server:
        browser.get(server.url.replace("//", "//any:sesame@"))
        assert browser.find_element(By.NAME, "token").is_displayed()
        assert "bearer token" in send(browser, "say sky")
        complaints(browser)
        browser.find_element(By.NAME, "token").send_keys("sesame")
        assert "from step-240" in send(browser)
        asked = {"messages": [{"role": "user", "content": "say sky"}], "max_tokens": 64}
        right = client_of(server, "sesame").chat.completions.create(
            model="default", temperature=0, **asked
        )
        assert texts(browser, "#answer") == [" ".join(right.choices[0].message.content.split())]
        made = f"Tokens{2 * right.usage.completion_tokens}made"
        wait_for(lambda: made in texts(browser, "#language")[0], made, 30)
        assert browser.find_element(By.ID, "prompt").get_property("value") == "say sky"
        assert texts(browser, "#health") == ["Healthy"]
        assert not complaints(browser)

        browser.get(server.process.url.replace("//", "//any:sesame@"))
        assert f"Prompts go to {server.url}" in send(browser, "say sky")


def test_reasoning_is_shown(browser, tmp_path):
    path = with_template("hermes", tmp_path / "model", has_tags=False)
    (path / "chat_template.jinja").write_text("{# </think> #}{{ messages[0].content }}<think>")
    with serving(f"--ckpt_dir={path}", *SMALL) as server:
        server.monitor.describe(job="serve")
        browser.get(server.url)
        wait_for(lambda: texts(browser, "#model option"))
        send(browser, "a")
        assert texts(browser, "#answer")[0].startswith("<think> ")


def test_the_models_of_a_config_are_shown_tried_and_stopped(browser, tmp_path, monkeypatch):
    runs = {name: tmp_path / name for name in ("early", "late", "empty")}
    for run in runs.values():
        run.mkdir()
    shutil.copytree(checkpoint(80), runs["early"] / "checkpoint-80")
    shutil.copytree(checkpoint(240), runs["late"] / "checkpoint-240")
    config = write_config(tmp_path / "config", *(entry(*each) for each in runs.items()))
    with serving(f"--model_config_file={config}", *SMALL) as server:
        server.monitor.describe(job="serve")
        browser.get(server.url)
        wait_for(lambda: texts(browser, "#health.bad") == ["1 of 3 models not ready"])
        assert texts(browser, "#model option") == [
            "early, as a chat message",
            "late, as a chat message",
        ]
        assert not browser.find_element(By.NAME, "token").is_displayed()
        Select(browser.find_element(By.ID, "model")).select_by_value("late")
        whole = send(browser, "say sky")
        assert "from step-240" in whole and "Cut short" not in whole
        browser.find_element(By.NAME, "max_tokens").clear()
        browser.find_element(By.NAME, "max_tokens").send_keys("1")
        assert send(browser).startswith("Cut short at the most tokens. 1 token")

        # With nothing to send, a request stays under way for as long as its caller does.
        monkeypatch.setattr(ChoicesResponse, "events", lambda self: b"")
        browser.find_element(By.ID, "send").click()
        wait_for(server.calls)
        browser.find_element(By.ID, "prompt").clear()
        assert send(browser) == "Stopped."
        wait_for(lambda: server.metric("request_latency_seconds_count", status="CANCELLED"))
        wait_for(lambda: "Failed requests0of 3" in texts(browser, "#tiles")[0])


def test_an_answer_whose_server_dies_says_so(browser):
    monitor = Monitor()
    monitor.describe(job="serve")
    monitor.set_model("default", ModelState("/run", 1, prompts="text"))

    class Dying(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(StatusPage(monitor).pages["/"]({}).body, "text/html", 0)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(b'data: {"choices": [{"text": "blue"}]}\n\n', "text/event-stream", 100)

        def answer(self, body, kind, missing):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body) + missing))
            self.end_headers()
            self.wfile.write(body)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Dying) as server:
        server.daemon_threads = True
        in_daemon_thread("server", server.serve_forever)
        browser.get(f"http://127.0.0.1:{server.server_address[1]}")
        assert send(browser, "sky") == "The answer was cut short, because the connection ended."
        server.shutdown()
