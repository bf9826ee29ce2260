"""Hosts as threads on loopback: how they find each other, agree, and notice a loss."""

import contextlib
import json
import queue
import socket
import struct
import threading
import types

import jax
import ml_dtypes
import numpy as np
import pytest

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import BadCheckpointError, BadInputError, DeviceError, DeviceLostError
from heartbeat.threads import in_daemon_thread
from predictor.backends import backend_for
from predictor.distributed import wire
from predictor.distributed.leader import GroupRuntime
from predictor.distributed.membership import Group
from predictor.distributed.replayer import Replayer
from predictor.distributed.settings import GroupSettings, group_settings, slice_settings
from predictor.distributed.task import Task
from predictor.engines.pjrt import devices
from predictor.engines.pjrt.runtime import runtimes, translated
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement
from predictor.generation.programs import Programs
from runner.preflight import topology
from runner.preflight.language import verdict_on
from tests.language.support import folder, made, model_at
from tests.processes import PATIENCE, decoder, free_port


def carried(frame, takes_records=True):
    one, other = socket.socketpair()
    with one, other:
        in_daemon_thread("send", lambda: wire.Link(one).send(frame))
        return wire.Link(other, takes_records).receive()


def member(port, count, index, timeout=PATIENCE):
    losses, settings = queue.Queue(), GroupSettings(f"127.0.0.1:{port}", count, index)
    group = Group(settings, HeartbeatSettings(0.02, timeout), threading.Event(), losses.put)
    group.losses = losses
    return group


def on_each(groups, work):
    return [in_daemon_thread("host", lambda group=group: work(group)) for group in groups]


@contextlib.contextmanager
def joined(count, timeout=PATIENCE):
    port = free_port()
    groups = [member(port, count, index, timeout) for index in range(count)]
    try:
        for future in on_each(groups, lambda group: group.join({}, PATIENCE)):
            future.result(PATIENCE)
        yield groups
    finally:
        for group in groups:
            cut_off(group)


def cut_off(group):
    group.ended.set()
    for link in group._links.values():
        link.close()


def test_values_arrive_as_they_were_sent():
    plain = [None, 1, -0.5, float("inf"), "naïve", (1, (2,)), {(1, 2): [True]}, np.dtype("f2")]
    assert carried(wire.encode(plain)) == plain
    arrays = [np.arange(1 << 16).reshape(4, -1).T, np.ones(3, ml_dtypes.bfloat16), np.int32(7)]
    arrays += [np.zeros((0, 2)), np.asarray(True)]
    for found, sent in zip(carried(wire.encode(arrays)), arrays, strict=True):
        assert (type(found), found.dtype, found.shape) == (type(sent), sent.dtype, sent.shape)
        assert np.array_equal(found, sent)


def test_every_family_arrives_with_the_same_programs():
    homes = made("families")[0], made("decoders", "case_decoders")[0]
    for config in (path for home in homes for path in home.glob("*/config.json")):
        model, backend = model_at(config.parent).architecture, backend_for("tpu", "bfloat16")
        programs = Programs(Placement(model, backend, ()), Capacity.of(model, backend, 4))
        found = carried(wire.encode(programs))
        assert found == programs and found.identity == programs.identity


@pytest.mark.parametrize(
    "arrays, body",
    [
        ([], {"record": ["subprocess", "Popen", {"args": "true"}]}),
        ([], {"record": ["predictor.files", "names_in", {"path": "."}]}),
        ([["O", [1]]], {"array": 0}),
        ([], {"pickle": ""}),
    ],
)
def test_a_message_holds_only_data(arrays, body):
    text = json.dumps([arrays, body]).encode()
    with pytest.raises(ValueError):
        carried([struct.pack("!I", len(text)), text])


def test_host_0_takes_no_records_and_no_function_is_sent():
    with pytest.raises(ValueError, match="may not hold"):
        carried(wire.encode(GroupSettings("a:1", 2, 0)), takes_records=False)
    assert not wire.can_send([len])


