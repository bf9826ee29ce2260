"""Many models from a config: policies, labels, reloads, and each model's trouble kept its own."""

import contextlib
import shutil
import threading

import pytest
from grpc import StatusCode

from heartbeat.errors import BadInputError
from heartbeat.threads import in_daemon_thread
from runner.serve.config.reloads import ConfigReloader
from runner.serve.manager import managed_model
from runner.serve.transport.grpc import port
from tests.processes import PATIENCE, get, wait_for
from tests.runner.serve.exports import (
    available,
    config_text,
    entry,
    export,
    reload,
    specific,
    times,
    write_config,
)
from tests.runner.serve.servers import Gate, new_run, save, serving

POLL = "--model_config_file_poll_wait_seconds=0.05"
ALL = "model_version_policy { all {} }"
TWO = "model_version_policy { latest { num_versions: 2 } }"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Versions 1, 2 and 3, which multiply by their number. No test changes it."""
    base = tmp_path_factory.mktemp("models") / "base"
    for version in (1, 2, 3):
        export(base, version)
    return base


@contextlib.contextmanager
def configured(tmp_path, *entries, flags=()):
    config = write_config(tmp_path / "models.config", *entries)
    with serving(f"--model_config_file={config}", *flags) as server:
        server.config = config
        yield server


def test_each_policy_loads_its_versions_and_the_highest_answers(tmp_path, base):
    policies = {"one": "", "two": TWO, "all": ALL, "some": specific(1, 2, old=1, also=1, new=2)}
    with configured(tmp_path, *(entry(k, base, v) for k, v in policies.items())) as server:
        loaded = {name: available(server, name) for name in policies}
        assert loaded == {"one": [3], "two": [2, 3], "all": [1, 2, 3], "some": [1, 2]}
        assert [times(server, name) for name in policies] == [(3, 3)] * 3 + [(2, 2)]
        assert (
            times(server, "all", "/versions/1") == times(server, "some", "/labels/also") == (1, 1)
        )
        assert times(server, "one", "/versions/2") == times(server, "none") == 404
        assert times(server, "one", "/labels/latest") == 400
        assert server.metric("model_step", model="some") == 2
        assert server.metric("request_latency_seconds_count", subgraph="two/serving_default") == 1
        assert "also: 1" in get(server.url + "/")[1]


def test_versions_come_and_go_with_their_directories(tmp_path, base):
    own = shutil.copytree(base, tmp_path / "own")
    with configured(tmp_path, entry("all", own, ALL), entry("two", own, TWO)) as server:
        export(own, 4)
        wait_for(lambda: available(server, "all") == [1, 2, 3, 4])
        wait_for(lambda: available(server, "two") == [3, 4])
        for version in ("4", "1"):
            shutil.rmtree(own / version)
        wait_for(lambda: available(server, "all") == available(server, "two") == [2, 3])
        assert times(server, "all") == times(server, "two") == (3, 3)


def test_a_base_path_may_be_a_run_or_hold_keras_files(tmp_path, base):
    from tensorflow.python.eager import context

    with context.eager_mode():
        import keras

        ones = keras.layers.Dense(1, kernel_initializer="ones")
        (tmp_path / "numbered" / "7").mkdir(parents=True)
        keras.Sequential([keras.Input([2]), ones]).save(tmp_path / "numbered/7/model.keras")
    (tmp_path / "epochs").mkdir()
    shutil.copy(tmp_path / "numbered/7/model.keras", tmp_path / "epochs/epoch-5.keras")
    paths = {
        "run": new_run(tmp_path / "run", 1),
        "numbered": tmp_path / "numbered",
        "epochs": tmp_path / "epochs",
        "file": tmp_path / "epochs/epoch-5.keras",
    }
    with configured(tmp_path, *(entry(*each) for each in paths.items())) as server:
        answers = [times(server, name, x=[1, 1]) for name in paths]
        assert answers == [(1, [3, 3]), (7, [2]), (5, [2]), (5, [2])]
        save(paths["run"] / "train", 2)
        wait_for(lambda: times(server, "run", x=[1, 1]) == (2, [6, 6]))
    assert [each.name for each in (tmp_path / "numbered").iterdir()] == ["7"]


class Callers:
    """They ask without pause, and leaving the block fails on any error or wrong answer."""

    def __init__(self, server, *addresses):
        self._done, self.steps = threading.Event(), {each: set() for each in addresses}

        def call(address):
            with contextlib.closing(server.connect()) as connection:
                while not self._done.is_set():
                    step, answer = times(server, address, connection=connection)
                    assert step == answer
                    self.steps[address].add(step)

        self._threads = [in_daemon_thread("caller", lambda a=a: call(a)) for a in addresses]

    def await_step(self, address, step):
        wait_for(lambda: step in self.steps[address] or any(t.done() for t in self._threads))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._done.set()
        for thread in self._threads:
            thread.result(PATIENCE)


def test_the_file_is_edited_under_load_and_no_request_fails(tmp_path, base):
    moved = export(tmp_path / "moved", 9).parent
    first = entry("a", base, specific(1, stable=1)), entry("b", base), entry("gone", base)
    with (
        configured(tmp_path, *first, flags=[POLL]) as server,
        Callers(server, "a", "a/labels/stable", "b") as callers,
    ):
        callers.await_step("a/labels/stable", 1)
        second = entry("a", base, specific(2, stable=2)), entry("b", moved), entry("c", base, ALL)
        write_config(server.config, *second)
        for address, step in (("a", 2), ("a/labels/stable", 2), ("b", 9)):
            callers.await_step(address, step)
        assert times(server, "gone") == 404 and times(server, "c", "/versions/1") == (1, 1)
        wait_for(lambda: available(server, "a") == [2])
        wait_for(lambda: server.metric("config_reloads_total", outcome="applied") == 1)
        assert server.metric("model_step", model="gone") is None and server.is_ready()


def test_a_bad_config_changes_nothing_and_a_good_one_after_it_does(tmp_path, base):
    (broken := tmp_path / "broken" / "1").mkdir(parents=True)
    (broken / "saved_model.pb").write_bytes(b"no graph")
    good = entry("a", base, specific(1, stable=1))
    change = entry("a", base, specific(2, stable=2))
    bad = {
        "model_config_list {": "is not a ModelServerConfig",
        "": "has no model_config_list",
        config_text(change, change): "it is named twice",
        config_text(entry("a", "models/a")): "is not an absolute path",
        config_text(change.replace("tensorflow", "onnx")): "only tensorflow is served",
        config_text(change, entry("b", tmp_path / "typo")): "there is nothing at",
        config_text(change, entry("b", broken.parent)): "model 'b' cannot be loaded",
        config_text(entry("a", base, specific(2, stable=7))): "names version 7",
        config_text(entry("a", base, specific(7))): "would be left with no version",
    }
    with configured(tmp_path, good, flags=[POLL]) as server, Callers(server, "a") as callers:
        for text, reason in bad.items():
            server.config.write_text(text)
            wait_for(lambda r=reason: r in server.monitor.facts().get("refused_config", ""), reason)
            assert times(server, "a", "/labels/stable") == (1, 1) and times(server, "b") == 404
        assert "The new config is refused" in get(server.url + "/")[1]
        server.config.unlink()
        wait_for(lambda: "models.config" in server.monitor.facts()["refused_config"])
        assert callers.steps["a"] == {1} and server.metric("config_refused") == 1
        wait_for(lambda: available(server, "a") == [1])
        write_config(server.config, change)
        callers.await_step("a", 2)
        wait_for(lambda: server.metric("config_refused") == 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_write_it_is_read(tmp_path, base, encoding):
    text = f"# Models\r\nmodel_config_list: {{\r\n\r\n config: {{ name: 'é', base_path: '{base}/',"
    (tmp_path / "c").write_bytes(f"{text} model_type: TENSORFLOW }},\r\n}}".encode(encoding))
    with serving(f"--model_config_file={tmp_path}/c", "--model_base_path=/overridden") as server:
        assert times(server, "%C3%A9") == (3, 3)


def test_a_label_of_a_version_that_is_not_there_needs_the_flag_and_cannot_be_moved(tmp_path, base):
    early = entry("a", base, specific(1, 7, next=7))
    with (
        pytest.raises(BadInputError, match="names version 7"),
        configured(tmp_path, early) as server,
    ):
        server.ended.result(PATIENCE)
    flags = ["--allow_version_labels_for_unavailable_models"]
    with configured(tmp_path, early, flags=flags) as server:
        assert times(server, "a", "/labels/next") == 404
        call = reload(server.channel, config_text(entry("a", base, specific(1, 8, next=8))))
        assert call.code() == StatusCode.FAILED_PRECONDITION


def test_a_request_replaces_the_config_until_the_next_poll(tmp_path, base):
    with serving(f"--model_base_path={base}", "--model_name=a") as server:
        both = config_text(entry("a", base, specific(1)), entry("b", base))
        reply = reload(server.channel, both, names=["/tensorflow/serving/request_count"]).result()
        assert reply.status.error_code == 0 and reply.metric[0].int64_value_increase == 0
        assert [times(server, name) for name in "ab"] == [(1, 1), (3, 3)]
        for text in ("", "custom_model_config {}", config_text(entry("a/b", base))):
            assert reload(server.channel, text).code() == StatusCode.INVALID_ARGUMENT
        assert reload(server.channel, config_text(entry("b", base))).code() == StatusCode.OK
        assert [times(server, name) for name in "ab"] == [404, (3, 3)] and server.is_ready()
    with configured(tmp_path, entry("a", base), flags=[POLL]) as server:
        assert reload(server.channel, config_text(entry("a", base, ALL))).code() == StatusCode.OK
        wait_for(lambda: available(server, "a") == [3])


def test_from_another_machine_a_reload_needs_the_token(tmp_path, base, monkeypatch):
    peers = "ipv4:127.0.0.1:1", "ipv6:%5B::1%5D:1", "ipv6:[::ffff:127.0.0.1]:1", "unix:"
    assert all(map(port.is_local, peers))
    assert not any(map(port.is_local, ("ipv4:192.0.2.1:1", "ipv6:[2001:db8::1]:1", "")))
    monkeypatch.setattr(port, "is_local", lambda peer: False)
    text = config_text(entry("b", base))
    with configured(tmp_path, entry("a", base)) as server:
        assert reload(server.channel, text).code() == StatusCode.PERMISSION_DENIED
    monkeypatch.setenv("DECODER_TOKEN", "sesame")
    with configured(tmp_path, entry("a", base)) as server:
        assert reload(server.channel, text).code() == StatusCode.UNAUTHENTICATED
        token = [("authorization", "Bearer sesame")]
        assert reload(server.channel, text, metadata=token).code() == StatusCode.OK


def test_models_that_cannot_start_stop_no_other_and_join_when_mended(tmp_path, base, monkeypatch):
    monkeypatch.setattr(managed_model, "RETRY_SECONDS", 0.05)
    run = new_run(tmp_path / "run", 1)
    graph = run / "inference_graphs" / "inference.pb"
    content = graph.read_bytes()
    graph.write_bytes(b"no graph")
    entries = entry("good", base), entry("absent", tmp_path / "later"), entry("run", run)
    with configured(tmp_path, *entries) as server:
        assert [times(server, name) for name in ("good", "absent", "run")] == [(3, 3), 503, 503]
        assert "inference.pb" in get(server.url + "/")[1]
        graph.write_bytes(content)
        export(tmp_path / "later", 1)
        wait_for(lambda: times(server, "absent") == (1, 1))
        wait_for(lambda: times(server, "run", x=[1, 1]) == (1, [3, 3]))


def test_rejected_versions_of_two_models_count_apart(tmp_path):
    bases = [export(tmp_path / name, 1).parent for name in "ab"]
    for base in bases:
        export(base, 2, weight=float("nan"))
    with configured(tmp_path, *(entry(base.name, base) for base in bases)) as server:
        assert server.metric("checkpoints_rejected") == 2


def test_a_stuck_model_with_a_full_queue_hurts_no_other(tmp_path, base):
    gate = Gate()
    entries = entry("slow", new_run(tmp_path / "run", 1, graph=gate.build)), entry("quick", base)
    flags = "--max_enqueued_requests=2", "--noenable_batching"
    with configured(tmp_path, *entries, flags=flags) as server:
        gate.open.clear()
        try:
            callers = []
            for count in range(1, 7):
                callers.append(in_daemon_thread("caller", lambda: times(server, "slow", x=[1, 1])))
                wait_for(lambda c=count: server.calls() == c and len(gate.calls) >= min(c, 1))
                wait_for(lambda c=count: server.metric("batch_size_count") == min(c, 4))
            with contextlib.closing(server.connect()) as connection:
                assert times(server, "slow", x=[1, 1], connection=connection) == 503
                assert times(server, "quick", connection=connection) == (3, 3)
            assert server.is_ready()
            # A model that leaves the config still finishes its requests.
            assert reload(server.channel, config_text(entries[1])).code() == StatusCode.OK
        finally:
            gate.open.set()
        assert [caller.result(PATIENCE) for caller in callers] == [(1, [3, 3])] * 6


def test_models_that_leave_take_their_threads_along(tmp_path, base):
    with configured(tmp_path, entry("a", base)) as server:
        before = set(threading.enumerate())
        for name in "bcd":
            text = config_text(entry("a", base), entry(name, base, TWO))
            assert reload(server.channel, text).code() == StatusCode.OK
        reload(server.channel, config_text(entry("a", base)))
        ours = ("batch", "loader", "retiring")
        wait_for(lambda: not [t for t in set(threading.enumerate()) - before if t.name in ours])


def test_every_model_comes_back_after_the_device_was_lost(tmp_path, base):
    entries = entry("a", base, specific(1, 2, old=1)), entry("b", base)
    with configured(tmp_path, *entries, flags=["--file_system_poll_wait_seconds=0"]) as server:
        server.lose_the_device()
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="warm_up") == 6)
        wait_for(
            lambda: times(server, "a", "/labels/old") == (1, 1) and times(server, "b") == (3, 3)
        )
        assert server.metric("session_rebuilds_total") == 1 and server.is_ready()


def test_a_reload_that_comes_during_the_start_waits_for_it(base, monkeypatch):
    asked, run, request = threading.Event(), ConfigReloader.run, ConfigReloader.request
    monkeypatch.setattr(ConfigReloader, "run", lambda self: asked.wait(PATIENCE) and run(self))
    monkeypatch.setattr(ConfigReloader, "request", lambda *each: (request(*each), asked.set())[0])
    with serving(f"--model_base_path={base}", "--model_name=a") as server:
        assert reload(server.channel, config_text(entry("b", base))).result().status.error_code == 0
        assert available(server, "b")
