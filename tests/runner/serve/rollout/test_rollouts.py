"""--canary and --shadow: a new version proves itself on real requests, or is rolled back."""

import collections
import itertools
import os
import random
import shutil

import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from runner.serve.rollout.trial import Rollout
from runner.serve.settings import RolloutSettings
from tests.processes import get, wait_for
from tests.runner.serve.exports import (
    available,
    config_text,
    entry,
    export,
    fails_on_a_tenth,
    reload,
    specific,
    times,
)
from tests.runner.serve.servers import new_run, save, serving

# So that the machine's own speed decides nothing.
BRIEF = "--rollout_requests=40", "--rollout_seconds=0", "--rollout_slowdown=1e6"


@pytest.fixture
def base(tmp_path):
    return export(tmp_path / "base", 1).parent


def trying(base, *flags):
    return serving(f"--model_base_path={base}", f"--output_dir={base.parent}/out", *BRIEF, *flags)


def state_is(server, state, reason=""):
    return server.monitor.registry.get_sample_value(
        "decoder_rollout", {"model": "default", "state": state, "reason": reason}
    )


def ask_until(server, *state):
    """How often each step answered. No request may fail."""
    steps, numbers = collections.Counter(), random.Random(0)

    def has_ended():
        for _ in range(10):
            step, _ = times(server, "default", x=numbers.randrange(1000))
            steps[step] += 1
        return state_is(server, *state)

    wait_for(has_ended, str(state))
    return steps


def test_a_canary_that_fails_on_a_tenth_is_rolled_back_and_stays_so(base):
    flags = "--canary=0.25", "--rollout_requests=200"
    with trying(base, *flags) as server:
        assert times(server, "default", x=7) == (1, 7)
        export(base, 2, change=fails_on_a_tenth)
        wait_for(lambda: state_is(server, "on trial"))
        assert ask_until(server, "rolled back", "errors")[2] > 0
        assert "rolled back: it failed on 3 of" in server.rejection(2)
        page = get(server.url + "/")[1]
        assert "default: rolled back" in page and "it ends in 7" in page and "(100%)" in page
        assert server.metric("rollouts_total", state="rolled back", reason="errors") == 1
        assert server.metric("rollout_requests_total", outcome="only new failed") == 3
    with trying(base, *flags) as server:
        assert available(server, "default") == [1] and "rolled back" in server.rejection(2)
        shutil.rmtree(base / "2")
        export(base, 2)
        wait_for(lambda: state_is(server, "on trial"))


def test_neither_a_restart_nor_a_lost_device_ends_a_trial(base):
    def assert_on_trial(server):
        wait_for(lambda: available(server, "default") == [1, 2] and state_is(server, "on trial"))
        assert server.metric("served_step") == 1 and times(server, "default", x=7) == (1, 7)

    with trying(base, "--canary=0.25") as server:
        export(base, 2, change=fails_on_a_tenth)
        assert_on_trial(server)
    with trying(base, "--canary=0.25", "--rollout_requests=200") as server:
        assert_on_trial(server)
        loads = server.metric("phase_duration_seconds_count", phase="restore")
        server.lose_the_device()
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="restore") > loads + 1)
        assert_on_trial(server)
        ask_until(server, "rolled back", "errors")


def test_a_version_that_arrived_between_two_starts_is_tried_and_then_starts_first(base):
    with trying(base, "--shadow"):
        pass
    export(base, 2)
    with trying(base, "--shadow", "--file_system_poll_wait_seconds=0") as server:
        assert times(server, "default")[0] == 1
        ask_until(server, "promoted")
        server.await_step(2)
    with trying(base, "--shadow") as server:
        assert available(server, "default") == [2]


def test_a_resumed_trainers_lower_step_has_its_trial(tmp_path):
    run = new_run(tmp_path / "run", 1, 4)
    for path in (run / "train").iterdir():
        os.utime(path, (1e9, 1e9))
    with serving(f"--ckpt_dir={run}", f"--output_dir={tmp_path}", "--shadow", *BRIEF) as server:
        save(run / "train", 2)
        wait_for(lambda: state_is(server, "on trial"))
        assert server.ask() == (4, 4)
        wait_for(lambda: server.ask() == (2, 2))
        assert server.metric("checkpoint_lag_steps") == 0


def test_a_sound_canary_gets_its_share_and_is_promoted_despite_bad_requests(base):
    with trying(base, "--canary=0.5") as server:
        export(base, 2, weight=1)
        wait_for(lambda: state_is(server, "on trial"))
        assert sorted(times(server, "default")[0] for _ in range(10)) == [1] * 5 + [2] * 5
        assert {times(server, "default", "/versions/1") for _ in range(4)} == {(1, 1)}
        assert {times(server, "default", x="text") for _ in range(20)} == {400}
        ask_until(server, "promoted")
        wait_for(lambda: available(server, "default") == [2])
        assert "answers differ in 0 of" in get(server.url + "/")[1]
        shutil.rmtree(base / "2")
        wait_for(lambda: available(server, "default") == [1], "going back with no trial")


@pytest.mark.parametrize(
    "change, state",
    [
        (lambda x, y: y, ("promoted", "")),
        (lambda x, y: tf.sqrt(y - 1000), ("rolled back", "errors")),
        (lambda x, y: tf.reduce_sum(y), ("rolled back", "errors")),
    ],
    ids=["sound", "NaN", "another shape"],
)
def test_a_shadow_answers_nobody(base, change, state):
    with trying(base, "--shadow") as server:
        export(base, 2, change=change)
        wait_for(lambda: state_is(server, "on trial"))
        assert {times(server, "default", x=600 + x) for x in range(20)} == {
            (1, 600 + x) for x in range(20)
        }
        ask_until(server, *state)
        assert times(server, "default")[0] == (1 if state[1] else 2)


