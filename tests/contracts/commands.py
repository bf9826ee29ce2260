"""Each long-running command on each kind of run, behind one interface. All are real processes."""

import json
import subprocess

import case_greedy
import numpy as np
import pytest
import tensorflow as tf

from tests import runs
from tests.language import support as language
from tests.predictor import graphs
from tests.processes import Daemon, get, wait_for
from tests.runner.decode import support as decoding
from tests.runner.generate import support as generating
from tests.runner.serve import exports, servers

CHUNK = 256


def greedy_graph():
    fetches, feeds = servers.build()["default"]
    return {"y": fetches["y"] + case_greedy.too_much(fetches["y"])}, feeds


def strict_json(line):
    def refuse(token):
        raise ValueError(f"{token} is not JSON")

    return json.loads(line, parse_constant=refuse)


class Command:
    """`follows` says whether it waits for checkpoints, or takes one at its start."""

    follows = False

    def __init__(self, directory):
        self.run, self.elsewhere = directory / "run", directory / "elsewhere"
        self.train = self.run / "train"
        self.job = None

    def start(self, *flags, ckpt_dir=None):
        """The process. Its outputs go outside the run."""
        self.job = Daemon(
            self.name,
            f"--ckpt_dir={ckpt_dir or self.run}",
            "--metrics_port=0",
            *self.flags(),
            *flags,
            stdin=subprocess.PIPE,
        )
        return self.job

    def name_of(self, step):
        return f"ckpt-{step:08d}"

    def weights_of(self, checkpoint):
        """The file with the weights of what `write` returned."""
        return decoding.data_file(checkpoint)

    def status(self, path):
        return get(self.job.url + path)[0]

    def await_status(self, path, status):
        def has_it():
            assert self.job.popen.poll() is None
            return self.status(path) == status

        wait_for(has_it, f"{status} at {path}")

    def feed(self, text):
        self.job.popen.stdin.write(text)
        self.job.popen.stdin.flush()

    def exchange(self, text, count):
        """Feeds `text`, and returns the `count` JSON rows that it brings."""

        def rows():
            return [line for line in list(self.job.lines) if line.startswith('{"file"')]

        before = len(rows())
        self.feed(text)
        wait_for(lambda: len(rows()) == before + count or self.job.popen.poll() is not None)
        assert len(rows()) == before + count
        return list(map(strict_json, rows()[before:]))


class Decode(Command):
    name, follows = "decode", True
    greedy_flags = "--model=case_greedy.Digits", "--once"

    def make_run(self, greedy=False):
        runs.new_run(decoding.DIGITS, self.run, slice(0))

    def naming_the_model(self):
        return (f"--model={decoding.DIGITS}",)

    def flags(self):
        ranking = "--keep_best=1", "--best_metric=max_logit"
        unfinished = f"--model_params_override={decoding.UNFINISHED}"
        return f"--output_dir={self.elsewhere}", unfinished, *ranking

    def write(self, directory, step, nan=False):
        return decoding.write_checkpoint(directory, step, scale=np.nan if nan else 1.0)

    def assert_answers_from(self, step):
        self.job.expect(rf"dev  step {step} .*max_logit \d")

    def assert_works_on(self, step):
        self.write(self.train, step + 1)
        self.assert_answers_from(step + 1)

    def assert_nan_is_contained(self, good, bad):
        self.job.expect(rf"dev  step {bad} .*max_logit nan")
        assert self.job.stop() == 0
        results = self.elsewhere / "decoder_dev"
        record = strict_json((results / f"record-{bad:08d}.json").read_text())
        assert record["metrics"]["max_logit"] == "NaN"
        assert [path.stem for path in results.glob("best/*.index")] == [f"ckpt-{good:08d}"]

    def assert_runs_out_of_memory(self):
        assert self.job.wait() == 1
        assert "out of memory" in self.job.output
        assert not decoding.qualities(self.elsewhere)


