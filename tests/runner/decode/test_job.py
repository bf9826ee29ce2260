"""Inputs, trials, endings and bad models."""

import sys
import threading

import pytest
import tensorflow as tf
from lingvo import base_trial
from tensorflow.core.framework import dataset_options_pb2

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.engines.settings import SessionSettings
from predictor.models import ModelSpec
from predictor.models.graphs.decode_graph import DecodeGraph
from predictor.models.graphs.registered import model_params
from runner.decode.job import decode
from runner.decode.lingvo.session import session_program
from runner.decode.parallel import affordable
from runner.startup import StartupSettings
from tests import runs
from tests.runner.decode import support
from tests.runner.decode.support import STEPS, UNFINISHED, once, output_keys, qualities, running

SHUFFLED = {"model": "case_decode.Shuffled", "override": "task.eval.samples_per_summary:64"}
WHOLE_PASS = "task.eval.samples_per_summary:5;task.eval.decoder_samples_per_summary:0"


def test_several_datasets_share_a_process(run, expected):
    with running(run, datasets=["dev", "Test"]) as job:
        assert "training has finished" in job.outcome().reason
    assert job.scored_steps == sorted(STEPS * 2)
    assert qualities(run, "dev") == qualities(run, "test") == expected


def test_lingvos_endless_shuffled_input_gives_one_score_even_after_a_restart(tmp_path):
    log_dir = runs.new_run("case_mt.Transformer", tmp_path, slice(0))
    weights = runs.checkpoints(runs.trained("case_mt.Transformer"))[1]
    for steps in ([1, 2], [3]):
        for step in steps:
            runs.copy_checkpoint(weights, log_dir / "train", step)
        assert once(log_dir, model="case_mt.TransformerRecords").scored == len(steps)
    scores = qualities(log_dir)
    assert scores[1]["corpus_bleu"] > 0.1
    assert scores[1] == scores[2] == scores[3]
    outputs = [support.pickled_outputs(log_dir / "decoder_dev", step) for step in scores]
    # A model that makes no mistake scores alike on any sentences. Its outputs tell them apart.
    assert len({source for source, _ in outputs[0]}) > 100
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("same_examples", [True, False])
def test_a_flag_gives_each_checkpoint_the_next_examples(run, same_examples):
    once(run, same_examples=same_examples, **SHUFFLED)
    draws = {tuple(output_keys(run / "decoder_dev", step)) for step in STEPS}
    assert len(draws) == (1 if same_examples else 4)
    assert {len(draw) for draw in draws} == {64}


def test_a_shuffled_whole_pass_is_kept_too(run):
    once(run, model="case_decode.Shuffled", datasets=["test"])
    (draw,) = {tuple(output_keys(run / "decoder_test", step)) for step in STEPS}
    assert len(draw) == 288


def test_kept_examples_are_drawn_again_for_other_params_and_never_read_damaged(run):
    first, second, third, _ = runs.checkpoints(run)
    once(first, **SHUFFLED)
    longer = {**SHUFFLED, "override": "task.eval.samples_per_summary:96"}
    once(second, rescore=True, **longer)
    assert len(output_keys(run / "decoder_dev", 31)) == 96

    kept = run / "decoder_dev" / "examples.tfrecord"
    kept.write_bytes(kept.read_bytes()[:-100])
    assert once(third, **longer).failed == 1
    assert list(qualities(run)) == [31]


def test_kept_examples_are_drawn_again_when_the_inputs_code_gives_other_tensors(run, monkeypatch):
    first, second, *_ = runs.checkpoints(run)
    once(first, **SHUFFLED)
    kept = (run / "decoder_dev" / "examples.tfrecord").read_bytes()
    shuffled = sys.modules["case_decode"].ShuffledInput
    rows = shuffled.Rows

    def with_another_key(self):
        return rows(self).map(lambda batch: type(batch)(batch, extra=batch.label))

    monkeypatch.setattr(shuffled, "Rows", with_another_key)
    assert once(second, **SHUFFLED).scored == 1
    assert b"extra" not in kept
    assert b"extra" in (run / "decoder_dev" / "examples.tfrecord").read_bytes()