def test_a_trial_that_has_begun_ends_before_a_newer_version_gets_one(base):
    with trying(base, "--shadow") as server:
        export(base, 2)
        wait_for(lambda: available(server, "default") == [1, 2])
        export(base, 3)
        wait_for(lambda: available(server, "default") == [1, 3], "an untried one to give way")
        times(server, "default")
        wait_for(lambda: server.metric("rollout_requests_total"))
        export(base, 4)
        wait_for(lambda: times(server, "default")[0] == 3)
        wait_for(lambda: times(server, "default")[0] == 4)


def test_a_request_that_changes_state_runs_once(tmp_path):
    def counting(x, y):
        count = tf1.get_local_variable("count", initializer=0.0, use_resource=True)
        tf1.add_to_collection(tf1.GraphKeys.TABLE_INITIALIZERS, count.initializer)
        tf1.add_to_collection("saved_model_main_op", count.initializer)
        return x * 0 + count.assign_add(1.0)

    base = export(tmp_path / "base", 1, change=counting).parent
    with trying(base, "--canary=0.5") as server:
        export(base, 2, change=counting)
        wait_for(lambda: state_is(server, "on trial"))
        answers = [times(server, "default") for _ in range(6)]
        assert sorted(answers) == [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (2, 3)]
        ask_until(server, "promoted")


def test_a_version_that_a_config_adds_is_tried_too(base):
    with trying(base, "--canary=1", "--file_system_poll_wait_seconds=0") as server:
        export(base, 2, change=fails_on_a_tenth)
        reload(server.channel, config_text(entry("default", base, specific(1, 2)))).result()
        ask_until(server, "rolled back", "errors")
        assert times(server, "default") == (1, 1) and times(server, "default", "/versions/2") == (
            2,
            2,
        )


def verdict_on(pairs, **settings):
    rollout = Rollout(
        None, RolloutSettings(0.1, **{"seconds": 0, **settings}), lambda outcome: None
    )
    for old, new in itertools.takewhile(lambda _: rollout.is_open, pairs):
        rollout.note(old, new)
    verdict = rollout.current_verdict()
    return verdict and verdict.cause, rollout.counts.requests


def test_the_verdict_goes_by_errors_and_latency():
    even, failed = (0.01, 0.01), (0.01, None)
    assert verdict_on([even] * 199) == (None, 199)
    assert verdict_on([even] * 300) == ("", 200)
    assert verdict_on([even] * 300, seconds=1e6) == (None, 300)
    assert verdict_on([failed] * 2 + [even] * 300) == ("", 200)
    assert verdict_on(([even] * 9 + [failed]) * 30) == ("errors", 30)
    assert verdict_on([(None, None)] * 300) == (None, 0)
    assert verdict_on([(None, 0.01), failed, failed, (None, 0.01), even] * 60) == ("", 200)
    assert verdict_on([(0.01, 0.03)] * 300) == ("latency", 30)
    assert verdict_on([(0.001, 0.004)] * 300) == ("", 200)
    assert verdict_on(([even] * 9 + [(0.01, 1)]) * 30) == ("latency", 200)


def verdicts_alone(canary, answer):
    """The causes, over seeds, where no request runs twice. `answer` gives a size and seconds."""
    causes = set()
    for seed in range(20):
        numbers = random.Random(seed)
        settings = RolloutSettings(canary, seconds=0)
        rollout = Rollout(None, settings, lambda outcome: None, numbers.random)
        for turn in range(20_000):
            if not rollout.is_open:
                break
            is_new = rollout.routes_to_candidate()
            rollout.note_alone(is_new, *answer(turn, is_new, numbers))
        causes.add(rollout.current_verdict().cause)
    return causes


def of_tokens(count, slowdown=1):
    return [count], 0.01 * count * slowdown


@pytest.mark.parametrize("canary", [0.1, 0.5])
@pytest.mark.parametrize(
    "answer, cause",
    [
        (lambda turn, is_new, _: of_tokens(12 if turn % 2 else 1), ""),
        (lambda turn, is_new, numbers: of_tokens(500 if numbers.random() < 0.05 else 2), ""),
        (lambda turn, is_new, _: ([1], 0.5 if turn % 2 else 0.01), ""),
        (lambda turn, is_new, _: of_tokens(900 if is_new else 20), ""),
        (lambda turn, is_new, _: ([1], None if turn % 2 else 0.01), ""),
        (lambda turn, is_new, numbers: ([1], None if numbers.random() < 0.05 else 0.01), ""),
        (lambda turn, is_new, _: of_tokens(12 if turn % 2 else 1, 3 if is_new else 1), "latency"),
        (lambda turn, is_new, _: ([1], None if is_new and turn % 2 == 0 else 0.01), "errors"),
    ],
    ids=[
        "short and long in turn",
        "a few very long",
        "slow readers",
        "prompts that only the old version has cached",
        "every other request is bad",
        "both fail by chance",
        "three times slower",
        "it fails on one kind of two",
    ],
)
def test_requests_that_run_once_are_compared_like_with_like(canary, answer, cause):
    assert verdicts_alone(canary, answer) == {cause}
