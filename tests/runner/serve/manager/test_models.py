"""Real Lingvo runs and SavedModels."""

import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import predictor as lingvo_predictor

from heartbeat.errors import BadInputError
from predictor.checkpoints.choose import Policy
from predictor.engines.session_instance import SessionInstance
from predictor.engines.tpu import system
from predictor.models import ModelSpec
from predictor.models.graphs import exports
from predictor.models.gshard.generator import DecodeIdsGenerator
from runner.serve.job import Server
from runner.serve.manager import warmup
from runner.serve.settings import ServeSettings, WireSettings
from tests import runs
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.servers import MODEL, Client, build, new_run, request, save, serving


def test_a_log_directory_alone_is_served_with_the_answers_of_lingvos_predictor(tmp_path):
    run = runs.new_run("case_image.Digits", tmp_path)
    newest = runs.checkpoints(run)[-1]
    image = np.random.default_rng(0).random((8, 8, 1), np.float32)
    theirs = lingvo_predictor.Predictor(
        exports.export(ModelSpec("case_image.Digits")), checkpoint=str(newest), device_type="cpu"
    )
    with serving(f"--ckpt_dir={run}") as server:
        status, reply, step = server.post({"inputs": image.tolist()})
    assert (status, step) == (200, int(newest.name[5:]))
    logits = np.array(reply["outputs"]["logits"], "f")
    np.testing.assert_array_equal(logits, theirs.Run("logits", normalized_image=image))


def test_a_task_without_inference_fails_at_the_start_by_name(tmp_path):
    with (
        pytest.raises(BadInputError, match=r"task \w+ has no Inference\(\) method"),
        serving(f"--ckpt_dir={tmp_path}", "--model=case_decode.NoInference"),
    ):
        pass


def export(path, factor, feed="x"):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2])
        weight = tf.Variable(factor * 3.0)
        session.run(weight.initializer)
        tf.compat.v1.saved_model.simple_save(session, str(path), {feed: x}, {"y": x * weight})


def test_numbered_saved_models_are_followed_up_and_down(tmp_path):
    base = tmp_path / "base"
    export(base / "1", 1)
    with serving(f"--model_base_path={base}") as server:
        assert server.ask() == (1, 1)
        export(tmp_path / "2", 2, feed="renamed")
        (base / "2").mkdir()
        shutil.copy(tmp_path / "2" / "saved_model.pb", base / "2")
        assert server.rejection(2)
        shutil.copytree(tmp_path / "2", base / "2", dirs_exist_ok=True)
        server.await_step(2)
        assert server.ask() == (2, 2) and "renamed" in str(server.get(MODEL + "/metadata"))
        export(base / "3", math.nan)
        wait_for(lambda: "NaN" in server.rejection(3))
        shutil.rmtree(base / "2")
        server.await_step(1)


def test_one_tf2_saved_model_is_version_1(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(2.0)
    scale = tf.function(lambda x: {"y": x * module.weight})
    signature = scale.get_concrete_function(tf.TensorSpec([None], tf.float32))
    tf.saved_model.save(module, str(tmp_path / "model"), signature)
    flags = "--model_name=twice", "--enable_serialization_as_tensor_content"
    with serving(f"--saved_model={tmp_path}/model", *flags) as server:
        reply = server.stub.Predict(request(name="twice", x=[4.0]))
    assert reply.model_spec.version.value == 1
    assert reply.outputs["y"].tensor_content == np.float32(8).tobytes()

    (tmp_path / "model" / "saved_model.pb").write_bytes(b"\xff" * 9)
    with (
        pytest.raises(BadInputError, match="unreadable"),
        serving(f"--saved_model={tmp_path}/model"),
    ):
        pass


def best(server, prompt, where=""):
    status, reply, _ = server.post({"instances": [prompt]}, f"{MODEL}{where}:predict")
    assert status == 200, reply
    return reply["predictions"][0]["text"][0]


@pytest.mark.parametrize("engine", ["session", "pjrt", "tpu_on_cpu"])
def test_a_language_model_continues_text_and_ids_across_a_swap(tmp_path, engine):
    run = runs.new_run("case_gshard.Counting", tmp_path, slice(1))
    trained = runs.checkpoints(runs.trained("case_gshard.Counting"))[-1]
    flags = f"--engine={engine}", "--noadd_bos", "--prefix_max_len=8"
    with serving(f"--ckpt_dir={run}", *flags) as server:
        assert best(server, [25, 26, 27]) != "28 29 30 31 1"
        runs.copy_checkpoint(trained, run / "train", 900)
        server.await_step(900)

        rows = server.post({"instances": [[25, 26, 27], [29, 30, -1]]})[1]["predictions"]
        assert [row["ids"][0] for row in rows] == [
            [28, 29, 30, 31, 1, -1, -1, -1],
            [31, 1, -1, -1, -1, -1, -1, -1],
        ]
        assert rows[0]["lengths"][0] == 5 and rows[0]["scores"] == sorted(rows[0]["scores"])[::-1]
        reply = server.stub.Predict(request("text", text=["25 26 27"]))
        assert reply.outputs["text"].string_val[0] == b"28 29 30 31 1"

        status, reply, _ = server.post({"instances": [[99]]})
        assert status == 400 and "feed 'ids', row 0: the id 99 is outside" in reply["error"]
        prompts = [list(range(28 - length, 28)) for length in (2, 3, 4, 5)] * 6
        with ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda p: best(server, p), prompts)) == {"28 29 30 31 1"}


