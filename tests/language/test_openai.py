"""OpenAI's routes, through OpenAI's own client."""

import concurrent.futures
import contextlib
import json
import ssl
import subprocess

import grpc
import openai
import pytest

from runner.serve.api import json_body
from tests.language.support import ENDLESS, SMALL, checkpoint, client_of, folder, made
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.servers import request, serving, serving_process

MODEL = "checkpoint-240"
GREEDY = {"model": MODEL, "temperature": 0}


def say(word):
    return [{"role": "user", "content": f"say {word}"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pins = f"--output_dir={tmp_path_factory.mktemp('pins')}"
    with serving(f"--ckpt_dir={checkpoint(240)}", pins, *SMALL) as server:
        yield server


@pytest.fixture
def client(server):
    return client_of(server)


def test_chats_are_answered_as_transformers_answers_them(client):
    path, right = made("fine_tune")
    rows = map(json.loads, (path / "dev.jsonl").read_text().splitlines())

    def ask(row):
        asked = {"messages": row["messages"], "max_completion_tokens": 24, **GREEDY}
        return client.chat.completions.create(**asked).choices[0].message.content

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, rows)) == right["240"]["answers"]


def test_a_stream_adds_up_to_the_whole_answer(client):
    asked = {"model": MODEL, "messages": say("🙂"), "seed": 7, "n": 3, "max_tokens": 30}
    asked |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        with contextlib.suppress(openai.LengthFinishReasonError):
            stream.until_done()
        joined = stream.current_completion_snapshot
    assert joined.usage == whole.usage and whole.system_fingerprint == "step-240"
    for ours, one in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", one.finish_reason)
        assert ours.message.content == one.message.content
        spelt = b"".join(bytes(entry.bytes) for entry in one.logprobs.content)
        assert spelt.decode(errors="replace") == one.message.content
        assert {len(entry.top_logprobs) for entry in one.logprobs.content} == {2}


def test_choices_differ_and_a_seed_repeats_them(client):
    def texts(prompt, **options):
        done = client.completions.create(
            model=MODEL, prompt=prompt, temperature=2, **ENDLESS | {"max_tokens": 20}, **options
        )
        assert [choice.index for choice in done.choices] == list(range(len(done.choices)))
        return [choice.text for choice in done.choices]

    first = texts("sky", n=3, seed=1)
    assert len(set(first)) == 3 and texts(["sea", "sky"], n=3, seed=1)[3:] == first
    assert texts("sky", seed=2)[0] not in first and texts("sky") != texts("sky")


def test_echo_gives_the_prompts_logprobs():
    right = made("families")[1]["qwen2"]
    with serving(f"--ckpt_dir={folder('qwen2')}", *SMALL) as server:
        client = client_of(server)
        asked = {"model": "qwen2", "echo": True, "logprobs": 1, "temperature": 0}
        (found,) = client.completions.create(**asked, prompt=[right["ids"]], max_tokens=0).choices
        chunks = list(
            client.completions.create(**asked, prompt="red 東", max_tokens=3, stream=True)
        )
        assert [model.id for model in client.models.list()] == ["qwen2"]
    assert not list(folder("qwen2").glob("serve_pins"))
    assert found.logprobs.token_logprobs == [
        None,
        *(pytest.approx(p, abs=2e-4) for p in right["logprobs"]),
    ]
    best = [max(each.values()) for each in found.logprobs.top_logprobs[1:]]
    assert best == pytest.approx([each[0] for each in right["best"]], abs=2e-4)
    text, first = "".join(each.choices[0].text for each in chunks), chunks[0].choices[0].logprobs
    assert text.startswith("red 東") and text.count("東") == 1
    at = first.tokens.index("bytes:\\xe6")
    assert first.tokens[at + 1 : at + 3] == ["bytes:\\x9d", "bytes:\\xb1"]
    assert first.text_offset[at : at + 4] == [4, 4, 4, 5]


