"""Every kind of graph, on every engine, in serve, predict and Predictor."""

import collections
import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from prometheus_client import CollectorRegistry
from tensorflow.python.eager import context

from predictor import Predictor
from predictor.engines import replicas
from predictor.engines.pjrt.runtime import runtimes
from predictor.models import ModelSpec
from predictor.models.graphs import exports
from predictor.xla.lower import lower
from runner.preflight import topology
from runner.preflight.program import PreflightSettings, program_of
from tests import runs
from tests.predictor.engines.support import ENGINES, REPLICATED
from tests.processes import decoder, get
from tests.runner.predict.support import predict, write_rows
from tests.runner.serve.servers import serving, serving_process

ALL = {name: each for name, each in (ENGINES | REPLICATED).items() if each.infeed}
RANDOM = np.random.default_rng(0)

Case = collections.namedtuple("Case", "flag path rows expected is_batched")


def export_text_model(path):
    """Strings and a table on either side of a numeric core, all in one function."""
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(["good", "bad", "so"], [1, 2, 3]), 0
    )
    module.rows = tf.Variable(RANDOM.normal(size=(4, 8)).astype("f"))
    module.out = tf.Variable(RANDOM.normal(size=(8, 2)).astype("f"))
    head = tf.function(lambda ids: tf.tanh(tf.gather(module.rows, ids)) @ module.out)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "word")])
    def call(word):
        logits = head(module.table.lookup(tf.strings.lower(word)))
        return {"logits": logits, "label": tf.gather(["no", "yes"], tf.argmax(logits, 1))}

    tf.saved_model.save(module, str(path), signatures=call)


def export_keras_model(path):
    import keras

    layers = [keras.Input([3], name="x"), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)]
    keras.Sequential(layers).export(str(path), verbose=False)


def answers_of(path, rows, is_batched, **options):
    with Predictor(path, registry=CollectorRegistry(), **options) as predictor:
        keys, found = predictor.fetch_keys, []
        for row in rows:
            feeds = {key: [value] if is_batched else value for key, value in row.items()}
            values = [v[0] if is_batched else v for v in predictor.run_feeds(keys, feeds)]
            plain = [v.decode() if isinstance(v, bytes) else v.tolist() for v in values]
            found.append(dict(zip(keys, plain, strict=True)))
    return found


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    text, keras = tmp_path_factory.mktemp("text"), tmp_path_factory.mktemp("keras")
    with context.eager_mode():
        export_text_model(text)
        export_keras_model(keras)
    digits = runs.new_run("case_image.Digits", tmp_path_factory.mktemp("digits"), slice(-1, None))
    (digits / "inference_graphs").mkdir()
    proto = exports.export(ModelSpec("case_image.Digits"))
    (digits / "inference_graphs" / "inference.pb").write_bytes(proto.SerializeToString())
    made = {
        "text": ("saved_model", text, [{"word": w} for w in ["Good", "BAD", "so", "?"] * 3], True),
        "keras": ("saved_model", keras, [{"x": x} for x in RANDOM.random((12, 3)).tolist()], True),
        "digits": (
            "ckpt_dir",
            digits,
            [{"normalized_image": x} for x in RANDOM.random((12, 8, 8, 1)).tolist()],
            False,
        ),
    }
    return {
        name: Case(flag, path, rows, answers_of(path, rows, is_batched), is_batched)
        for name, (flag, path, rows, is_batched) in made.items()
    }


def assert_same(found, case):
    assert len(found) == len(case.expected)
    for row, expected in zip(found, case.expected, strict=True):
        assert row.keys() == expected.keys()
        for key, value in expected.items():
            if isinstance(value, str):
                assert row[key] == value
            else:
                np.testing.assert_allclose(row[key], value, atol=1e-4)


def asked(server, case):
    def ask(row):
        status, reply, _ = server.post({"instances": [row]} if case.is_batched else {"inputs": row})
        assert status == 200, reply
        answer = reply["predictions"][0] if case.is_batched else reply["outputs"]
        return answer if isinstance(answer, dict) else dict.fromkeys(case.expected[0], answer)

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(ask, case.rows))


def by_predictor(case, settings, directory):
    return answers_of(case.path, case.rows, case.is_batched, engine=settings)


def by_predict(case, settings, directory):
    source = {"saved_model": str(case.path)} if case.flag == "saved_model" else {}
    rows = write_rows(directory / "in.jsonl", case.rows)
    written = predict(case.path, rows, directory / "out", engine=settings, batch_size=4, **source)
    return [row["outputs"] for row in written.rows]


def by_serve(case, settings, directory):
    flags = f"--engine={settings.name}", f"--xla={settings.xla}", f"--replicas={settings.replicas}"
    with serving(f"--{case.flag}={case.path}", "--nocompile_cache", *flags) as server:
        return asked(server, case)


@pytest.mark.parametrize("job", [by_predictor, by_predict, by_serve])
@pytest.mark.parametrize("settings", ALL.values(), ids=ALL)
@pytest.mark.parametrize("model", ["text", "keras", "digits"])
def test_it_gives_the_sessions_answers_from_every_replica(
    cases, model, settings, job, tmp_path, monkeypatch
):
    used, real = set(), replicas.Replicas.least_busy

    @contextlib.contextmanager
    def noting(self):
        with real(self) as replica:
            used.add(replica)
            yield replica

    monkeypatch.setattr(replicas.Replicas, "least_busy", noting)
    assert_same(job(cases[model], settings, tmp_path), cases[model])
    assert len(used) == settings.replicas


@pytest.mark.parametrize("model", ["text", "digits"])
def test_the_commands_use_four_virtual_devices_unasked(cases, model, tmp_path):
    case = cases[model]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": str(tmp_path)}
    flags = f"--{case.flag}={case.path}", "--engine=pjrt"
    with serving_process(*flags, env=env) as server:
        assert_same(asked(server, case), case)
        assert "4 replicas" in server.process.output and "4 replicas" in get(server.url + "/")[1]
    rows = write_rows(tmp_path / "in.jsonl", case.rows)
    done = decoder("predict", *flags, f"--input={rows}", "--output=-", "--batch_size=4", env=env)
    assert done.returncode == 0 and "4 replicas" in done.stderr, done.stderr
    assert_same([json.loads(line)["outputs"] for line in done.stdout.splitlines()], case)


@pytest.mark.parametrize(
    "model, inputs", [("text", [(5,)]), ("keras", [(5, 3)]), ("digits", [(8, 8, 1)])]
)
def test_preflights_program_for_a_graph_lowers_and_compiles_for_the_cpu(cases, model, inputs):
    case = cases[model]
    settings = PreflightSettings(
        ModelSpec(""),
        topology.parse("v5e:1x1"),
        5,
        subgraph="default" * (model == "digits"),
        **{case.flag: str(case.path)},
    )
    program = program_of(settings)
    assert [shape for shape, _ in program.shapes] == inputs
    (cpu,) = runtimes("cpu", compile_cache=False)
    compiled = cpu.compile("", lambda: lower(program.computation, program.shapes).hlo)
    assert compiled.get_compiled_memory_stats().argument_size_in_bytes > 100