def test_versions_take_turns_on_a_device_that_runs_one_loop_at_a_time(tmp_path, monkeypatch):
    opened, real = [], system.job_with
    monkeypatch.setattr(system, "job_with", lambda *each: opened.append(1) or real(*each))
    run = runs.new_run("case_gshard.Counting", tmp_path)
    first = int(runs.checkpoints(run)[0].name[5:])
    flags = "--engine=tpu_on_cpu", "--noadd_bos", "--prefix_max_len=8", f"--follow={first}"
    with serving(f"--ckpt_dir={run}", *flags) as server:
        wait_for(lambda: [s["state"] for s in server.states().values()] == ["AVAILABLE"] * 2)
        for _ in range(2):
            assert best(server, [25, 26, 27]) != "28 29 30 31 1"
            assert best(server, [25, 26, 27], "/labels/latest") == "28 29 30 31 1"
    assert opened == [1]


def test_a_server_is_started_and_stopped_from_python(tmp_path):
    wire = WireSettings(rest_port=0, grpc_port=None)
    with Server(ServeSettings(ckpt_dir=str(new_run(tmp_path, 1, 2)), wire=wire)) as server:
        client = Client(server.rest_url, None)
        assert client.ask() == (2, 2)
    with pytest.raises(ConnectionError):
        client.ask()
    wrong = ServeSettings(ckpt_dir=str(tmp_path), policy=Policy(0), wire=wire)
    with pytest.raises(BadInputError, match="no step 0 to serve"), Server(wrong):
        pytest.fail("it started")


def test_a_saved_model_that_is_replaced_or_rejected_holds_no_memory(tmp_path, monkeypatch):
    made, real = [], SessionInstance.restore
    monkeypatch.setattr(
        SessionInstance, "restore", lambda self, p: (made.append(self), real(self, p))
    )
    export(tmp_path / "base" / "1", 1)
    with serving(f"--saved_model={tmp_path}/base") as server:
        for version in (2, 3):
            export(tmp_path / "next", version)
            if version == 3:
                (tmp_path / "next" / "assets.extra").mkdir()
                (tmp_path / "next" / warmup.FILE_NAME).write_text("no records" * 20)
            (tmp_path / "next").rename(tmp_path / "base" / str(version))
            server.await_step(2)
        assert server.rejection(3)
        wait_for(lambda: sum(each._session is not None for each in made) == 1, "one to be left", 30)
        assert len(made) >= 3 and server.ask() == (2, 2)


@pytest.mark.parametrize("engine", ["session", "pjrt"])
def test_a_float32_checkpoint_is_served_from_bfloat16_variables(tmp_path, engine):
    run = runs.new_run("case_gshard.Counting", tmp_path, slice(-1, None))
    flags = "--model=case_engines.CountingBfloat16Weights", "--noadd_bos", "--prefix_max_len=8"
    with serving(f"--ckpt_dir={run}", f"--engine={engine}", *flags) as server:
        assert best(server, [25, 26, 27]) == "28 29 30 31 1"


def test_whole_searches_of_several_callers_share_a_batch_and_the_queue_is_bounded(
    tmp_path, monkeypatch
):
    run = runs.new_run("case_gshard.Counting", tmp_path, slice(-1, None))
    flags = "--engine=session", "--noadd_bos", "--prefix_max_len=8", "--max_enqueued_requests=3"
    sizes, gate, real = [], threading.Event(), DecodeIdsGenerator._search

    def held_up(self, completions):
        sizes.append(len(completions))
        gate.wait(PATIENCE)
        real(self, completions)

    with serving(f"--ckpt_dir={run}", *flags) as server, ThreadPoolExecutor(5) as pool:
        monkeypatch.setattr(DecodeIdsGenerator, "_search", held_up)
        asked = [pool.submit(server.post, {"instances": [[25, 26, 27]]})]
        wait_for(lambda: sizes)
        asked += [pool.submit(server.post, {"instances": [[25, 26, 27]]}) for _ in range(4)]
        wait_for(lambda: any(each.done() for each in asked))
        gate.set()
        assert sorted(each.result(PATIENCE)[0] for each in asked) == [200] * 4 + [503]
    assert sizes == [1, 3]


def test_running_out_of_memory_in_a_swap_leaves_the_old_version_answering(tmp_path, monkeypatch):
    def no_room(value, placement):
        if np.ndim(value) == 2 and value[0, 0] == 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer")
        return real(value, placement)

    real, run = jax.device_put, new_run(tmp_path, 1, graph=lambda: build()["default"])
    with serving(f"--ckpt_dir={run}", "--engine=pjrt", "--nocompile_cache") as server:
        with monkeypatch.context() as patches:
            patches.setattr(jax, "device_put", no_room)
            save(run / "train", 2)
            assert "out of memory" in server.rejection(2)
            assert server.ask() == (1, 1) and server.is_ready()
        server.await_step(2)
        assert server.ask() == (2, 2)


def test_a_signature_that_does_not_compile_is_left_out_by_name(tmp_path, caplog):
    def graph():
        fetches, feeds = build()["default"]
        python = (
            tf.numpy_function(np.sqrt, [fetches["y"]], tf.float32)
            * tf.compat.v1.global_variables()[1]
        )
        return {"default": (fetches, feeds), "python": ({"y": python}, feeds)}

    with serving(
        f"--ckpt_dir={new_run(tmp_path, 1, graph=graph)}", "--engine=tpu_on_cpu"
    ) as server:
        assert server.ask() == (1, 1)
        assert server.post({"signature_name": "python", "inputs": [[1, 1]]})[0] == 400
    assert "'python' is not served: XLA cannot compile" in caplog.text and "PyFunc" in caplog.text