def test_a_stop_string_is_not_shown_and_usage_counts_the_tokens(client):
    asked = {"prompt": "sea" * 70, **GREEDY, **ENDLESS, "max_tokens": 30}
    whole = client.completions.create(**asked)
    stop = whole.choices[0].text[4:9]
    chunks = list(
        client.completions.create(
            **asked, stop=[stop], stream=True, stream_options={"include_usage": True}
        )
    )
    assert (
        "".join(c.choices[0].text for c in chunks[:-1]) == whole.choices[0].text.partition(stop)[0]
    )
    assert (whole.choices[0].finish_reason, chunks[-2].choices[0].finish_reason) == (
        "length",
        "stop",
    )
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 30
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize(
    "route, fields, param",
    [
        ("chat/", {"tools": [{"type": "function"}]}, "tools"),
        ("chat/", {"response_format": {"type": "yaml"}}, "response_format"),
        ("chat/", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/", {"echo": True}, "echo"),
        ("chat/", {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ("chat/", {"messages": []}, "messages"),
        ("chat/", {"messages": [{"role": "tool", "content": "a"}]}, "messages"),
        ("chat/", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ("chat/", {"messages": [{"role": "user", "content": "a", "audio": "b"}]}, "messages"),
        ("", {"suffix": "end"}, "suffix"),
        ("", {"best_of": 3}, "best_of"),
        ("", {"temprature": 0}, "temprature"),
        ("", {"temperature": "0"}, "temperature"),
        ("", {"temperature": 2.5}, "temperature"),
        ("", {"top_p": float("nan")}, "top_p"),
        ("", {"n": 0}, "n"),
        ("", {"n": True}, "n"),
        ("", {"logprobs": 21}, "logprobs"),
        ("", {"max_tokens": -1}, "max_tokens"),
        ("", {"stop": [""]}, "stop"),
        ("", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("", {"prompt": [1, "a"]}, "prompt"),
        ("", {"prompt": None}, "prompt"),
        ("", {"prompt": [2**63]}, "prompt"),
        ("", {"stream_options": {"include_usage": True}}, "stream_options"),
        ("", {"stream": True, "stream_options": {"other": 1}}, "stream_options.other"),
        ("", {"prompt": [2**30]}, None),
        ("", {"logit_bias": {"320": 1}}, None),
    ],
)
def test_what_is_not_honoured_is_a_400_that_names_it(server, route, fields, param):
    usual = {"messages": say("sea")} if route else {"prompt": "sea"}
    status, reply, _ = server.post(usual | fields, f"/v1/{route}completions")
    error = reply["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_a_large_body_is_read_by_another_process_with_the_same_results(server, monkeypatch):
    def post(fields, route="", spaces=200_000):
        body = json.dumps(fields | {"temperature": 0, "max_tokens": 9}).encode() + b" " * spaces
        status, reply, _ = server.post(body, f"/v1/{route}completions")
        return status, reply.get("error") or reply["choices"]

    cases = [
        ({"messages": say("sea")}, "chat/"),
        ({"prompt": [[5, 6, 7], "sky"], "echo": True, "logit_bias": {"9": 100}},),
        ({"prompt": "a", "best_of": 3},),
        ({"prompt": [5] * 600},),
    ]
    right = [post(*each, spaces=0) for each in cases]
    assert [status for status, _ in right] == [200, 200, 400, 400]
    monkeypatch.setattr(json_body, "loads", None)
    assert [post(*each) for each in cases] == right
    assert (right[2][1]["param"], right[3][1]["code"]) == ("best_of", "context_length_exceeded")


def test_a_prefix_is_reused_only_by_requests_that_name_the_same_caller(server):
    def cached(**caller):
        asked = {"prompt": list(range(40, 100)), "max_tokens": 1, **caller}
        usage = server.post(asked, "/v1/completions")[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    callers = [{name: "ab"} for name in ("user", "safety_identifier", "cache_salt")]
    for caller in ({}, *callers, {"user": "a", "safety_identifier": "b"}):
        assert cached(**caller) == 0
        assert cached(**caller) >= 32


@pytest.mark.parametrize("beside", ["1", "NaN"])
@pytest.mark.parametrize("field", [r'"\ud800": 1', r'"user": "\uDC00"', r'"stop": ["\ud800"]'])
def test_a_lone_surrogate_is_a_400_with_either_json_parser(server, field, beside):
    body = f'{{"prompt": "a", {field}, "top_p": {beside}}}'.encode()
    status, reply, _ = server.post(body, "/v1/completions")
    assert status == 400 and "not valid JSON" in reply["error"]["message"]


def test_what_asks_for_nothing_is_accepted(server, client):
    reply = client.chat.completions.create(messages=say("sea"), **GREEDY).choices[0].message
    fields = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None}
    parts = {"role": "user", "content": [{"type": "text", "text": "say sky"}]}
    messages = [{"role": "developer", "content": "a"}, *say("sea"), reply.model_dump(), parts]
    assert (
        server.post(fields | {"messages": messages, "max_tokens": 2}, "/v1/chat/completions")[0]
        == 200
    )


def test_the_clients_own_errors_are_raised(server, client):
    with pytest.raises(openai.NotFoundError, match=MODEL) as unknown:
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as long:
        client.completions.create(model=MODEL, prompt="a", max_tokens=512, stream=True)
    with pytest.raises(openai.BadRequestError, match="system goes first"):
        client.chat.completions.create(
            model=MODEL, messages=[*say("a"), {"role": "system", "content": "b"}]
        )
    assert (unknown.value.code, long.value.code) == ("model_not_found", "context_length_exceeded")
    assert server.post(b"{", "/v1/completions")[0] == server.get("/v1/completions")[0] == 400
    assert server.states()[240]["state"] == "AVAILABLE"


@pytest.mark.parametrize("streams", [False, True])
def test_a_caller_who_leaves_is_not_generated_for(server, gate, streams):
    def cancelled():
        return server.metric("request_latency_seconds_count", status="CANCELLED") or 0

    before, made_before = cancelled(), server.metric("tokens_total", kind="generated") or 0
    body = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": streams}
    gate.clear()
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_for(lambda: server.metric("streams", state="running") == 1)
        gate.passes.release()
        wait_for(lambda: (server.metric("tokens_total", kind="generated") or 0) > made_before)
    wait_for(lambda: cancelled() > before)
    gate.set()
    wait_for(lambda: server.metric("streams", state="running") == 0)
    assert server.metric("tokens_total", kind="generated") <= made_before + 1 + 8
    assert server.metric("cache_blocks", state="used") == 0


def test_a_failure_within_a_stream_reaches_the_client(client, gate):
    gate.clear()
    gate.passes.release()
    stream = client.completions.create(
        model=MODEL, prompt="a", stream=True, presence_penalty=1, **ENDLESS
    )
    next(stream)
    gate.error = RuntimeError("a secret")
    gate.set()
    with pytest.raises(openai.APIError, match=r"internal error \(RuntimeError\)"):
        list(stream)
    gate.error = None
    assert client.completions.create(prompt="a", **GREEDY).choices


def test_when_it_is_full_requests_wait_and_then_are_refused(gate):
    limits = "--max_enqueued_requests=1", "--rest_api_timeout_in_ms=1500"
    with (
        serving(f"--ckpt_dir={folder('qwen2')}", *SMALL, *limits) as server,
        concurrent.futures.ThreadPoolExecutor(2) as pool,
    ):

        def ask(**options):
            return client_of(server).completions.create(model="qwen2", prompt="a", **options)

        gate.clear()
        running = pool.submit(ask, n=4)
        wait_for(lambda: server.metric("streams", state="running") == 4)
        with pytest.raises(openai.InternalServerError, match="the queue is full"):
            ask(n=2)
        with pytest.raises(openai.RateLimitError, match="waited for a place"):
            ask(stream=True)
        server.stop.set()
        wait_for(lambda: not server.is_ready())
        gate.set()
        assert len(running.result(PATIENCE).choices) == 4


def test_the_command_needs_the_token_and_tls_and_imports_no_tensorflow(tmp_path):
    cert, key, secret = (tmp_path / name for name in ("cert", "key", "token"))
    secret.write_text("sesame")
    making = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*making.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = f"--tls_cert_file={cert}", f"--tls_key_file={key}", f"--token_file={secret}"
    with serving_process(
        f"--ckpt_dir={checkpoint(240)}", f"--output_dir={tmp_path}", *SMALL, *flags
    ) as server:
        trusting = {
            "http_client": openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=cert))
        }
        with pytest.raises(openai.AuthenticationError) as refused:
            client_of(server, "other", **trusting).models.list()
        assert refused.value.code == "invalid_api_key"
        client = client_of(server, "sesame", **trusting)
        assert (
            client.chat.completions.create(messages=say("sea"), **GREEDY).choices[0].message.content
        )
        server.channel = grpc.secure_channel(
            server.address, grpc.ssl_channel_credentials(cert.read_bytes())
        )
        with server.channel, pytest.raises(grpc.RpcError, match="use KServe's"):
            server.stub.Predict(request(), PATIENCE, [("authorization", "Bearer sesame")])
        with open(f"/proc/{server.process.popen.pid}/maps") as maps:
            mapped = maps.read()
        assert "jaxlib" in mapped and "tensorflow" not in mapped
        assert server.process.stop() == 0
