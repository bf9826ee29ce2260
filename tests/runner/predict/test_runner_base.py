"""PredictorRunnerBase beside Lingvo's."""

import importlib.util
import inspect
import itertools
import os
import shutil
import threading
from unittest import mock

import lingvo.core.predictor  # Its own flags belong in the real registry.
import lingvo.model_registry  # noqa: F401  So do these.
import pytest
from absl import flags
from google.protobuf import text_format

from heartbeat.threads import in_daemon_thread
from predictor import LoadInferenceGraph
from tests.processes import PATIENCE, wait_for
from tests.runner.predict import support

OURS, STOCK = "predictor.predictor_runner_base", "lingvo.core.predictor_runner_base"


def imported(*names):
    """The last of these modules, imported in order with a registry of flags of their own.

    In the real one, Lingvo's would clash with those of its trainer, which other tests import.
    """
    registry, define = flags.FlagValues(), flags._defines.DEFINE_flag
    with (
        mock.patch.object(flags, "FLAGS", registry),
        mock.patch.object(flags._defines, "DEFINE_flag", lambda f, *_, **__: define(f, registry)),
    ):
        for spec in map(importlib.util.find_spec, names):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    return module


ours, stock = imported(OURS), imported(STOCK)


class Doubling:
    """What a user writes, whichever the base."""

    def InputGenerator(self):
        yield from ([n] for n in range(23))

    def RunBatch(self, output_dir, batch):
        answers = self._predictor.Run("y", x=[x for _, x in batch])
        with open(self._OutputFilename(output_dir, "y"), "a") as file:
            file.write(f"{[(n, float(y)) for (n, _), y in zip(batch, answers, strict=True)]}\n")


class Ours(Doubling, ours.PredictorRunnerBase):
    pass


class Stock(Doubling, stock.PredictorRunnerBase):
    pass


@pytest.fixture
def log_dir(tmp_path):
    run = support.make_run(tmp_path / "run")
    graph = run / "inference_graphs" / "inference.pb"
    graph.with_suffix(".pbtxt").write_text(text_format.MessageToString(LoadInferenceGraph(graph)))
    return run


def written(directory):
    return {path.name: sorted(path.read_text().splitlines()) for path in directory.iterdir()}


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "inference_threads": 3},
        {"batch_size": 2, "output_num_shards": 3, "output_shard_id": 2, "max_inputs": 18},
        {"input_id_filter": [1, "4", 6, 99], "output_num_shards": 2},
    ],
)
def test_a_subclass_writes_the_same_files_on_either_base(log_dir, tmp_path, options):
    checkpoint = str(log_dir / "train" / "ckpt-00000002")
    for kind in (Ours, Stock):
        kind(checkpoint, str(tmp_path / kind.__name__), tf_master="", **options).Run()
    assert written(tmp_path / "Ours") == written(tmp_path / "Stock") != {}


def test_methods_parameters_and_attributes_are_lingvos(log_dir):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    for name, method in inspect.getmembers(Stock.__bases__[1], inspect.isfunction):
        assert parameters(getattr(Ours, name)) == parameters(method), name
    checkpoint = str(log_dir / "train" / "ckpt-00000002")
    assert vars(Ours(checkpoint)).keys() == vars(Stock(checkpoint, tf_master="")).keys()


def test_the_flags_are_lingvos_and_clash_in_no_order():
    def defined_by(*names):
        registry = imported(*names).FLAGS
        return {name: (type(registry[name].parser), registry[name].default) for name in registry}

    expected = defined_by(STOCK)
    assert len(expected) == 13
    assert defined_by(OURS) == defined_by(STOCK, OURS) == defined_by(OURS, STOCK) == expected


def test_flags_choose_the_shard(log_dir, tmp_path):
    arguments = [f"--checkpoint={log_dir}/train/ckpt-00000002", f"--output_dir={tmp_path}/out"]
    ours.FLAGS(["test", *arguments, "--output_num_shards=12", "--output_shard_id=10"])
    Ours.FromFlags().Run()
    assert written(tmp_path / "out") == {"y-00010-of-00012": ["[(10, 20.0), (22, 44.0)]"]}


def test_a_directory_is_awaited_and_followed_past_damage_and_a_resume(log_dir, tmp_path, caplog):
    caplog.set_level("INFO", "predictor")
    last, out = 123_456_789, tmp_path / "out"

    class Follower(Ours):
        def RunBatch(self, output_dir, batch):
            super().RunBatch(output_dir, batch)
            if output_dir.endswith(str(last)):
                raise support.Interrupted

    shutil.rmtree(log_dir / "train")
    job = in_daemon_thread(
        "runner", lambda: Follower(log_dir / "train", out, prediction_step_interval=10).Run()
    )
    wait_for(lambda: "there is no directory" in caplog.text)
    (log_dir / "train").mkdir()
    support.add_checkpoint(log_dir, 2)
    wait_for((out / "step_00000002" / "y-00000-of-00001").exists)
    support.add_checkpoint(log_dir, 11)
    (log_dir / "train" / "ckpt-00000020.data-00000-of-00001").write_bytes(b"flip")
    shutil.copy(log_dir / "train" / "ckpt-00000011.index", log_dir / "train/ckpt-00000020.index")
    wait_for(lambda: "ckpt-00000020" in caplog.text)
    for path in (log_dir / "train").iterdir():
        os.utime(path, (1e9, 1e9))
    support.add_checkpoint(log_dir, 1)
    wait_for((out / "step_00000001" / "y-00000-of-00001").exists)
    support.add_checkpoint(log_dir, last)
    with pytest.raises(support.Interrupted):
        job.result(PATIENCE)
    assert sorted(os.listdir(out)) == ["step_00000001", "step_00000002", f"step_{last}"]


def test_an_endless_input_is_not_read_far_ahead_and_an_error_ends_the_run(log_dir):
    counter = itertools.count()

    class Failing(Ours):
        def InputGenerator(self):
            return counter

        def RunBatch(self, output_dir, batch):
            assert threading.current_thread() is not threading.main_thread()
            raise support.Interrupted

    with pytest.raises(support.Interrupted):
        Failing(log_dir / "train" / "ckpt-00000002", batch_size=10).Run()
    assert next(counter) <= 30


@pytest.mark.parametrize(
    ("name", "options"),
    [("ckpt-00000003", {}), ("ckpt-00000002", {"output_num_shards": 2, "output_shard_id": 2})],
)
def test_what_would_write_nothing_is_a_value_error(log_dir, name, options):
    with pytest.raises(ValueError, match=r"no checkpoint|not one of 2 shards"):
        Ours(log_dir / "train" / name, **options)