def test_the_input_has_no_tuner_for_a_rewind_to_wait_for():
    spec = ModelSpec(support.DIGITS)
    built = DecodeGraph(spec, model_params(spec, "dev"))
    (make,) = [op for op in built.graph.get_operations() if op.type == "MakeIterator"]
    with tf.compat.v1.Session(graph=built.graph) as session, built.graph.as_default():
        serialized = session.run(tf.raw_ops.GetOptions(input_dataset=make.inputs[0]))
    autotune = dataset_options_pb2.Options.FromString(serialized).autotune_options
    assert autotune.HasField("enabled")
    assert not autotune.enabled


@pytest.mark.parametrize(
    ("model", "same_examples", "side_by_side"),
    [("Shuffled", True, True), ("Shuffled", False, False), ("TrappedKernel", True, False)],
)
def test_only_a_decode_that_keeps_no_state_runs_side_by_side(model, same_examples, side_by_side):
    settings = support.settings("unread", f"case_decode.{model}", same_examples=same_examples)
    params = model_params(settings.model, "dev")
    assert session_program(settings.model, params, settings, Monitor()).side_by_side == side_by_side


def test_lanes_are_bounded_by_cores_and_by_half_of_the_free_memory():
    assert [affordable(cores, 1000, 1) for cores in (1, 2, 64)] == [1, 2, 4]
    assert [affordable(64, free, 100) for free in (0, 199, 200, 400)] == [1, 1, 2, 3]


class Trial(base_trial.NoOpTrial):
    def __init__(self):
        super().__init__()
        self.reports, self.done = [], False

    def OverrideModelParams(self, params):
        params.task.eval.start_decoder_after = 31
        return params

    def ReportEvalMeasure(self, step, metrics, path):
        self.reports.append((step, metrics["accuracy"].value, path))

    def ShouldStop(self):
        return len(self.reports) >= 2

    def ReportDone(self, *_):
        self.done = True


def test_a_trial_overrides_params_hears_scores_and_ends_the_job(run, expected):
    trial = Trial()
    outcome = decode(support.settings(run, override=UNFINISHED), trial=trial)
    assert outcome.reason == "the trial has ended"
    assert trial.done
    assert trial.reports == [
        (step, pytest.approx(expected[step]["accuracy"]), f"{run}/train/ckpt-{step:08d}")
        for step in (31, 61)
    ]


def test_the_models_early_stop_rule_is_fed_and_obeyed(run):
    assert "early-stop" in decode(support.settings(run, model="case_decode.StopsEarly")).reason
    history = (run / "decoder_dev" / "max_logit.history.txt").read_text().splitlines()
    assert [int(line.split()[0]) for line in history] == STEPS


def test_it_ends_after_the_idle_timeout(run):
    outcome = decode(support.settings(run, override=UNFINISHED, idle_timeout=0.3))
    assert (outcome.reason, outcome.scored) == ("nothing new to score for 0.3 s", 4)


def test_it_may_start_before_the_trainer(tmp_path, expected, caplog):
    caplog.set_level("INFO", "runner")
    with running(tmp_path / "later") as job:
        job.wait_for(lambda: "waiting for a training run" in caplog.text)
        runs.new_run(support.DIGITS, tmp_path / "later")
        job.outcome()
    assert qualities(tmp_path / "later") == expected


def test_random_weights_are_used_only_on_request(empty_run, tmp_path):
    with pytest.raises(
        BadInputError, match=r"there is no checkpoint; .*train holds 'trainer_params.txt'"
    ):
        once(empty_run)
    once(empty_run, output_dir=tmp_path / "dry", startup=StartupSettings(random_weights=True))
    assert qualities(tmp_path / "dry")[0]["accuracy"] < 0.4