class OfAGraph(Command):
    greedy_flags = ()

    def make_run(self, greedy=False):
        servers.new_run(self.run, graph=greedy_graph if greedy else None)

    def naming_the_model(self):
        return (f"--inference_graph={self.run}/inference_graphs/inference.pb",)

    def write(self, directory, step, nan=False):
        weights = {
            "w": np.full((2, 2), step, "f"),
            "b": np.float32([step, np.nan if nan else step]),
        }
        return directory / graphs.checkpoint(directory / f"ckpt-{step:08d}", weights)

    def assert_works_on(self, step):
        self.assert_answers_from(step)


class Serve(OfAGraph):
    name, follows = "serve", True

    def flags(self):
        return *servers.PORTS, f"--output_dir={self.elsewhere}"

    @property
    def client(self):
        return servers.Client(self.job.expect(r"REST at (\S+)")[1], None)

    def assert_answers_from(self, step):
        self.client.await_step(step)
        assert self.client.ask() == (step, step)

    def assert_nan_is_contained(self, good, bad):
        assert "holds NaN in b" in self.client.rejection(bad)
        self.assert_answers_from(good)

    def assert_runs_out_of_memory(self):
        self.await_status("/readyz", 200)
        status, reply, _ = self.client.post({"instances": [[1, 1]]})
        assert status == 429 and "OOM" in reply["error"]
        assert self.status("/readyz") == 200 and self.job.stop() == 0


class Predict(OfAGraph):
    name = "predict"

    def flags(self):
        return "--input=-", "--input_format=jsonl", "--output=-", "--batch_size=16"

    def answers(self, row):
        return [each["outputs"]["y"] for each in self.exchange(f"{row}\n" * CHUNK, CHUNK)]

    def assert_answers_from(self, step):
        assert self.answers([1, 1]) == [[3 * step] * 2] * CHUNK

    def assert_nan_is_contained(self, good, bad):
        # The neighbour keeps the few digits of a float32.
        assert self.answers([0.1, 0]) == [[round(1.1 * bad, 1), "NaN"]] * CHUNK

    def assert_runs_out_of_memory(self):
        self.feed("[1, 1]\n" * 3)
        self.job.popen.stdin.close()
        assert self.job.wait() == 1
        assert "out of memory" in self.job.output and '"reason"' not in self.job.output


class Generate(Command):
    name = "generate"
    greedy_flags = ("--model=case_greedy.Counting",)

    def make_run(self, greedy=False):
        runs.new_run(generating.MODEL, self.run, slice(0))

    def naming_the_model(self):
        return (f"--model={generating.MODEL}",)

    def flags(self):
        return "--input=-", "--output_format=jsonl", "--prefix_max_len=8", *generating.QUICK

    def write(self, directory, step, nan=False):
        reader = tf.train.load_checkpoint(str(runs.checkpoints(runs.trained(generating.MODEL))[-1]))
        weights = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        if nan:
            weights = {k: v * np.nan if k.endswith("/var") else v for k, v in weights.items()}
        return directory / graphs.checkpoint(directory / f"ckpt-{step:08d}", weights)

    def assert_answers_from(self, step):
        self.job.expect(rf"checkpoint: \S+ckpt-{step:08d}")
        assert self.exchange("25 26 27\n", 1)[0]["continuation"] == "28 29 30 31 1"

    assert_works_on = assert_answers_from

    def assert_nan_is_contained(self, good, bad):
        self.feed("25 26 27\n")
        assert self.job.wait() == 1
        assert (
            f"ckpt-{bad:08d} holds NaN in" in self.job.output and '{"file"' not in self.job.output
        )

    def assert_runs_out_of_memory(self):
        self.feed("25 26 27\n")
        assert self.job.wait() == 1
        assert "out of memory" in self.job.output


class OfFolders:
    """Each checkpoint is a folder in the run's root, which describes its own model."""

    def make_run(self):
        self.train = self.run
        self.run.mkdir()

    def naming_the_model(self):
        return ()


class OfSavedModels(OfFolders):
    def name_of(self, step):
        return str(step)

    def weights_of(self, checkpoint):
        return checkpoint / "variables" / "variables.data-00000-of-00001"

    def write(self, directory, step, nan=False):
        return exports.export(directory, step, np.nan if nan else step)


