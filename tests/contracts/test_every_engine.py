"""What every engine promises, on a tiny program."""

import dataclasses
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import BadCheckpointError, CompileError, WrongCheckpointError
from heartbeat.monitor import Monitor
from predictor.xla.pure import computation_of
from runner.startup import StartupSettings
from tests.predictor.engines.support import (
    ENGINES,
    REPLICATED,
    Toy,
    engine_of,
    save,
    scaling,
    started,
    supervised,
    vector,
)
from tests.processes import PATIENCE, wait_for

ALL = ENGINES | REPLICATED
every_engine = pytest.mark.parametrize("settings", ALL.values(), ids=ALL)


@every_engine
def test_each_checkpoint_answers_with_its_own_weights(settings, tmp_path):
    with started(scaling(), settings, None) as engine:
        assert engine.run(vector(1, 2))[0].tolist() == [7, 14]
        for scale in (2.0, 3.0):
            engine.restore(save(tmp_path / f"ckpt-{scale}", scale=scale))
            assert engine.run(vector(1, 2))[0].tolist() == [scale, 2 * scale]


@every_engine
def test_a_stream_keeps_its_order_across_shapes(settings):
    batches = [vector(*range(n, n + size)) for n in range(12) for size in [2 + (n > 8)]]
    with started(scaling(), settings, None) as engine:
        assert engine.run(vector(1, 1))[0].tolist() == [7, 7]
        found = [outputs[0].tolist() for outputs in engine.stream(batches)]
        assert found == [(batch[0] * 7).tolist() for batch in batches]
        assert engine.run(vector(0, 1))[0].tolist() == [0, 7]


@every_engine
def test_a_bad_checkpoint_is_named_and_the_next_one_loads(settings, tmp_path):
    with started(scaling(), settings, None) as engine:
        with pytest.raises(WrongCheckpointError, match="scale has shape"):
            engine.restore(save(tmp_path / "ckpt-1", scale=[1.0, 2.0]))
        short = save(tmp_path / "ckpt-2", scale=2.0)
        (tmp_path / "ckpt-2.data-00000-of-00001").write_bytes(b"1")
        with pytest.raises(BadCheckpointError, match="cut short"):
            engine.restore(short)
        engine.restore(save(tmp_path / "ckpt-3", scale=3.0))
        assert engine.run(vector(1, 2))[0].tolist() == [3, 6]


@every_engine
@pytest.mark.parametrize("slow, quick", [("compile", "restore"), ("restore", "compile")])
def test_restore_and_compile_overlap_while_the_heart_beats(settings, slow, quick, tmp_path):
    """One of the two is held back until the other has ended and the heartbeat has gone on."""
    monitor, ended = Monitor(), threading.Event()

    def beats():
        return monitor.registry.get_sample_value("decoder_heartbeat_latency_seconds_count")

    def open_instance(device):
        engine = scaling().open(device)
        real_slow, real_quick = getattr(engine, slow), getattr(engine, quick)

        def held_back(argument):
            assert ended.wait(PATIENCE)
            before = beats()
            wait_for(lambda: beats() > before)
            real_slow(argument)

        setattr(engine, slow, held_back)
        setattr(engine, quick, lambda argument: (real_quick(argument), ended.set()))
        return engine

    startup = StartupSettings(HeartbeatSettings(interval=0.02))
    with supervised(engine_of(settings), open_instance, startup, monitor) as device:
        prefix = save(tmp_path / "ckpt-1", scale=2.0)
        assert device.run(prefix, lambda engine: engine.run(vector(1, 2)))[0].tolist() == [2, 4]


@every_engine
def test_bfloat16_weights_and_64_bit_values_keep_their_types(settings, tmp_path):
    with tf.Graph().as_default():
        feed = tf1.placeholder(tf.int64, [])
        weight = tf.Variable(tf.zeros([2], tf.bfloat16), name="half")
        computation = computation_of([feed], [feed + 1, weight * 2])
    program = Toy(computation, first_shapes=())
    half = np.array([1.5, -3], tf.bfloat16.as_numpy_dtype)
    with started(program, settings, save(tmp_path / "ckpt-1", half=half)) as engine:
        number, doubled = engine.run([np.array(2**40)])
    assert (number, number.dtype) == (2**40 + 1, np.int64)
    assert (doubled.tolist(), doubled.dtype) == ([3, -6], half.dtype)


@pytest.mark.parametrize("settings", list(ENGINES.values())[1:], ids=list(ENGINES)[1:])
@pytest.mark.parametrize(
    "build, quoted",
    [
        (lambda x: tf.strings.to_number(tf.as_string(x)), "in the way are: AsString, StringToNum"),
        (lambda x: tf.reshape(x, [3, -1]), r"XLA refused the program: .*(?i:reshape|divisible)"),
    ],
    ids=["unknown op", "bad shape"],
)
def test_a_program_that_does_not_compile_is_fatal(settings, build, quoted):
    with tf.Graph().as_default():
        feed = tf1.placeholder(tf.float32, [None])
        computation = computation_of([feed], [build(feed * tf.Variable(1.0, name="scale"))])
    toy = dataclasses.replace(scaling(), computation=computation)
    with (
        supervised(engine_of(settings), toy.open, StartupSettings(random_weights=True)) as device,
        pytest.raises(CompileError, match=quoted),
    ):
        device.run(None, lambda engine: pytest.fail("it ran"))


@every_engine
def test_a_float32_checkpoint_loads_into_bfloat16_weights(settings, tmp_path):
    prefix = save(tmp_path / "ckpt-1", scale=1.001)
    with started(scaling(tf.bfloat16), settings, prefix) as engine:
        assert engine.run(vector(1, 2))[0].tolist() == [1, 2]