@pytest.mark.parametrize("report_oom", [False, True])
def test_runs_carry_the_timeouts_and_the_oom_option(run, monkeypatch, report_oom):
    seen, original = [], tf.compat.v1.Session.run

    def spy(session, fetches, feed_dict=None, options=None, **rest):
        seen.append((options.timeout_in_ms, options.report_tensor_allocations_upon_oom))
        return original(session, fetches, feed_dict, options, **rest)

    def spy_on_callables(session, call):
        options = call.run_options
        seen.append((options.timeout_in_ms, options.report_tensor_allocations_upon_oom))
        return make(session, call)

    make = tf.compat.v1.Session._make_callable_from_options
    monkeypatch.setattr(tf.compat.v1.Session, "run", spy)
    monkeypatch.setattr(tf.compat.v1.Session, "_make_callable_from_options", spy_on_callables)
    once(runs.checkpoints(run)[0], session=SessionSettings(report_oom=report_oom))
    assert set(seen) == {(30_000, False), (86_400_000, report_oom), (3_600_000, report_oom)}


def test_an_error_in_post_processing_costs_only_that_checkpoint(run, trap, caplog):
    trap.write_text("finalize-31 raise")
    outcome = once(run, model="case_decode.Trapped")
    assert (outcome.failed, list(qualities(run))) == (1, [1, 61, 91])
    assert "DecodeFinalize failed with ZeroDivisionError: as asked" in caplog.text
    # A bare "31" also turns up in the time in the name of the events file.
    names = [path.name for path in (run / "decoder_dev").iterdir()]
    assert [sum(f"{step:08d}" in name for name in names) for step in STEPS] == [4, 0, 4, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model": "case_image.Digit"},
            r"unknown model .* case_image\.Digits, case_image\.DigitsEma",
        ),
        ({"model": "nowhere.Model"}, "no module nowhere"),
        ({"model": "../x.py"}, "not a model name"),
        ({"datasets": ["valid"]}, "no dataset 'valid'; it has: dev, test, train$"),
        ({"task": "digit"}, "has a single task"),
        ({"model": "case_decode.TwoTasks"}, "several tasks; .* one of: digit, parity"),
        ({"model": "case_decode.TwoTasks", "task": "odd"}, "no task 'odd'; .* digit, parity"),
        ({"model": "case_image.DigitsNoMetrics"}, r"ModelV2\.CreateDecoderMetrics\(\) returns no"),
        ({"model": "case_mt.Transformer"}, "not a checkpoint of this model: mt/.* is missing"),
        ({"override": "task.softmax.num_classes:7"}, r"shape \(10,\) where the model has \(7,\)"),
        ({"model": "case_image.DigitsEma"}, "ExponentialMovingAverage is missing"),
        ({"override": "task.nothing:1"}, "bad --model_params_override"),
        ({"model": "case_decode.Shuffled", "override": WHOLE_PASS}, "not resettable"),
        ({"keep_best": 1}, "needs --best_metric"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, options, message):
    with pytest.raises(BadInputError, match=message):
        once(run, **options)
    assert not qualities(run)


def test_a_path_that_the_run_mentions_is_suggested_and_not_run(run, tmp_path):
    source = tmp_path / "elsewhere" / "mentioned.py"
    source.parent.mkdir()
    source.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (run / "train" / "trainer_params.txt").write_text(f"model : 'mentioned.Model@{source}:3'\r\n")
    with pytest.raises(BadInputError, match=f"--model_path={source.parent}"):
        once(run)
    assert not (tmp_path / "ran").exists()


def test_a_trainer_that_ends_between_two_saves_ends_the_job(run):
    ended = threading.Event()
    ended.set()
    outcome = decode(support.settings(run, override="train.max_steps:101"), trainer_ended=ended)
    assert (outcome.reason, outcome.scored) == ("the trainer has ended", 4)