class ServeSavedModels(OfSavedModels, Serve):
    def assert_answers_from(self, step):
        self.client.await_step(step)
        assert self.client.post({"instances": [2]}) == (200, {"predictions": [2 * step]}, step)

    def assert_nan_is_contained(self, good, bad):
        assert "holds NaN in" in self.client.rejection(bad)
        self.assert_answers_from(good)


class PredictSavedModels(OfSavedModels, Predict):
    def assert_answers_from(self, step):
        assert self.answers(2) == [2 * step] * CHUNK

    def assert_nan_is_contained(self, good, bad):
        assert self.answers(2) == ["NaN"] * CHUNK


class OfHuggingFace(OfFolders):
    """Every step has the weights of one checkpoint of a real Trainer's run."""

    trained_step = 80

    def name_of(self, step):
        return f"checkpoint-{step}"

    def weights_of(self, checkpoint):
        return checkpoint / "model.safetensors"

    def write(self, directory, step, nan=False):
        def spoil(tensors):
            tensors["model.norm.weight"] *= np.nan if nan else 1

        source = language.checkpoint(self.trained_step)
        return language.edited(source, directory / self.name_of(step), spoil)

    @property
    def examples(self):
        return language.made("fine_tune")[0] / "dev.jsonl"

    @property
    def messages(self):
        return json.loads(self.examples.read_text().splitlines()[0])["messages"]

    @property
    def right(self):
        """What transformers gives."""
        return language.made("fine_tune")[1][str(self.trained_step)]


class DecodeHuggingFace(OfHuggingFace, Decode):
    def flags(self):
        ranking = "--metrics=loss", "--keep_best=1", "--best_metric=loss"
        return (
            f"--output_dir={self.elsewhere}",
            f"--examples={self.examples}",
            *ranking,
            *language.SMALL,
        )

    def assert_answers_from(self, step):
        self.job.expect(rf"dev  step {step} .*loss \d")
        loss = decoding.qualities(self.elsewhere)[step]["loss"]
        assert loss == pytest.approx(self.right["loss"], rel=2e-3)

    def assert_nan_is_contained(self, good, bad):
        self.assert_answers_from(good)
        self.job.expect(f"{self.name_of(bad)} holds NaN in")
        self.job.stop()
        kept = self.elsewhere.glob("decoder_dev/best/checkpoint-*")
        assert [path.name for path in kept] == [self.name_of(good)]


class ServeHuggingFace(OfHuggingFace, Serve):
    def flags(self):
        return *super().flags(), *language.SMALL

    def assert_answers_from(self, step):
        self.client.await_step(step)
        body = {"messages": self.messages, "max_tokens": 24, "temperature": 0}
        _, reply, answered_by = self.client.post(body, "/v1/chat/completions")
        text = reply["choices"][0]["message"]["content"]
        assert (answered_by, text) == (step, self.right["answers"][0])

    def assert_nan_is_contained(self, good, bad):
        assert "holds NaN in" in self.client.rejection(bad)
        self.assert_answers_from(good)


class GenerateHuggingFace(OfHuggingFace, Generate):
    def flags(self):
        formats = "--input_format=jsonl", "--output_format=jsonl"
        return "--input=-", *formats, "--max_tokens=24", *language.SMALL

    def assert_answers_from(self, step):
        self.job.expect(rf"checkpoint: \S+{self.name_of(step)}")
        (row,) = self.exchange(json.dumps({"messages": self.messages}) + "\n", 1)
        assert row["continuation"] == self.right["answers"][0]

    def assert_nan_is_contained(self, good, bad):
        assert self.job.wait() == 1
        assert f"{self.name_of(bad)} holds NaN in" in self.job.output


OF_LINGVO = Decode, Serve, Generate, Predict
"""These can also run on a worker."""
COMMANDS = (
    *OF_LINGVO,
    ServeSavedModels,
    PredictSavedModels,
    DecodeHuggingFace,
    ServeHuggingFace,
    GenerateHuggingFace,
)