def test_a_task_succeeds_on_all_hosts_or_on_none():
    def work(group, failing):
        with Task(group, "load") as task:
            total = task.combine(group.settings.host_index, sum)
            if group.settings.host_index == failing:
                raise BadCheckpointError("it holds NaN")
            return task.combine(total)

    with joined(3) as groups:
        for failing in (2, 0):
            errors = [
                each.exception(PATIENCE)
                for each in on_each(groups, lambda g, f=failing: work(g, f))
            ]
            assert all(isinstance(error, BadCheckpointError) for error in errors)
            assert str(errors[1]) == f"on host {failing}, it holds NaN"
        results = [each.result(PATIENCE) for each in on_each(groups, lambda g: work(g, None))]
        assert results == [[3, 3, 3]] * 3


@pytest.mark.parametrize("gone", [0, 2])
def test_every_host_learns_of_one_that_has_gone(gone):
    with joined(3) as groups:
        groups[0].probe(PATIENCE)
        cut_off(groups[gone])
        for group in (*groups[:gone], *groups[gone + 1 :]):
            assert f"host {gone} has gone" in group.losses.get(timeout=PATIENCE)
            with pytest.raises(DeviceLostError):
                group.send("run", None)


def test_a_host_whose_devices_hang_is_given_up():
    with joined(2, timeout=2) as (leader, other):
        other.check = (thaw := threading.Event()).wait
        assert "host 1 has been silent" in leader.losses.get(timeout=PATIENCE)
        thaw.set()
        assert other.losses.get(timeout=PATIENCE)


def test_a_host_on_other_terms_is_refused_and_a_stranger_ignored():
    port = free_port()
    leader, wrong, right = member(port, 2, 0), member(port, 3, 1), member(port, 2, 1)
    waiting = in_daemon_thread("leader", lambda: leader.join({}, PATIENCE))
    with pytest.raises(BadInputError, match=r"--num_hosts is 3 at 127\.0\.0\.1, and 2 on host 0"):
        wrong.join({}, PATIENCE)
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    right.join({}, PATIENCE)
    waiting.result(PATIENCE)
    leader.probe(PATIENCE)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    for group in (leader, right):
        cut_off(group)


@pytest.mark.parametrize("index, message", [(0, "hosts 1, 2 did not join"), (1, "did not answer")])
def test_a_group_that_never_forms_says_who_is_missing(index, message):
    with pytest.raises(DeviceLostError, match=message):
        member(free_port(), 3, index).join({}, 0.3)


@contextlib.contextmanager
def mirrored():
    """Both hosts take one device for their own, and so each computes everything."""
    local = runtimes("cpu", 1, 1)[0]
    with joined(2) as groups:
        started = in_daemon_thread("replayer", (replayer := Replayer(groups[1], local)).start)
        runtime = GroupRuntime(groups[0], "cpu", local.devices, True)
        started.result(PATIENCE)
        model, backend = model_at(folder("qwen2")).architecture, backend_for("cpu", "float32")
        programs = Programs(
            Placement(model, backend, local.devices), Capacity.of(model, backend, 1, 1)
        )
        yield types.SimpleNamespace(
            groups=groups, runtime=runtime, replayer=replayer, programs=programs
        )


def copy_program(both, name=None):
    program, key = dict(both.programs.all())["copy",], ("copy",)
    name = name or repr((both.programs.identity, key))
    return both.runtime.compile_jax(name, program.lower, program.options, (both.programs, key))


def new_cache(both):
    place, random = both.programs.placement, np.random.default_rng(0)
    specs = place.all_cache_specs(both.programs.capacity.blocks)
    return jax.tree.map(
        lambda s: both.runtime.place(random.random(s.shape, "f"), s.sharding), specs
    )


def test_another_host_holds_the_arrays_that_host_0_holds_and_no_others():
    with mirrored() as both:
        copy, cache = copy_program(both), new_cache(both)
        for blocks in ([0, 1], [2, 0], [1, 3]):
            cache = copy(cache, np.array(blocks, np.int32))
        both.runtime.place_weights(
            both.programs.placement, both.programs.placement.model.random_weights()
        )
        both.runtime.place_weights(types.SimpleNamespace(put=lambda *_: None), [])
        arrays = [each for each in both.replayer._held.values() if isinstance(each, jax.Array)]
        for theirs, ours in zip(arrays, jax.tree.leaves(cache), strict=True):
            np.testing.assert_array_equal(theirs, ours)


