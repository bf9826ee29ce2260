"""Turning graphs into functions of their weights, and cutting them between host and device."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from lingvo.core import py_utils
from tensorflow.compiler.tf2xla.python import xla

from heartbeat.errors import CompileError
from predictor import tf_private
from predictor.engines.connect import connect
from predictor.engines.device import Weights
from predictor.xla.cpu_layout import for_cpu
from predictor.xla.lower import lower, shapes_of
from predictor.xla.pure import computation_of
from predictor.xla.split import split
from tests.predictor.engines.support import ENGINES, engine_of

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
IDS = np.array([3, 0], np.int32)


def compiled(computation, feeds, **weights):
    executor = connect(engine_of(ENGINES["pjrt"])).executor(Weights(computation.slots, weights.get))
    executor.restore(None)
    return executor.run(computation, feeds)


def in_loop(table, ids):
    def body(step, total):
        rows = tf.cond(step > 0, lambda: tf.gather(table, ids), lambda: table[:2] * 2)
        return step + 1, total + rows

    return tf.while_loop(lambda step, _: step < 3, body, [0, tf.zeros([2, 3])])[1]


def in_lingvo_function(table, ids):
    return py_utils.Function(fwd_sig=tf.TensorSpec([2], tf.int32))(
        lambda rows: tf.gather(table, rows)
    )(ids)


READS = {
    "gather": tf.gather,
    "gather_nd": lambda table, ids: tf.gather_nd(table, ids[:, None]),
    "shape": lambda table, ids: tf.raw_ops.VariableShape(input=table.handle) + ids,
    "loop and branch": in_loop,
    "function": lambda table, ids: tf.function(lambda: tf.gather(table, ids) + table[0])(),
    "lingvo function": in_lingvo_function,
    "assertion": lambda table, ids: tf.gather(table, py_utils.HasShape(ids, tf.shape(ids))),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_way_to_read_a_variable_becomes_an_argument(read):
    digests = set()
    for _ in range(2):
        with tf.Graph().as_default(), tf1.Session() as session:
            table, ids = tf.Variable(TABLE, name="table"), tf1.placeholder(tf.int32, [2])
            tf.Variable(0.0, name="unused")
            result = read(table, ids)
            session.run(table.initializer)
            expected = session.run(result, {ids: IDS})
            computation = computation_of([ids], [result])
        digests.add(computation.digest)
    assert len(digests) == 1
    assert list(computation.slots) == ["table"]
    np.testing.assert_array_equal(compiled(computation, [IDS], table=TABLE)[0], expected)


def test_a_graph_that_changes_a_variable_is_refused():
    with tf.Graph().as_default():
        counter = tf.Variable(0, name="counter")
        with pytest.raises(CompileError, match=r"AssignAddVariableOp .* more than read"):
            computation_of([], [tf.identity(counter.assign_add(1))])


def test_lowering_allocates_no_weights():
    with tf.Graph().as_default():
        terabytes = tf1.get_variable("huge", [1 << 20, 1 << 20], use_resource=True)
        ids = tf1.placeholder(tf.int32, [None])
        computation = computation_of([ids], [tf.gather(terabytes, ids), tf.constant(1)])
    assert lower(computation, shapes_of([IDS])).output_shapes == [(2, 1 << 20), ()]


def test_tensorflow_still_says_which_ops_compile():
    assert tf_private.has_xla_kernel("MatMul")
    assert not tf_private.has_xla_kernel("StringSplit")


def test_strings_stay_on_the_host_before_and_after_the_model():
    with tf.Graph().as_default(), tf1.Session() as session:
        text = tf1.placeholder(tf.string, [None])
        ids = tf.strings.to_number(text, tf.int32)
        sums = tf.reduce_sum(tf.gather(tf.Variable(TABLE, name="table"), ids), -1)
        spelled = tf.strings.join([text, tf.as_string(tf.cast(sums, tf.int32))], ":")
        parts = split([text], [spelled, sums, ids])
        found = parts.run(
            session,
            {text.name: np.array([b"3", b"0"], object)},
            lambda feeds: compiled(parts.computation, feeds, table=TABLE),
        )
    assert [value.tolist() for value in found] == [[b"3:30", b"0:3"], [30, 3], [3, 0]]


def test_an_op_between_two_layers_is_in_the_way():
    with tf.Graph().as_default():
        feed, weight = tf1.placeholder(tf.float32, [2]), tf.Variable(2.0)
        between = tf.numpy_function(np.sqrt, [feed * weight], tf.float32)
        with pytest.raises(CompileError, match=r"the ops in the way are: PyFunc\."):
            split([feed], [between * weight])


def test_the_layout_for_a_cpu_changes_no_value():
    random = np.random.default_rng(0)
    weights = {"table": TABLE, "mix": random.integers(-3, 3, (2, 5, 3)).astype(np.float32)}
    ids = np.array([[3, -1], [4, 1]], np.int32)
    with tf.Graph().as_default():
        feed = tf1.placeholder(tf.int32, [2, 2])
        table, mix = (tf.Variable(value, name=name) for name, value in weights.items())

        def body(step, cache, total):
            x = tf.einsum("VM,BLV->BLM", table, tf.one_hot(feed + step, 4))
            keys = tf.einsum("HDM,BLM->BLHD", tf.concat([mix, mix * 2], 0), x)
            cache = xla.dynamic_update_slice(cache, keys, [0, 2 * step, 0, 0])
            logits = tf.einsum("BLHD,BMHD->BLHM", keys, cache)
            return step + 1, cache, total + logits + tf.reduce_sum(cache[:, 1])

        start = [0, tf.ones([2, 6, 4, 5]), tf.zeros([2, 2, 4, 6])]
        plain = computation_of([feed], tf.while_loop(lambda n, *_: n < 3, body, start)[2:])
    arranged = for_cpu(plain)
    (body,) = (
        function
        for function in arranged.graph_def.library.function
        if function.signature.name.startswith("cpu_") and len(function.ret) > 1
    )
    equations = {node.attr["equation"].s for node in body.node_def if node.op == "Einsum"}
    assert equations == {b"BLM,MHD->BLHD", b"BLHD,BHDM->BLHM"}
    np.testing.assert_array_equal(*(compiled(c, [ids], **weights) for c in (arranged, plain)))
