"""The metrics port, and the token that guards it."""

import contextlib
import http.client
import socket
import struct

import pytest
from absl.flags import FlagValues

from heartbeat.endpoints import Endpoints, EndpointServer
from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from runner.cli import options
from tests.processes import get, wait_for


def served(monitor=None, token=None, pages=None, port=0):
    endpoints = Endpoints(monitor or Monitor(), token, pages)
    return contextlib.closing(EndpointServer(endpoints, "127.0.0.1", port))


def test_probes_need_no_token_and_learn_no_reason_without_it():
    monitor = Monitor()
    with served(monitor, "s3cret") as server:
        monitor.health.set_hold("job", "restoring /data/run")
        assert get(f"{server.url}/healthz") == (200, "ok\n")
        assert get(f"{server.url}/readyz") == (503, "not ok\n")
        told = get(f"{server.url}/readyz", {"Authorization": "Bearer s3cret"})
        assert told == (503, "restoring /data/run\n")


def test_a_load_balancer_may_probe_with_head():
    with served() as server:
        client = http.client.HTTPConnection(*server.server_address, timeout=60)
        with contextlib.closing(client):
            client.request("HEAD", "/healthz")
            reply = client.getresponse()
            assert (reply.status, reply.headers["Content-Length"]) == (200, "3")


def test_a_page_that_fails_says_why():
    with served(pages={"/": lambda query: 1 / 0}) as server:
        assert get(server.url) == (500, "/ failed: ZeroDivisionError: division by zero\n")


def test_a_client_that_hangs_up_leaves_nothing_in_the_log(caplog, capfd):
    caplog.set_level("DEBUG", "heartbeat.endpoints")
    with served() as server:
        with socket.create_connection(server.server_address, 60) as client:
            client.sendall(b"GET /metr")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_for(lambda: "went away" in caplog.text, "the reset", 60)
        assert get(f"{server.url}/healthz")[0] == 200
    assert capfd.readouterr().err == ""


def test_a_port_is_refused_while_taken_and_can_be_taken_again_at_once():
    with served() as server:
        port = server.server_address[1]
        assert get(f"{server.url}/healthz")[0] == 200
        with pytest.raises(BadInputError, match=f"cannot listen on 127.0.0.1:{port}"):
            served(port=port)
    with served(port=port) as server:
        assert get(f"{server.url}/healthz")[0] == 200


def token(*arguments):
    flags = FlagValues()
    options.define_monitor_flags(flags)
    flags(["decoder", *arguments])
    return options.token(flags)


@pytest.mark.parametrize("content", [b"s3cret", b"s3cret\r\n", b"\xef\xbb\xbf s3cret\n\n"])
def test_a_token_file_is_read_as_editors_save_it(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert token(f"--token_file={tmp_path}/token") == "s3cret"


@pytest.mark.parametrize("text", ["two words", "two\nlines", "wörd"])
def test_a_token_that_no_client_could_send_is_refused(tmp_path, monkeypatch, text):
    (tmp_path / "token").write_text(text, "utf-8")
    monkeypatch.setenv(options.TOKEN_VARIABLE, text)
    with pytest.raises(BadInputError, match=r"--token_file .* one token"):
        token(f"--token_file={tmp_path}/token")
    with pytest.raises(BadInputError, match=r"\$DECODER_TOKEN .* one token"):
        token()


def test_an_empty_token_file_does_not_open_the_port(tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(BadInputError, match="one token"):
        token(f"--token_file={tmp_path}/token")