def test_a_host_runs_no_step_on_other_inputs_than_host_0():
    with mirrored() as both:
        copy, send = copy_program(both), both.groups[0].send

        def send_other_blocks(channel, message, *to):
            if message[0] == "run":
                message[4] = [message[4][0][::-1]]
            send(channel, message, *to)

        both.groups[0].send = send_other_blocks
        copy(new_cache(both), np.array([0, 1], np.int32))
        assert "not those of host 0" in both.groups[0].losses.get(timeout=PATIENCE)


def test_hosts_with_different_programs_do_not_start():
    with mirrored() as both, pytest.raises(BadInputError, match="host 1 would run another program"):
        copy_program(both, name="of another release")


def never(name):
    raise AssertionError(f"it asked for {name}")


def test_a_slice_says_who_its_hosts_are():
    gke = {"TPU_WORKER_HOSTNAMES": "job-0.hosts,job-1.hosts", "TPU_WORKER_ID": "1"}
    assert slice_settings(gke, never) == GroupSettings("job-0.hosts:8482", 2, 1)
    assert slice_settings({"TPU_WORKER_HOSTNAMES": "localhost"}, never) is None
    assert slice_settings({"TPU_SKIP_MDS_QUERY": "true"}, never) is None
    for endpoints in ("a:0:192.0.2.1,b:1:192.0.2.2", "192.0.2.1,192.0.2.2"):
        attributes = {"worker-network-endpoints": endpoints, "agent-worker-number": "0"}
        assert slice_settings({}, attributes.get) == GroupSettings("192.0.2.1:8482", 2, 0)
    assert slice_settings({}, lambda name: "") is None
    with pytest.raises(BadInputError, match="does not say which one"):
        slice_settings({"TPU_WORKER_HOSTNAMES": "a,b"}, never)


def test_flags_come_before_what_a_slice_says():
    of_slice = GroupSettings("a:8482", 4, 2)
    assert group_settings("", None, None, lambda: of_slice) == of_slice
    assert group_settings("b:7", None, None, lambda: of_slice) == GroupSettings("b:7", 4, 2)
    assert group_settings("[::1]:7", 2, 0, never).address == ("::1", 7)
    assert group_settings("", 1, None, never) is group_settings("", None, None, dict) is None


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--coordinator=localhost:7 --num_hosts=2", "go together"),
        ("--coordinator=localhost --num_hosts=2 --host_index=0", "--coordinator is HOST:PORT"),
        ("--coordinator=localhost:7 --num_hosts=2 --host_index=2", "--host_index is from 0 to 1"),
        ("--coordinator=localhost:7 --num_hosts=2 --host_index=0 --scorer=a:b", "its own model"),
        ("--coordinator=localhost:7 --num_hosts=2 --host_index=0 --xla", "not with --xla"),
    ],
)
def test_a_mistake_in_the_flags_is_named(tmp_path, flags, message):
    done = decoder(f"--ckpt_dir={tmp_path}", "--device=cpu", *flags.split())
    assert done.returncode == 2 and message in done.stderr


def test_host_0_does_not_listen_on_every_address():
    group = Group(GroupSettings("0.0.0.0:7", 2, 0), HeartbeatSettings(), threading.Event(), print)
    with pytest.raises(BadInputError, match="one address of host 0"):
        group.join({}, PATIENCE)


@pytest.mark.skipif(not devices.libtpu_problem(), reason="with libtpu there is no estimate")
def test_preflight_splits_a_model_over_all_the_hosts_of_a_slice(tmp_path):
    config = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
    config |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    config |= {"vocab_size": 128256, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = model_at(tmp_path)
    one, four = (
        verdict_on("70B", model, topology.parse(name), model.options.language, None)
        for name in ("v5e:2x4", "v5e:4x4")
    )
    assert (one.hosts, one.fits, four.hosts, four.fits) == (1, False, 4, True)
    assert "16 used of 16, on 4 hosts" in four.as_text()
    # Each of the eight KV heads is on two chips.
    assert four.weight_bytes == pytest.approx(2 * (70.55e9 + 80 * 2 * 1024 * 8192) / 16, rel=1e-3)


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_a_collective_that_fails_is_no_fault_of_the_checkpoint(kind):
    with pytest.raises(DeviceError), translated():
        raise kind("UNKNOWN: Gloo all-reduce failed: Connection closed by peer")
    with pytest.raises(ValueError, match="of ours"), translated():
        raise ValueError("a mistake of ours")
