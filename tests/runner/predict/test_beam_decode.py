"""A backlog that is decoded on Beam leaves the files that one process leaves."""

import json
import re

import pytest
from absl import flags
from absl.testing import flagsaver

from heartbeat.errors import BadInputError
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.models import ModelSpec
from runner.beam.cluster import Cluster
from runner.beam.decode import decode_on_beam
from runner.beam.decode_tasks import Decode, task_of
from runner.beam.exchange import Exchange
from runner.cli.beam_options import QUIET_WORKERS
from tests import runs
from tests.language import support as language
from tests.processes import PATIENCE
from tests.runner.decode import support
from tests.runner.decode.scorers.support import examples

HERE = ["--runner=DirectRunner"]


def on_beam(run, arguments=HERE, once=True, **options):
    settings = support.settings(run, once=once, **options)
    return decode_on_beam(settings, Cluster(arguments, PATIENCE, QUIET_WORKERS))


def contents(output_dir):
    """Every file of the decoders' directories, less the times and the directory's own name."""
    found = {}
    for directory in output_dir.glob("decoder_*"):
        found[directory.name, "events"] = support.events(directory)
        for path in directory.rglob("*"):
            if path.is_file() and not path.name.startswith("events.out."):
                content = path.read_bytes().replace(bytes(output_dir), b"")
                content = re.sub(rb'(examples/sec"?|"seconds"|"time"): [^\n]*', b"", content)
                found[str(path.relative_to(output_dir))] = content
    return found


def assert_same_as_in_one_process(tmp_path, arguments, **options):
    run = runs.trained(support.DIGITS)
    here = support.once(run, output_dir=tmp_path / "here", **options)
    there = on_beam(run, arguments, output_dir=tmp_path / "there", **options)
    assert here == there
    assert contents(tmp_path / "here") == contents(tmp_path / "there")
    return there


def test_worker_processes_leave_the_same_files_in_step_order(tmp_path, caplog):
    caplog.set_level("INFO", "runner")
    options = {"datasets": ["dev", "test"], "keep_best": 1, "best_metric": "accuracy"}
    outcome = assert_same_as_in_one_process(tmp_path, ["--direct_num_workers=2"], **options)
    assert (outcome.scored, outcome.failed) == (8, 0)
    # The first checkpoint settles each dataset's examples.
    assert "handing 6 decodes to Beam" in caplog.text
    assert support.event_steps(tmp_path / "there" / "decoder_test") == support.STEPS


@pytest.mark.parametrize(
    ("model", "wanted"), [("Full", "decoder_out_000000091.count"), ("StopsEarly", "*.history.txt")]
)
def test_what_a_task_writes_itself_arrives(tmp_path, model, wanted):
    assert_same_as_in_one_process(tmp_path, HERE, model=f"case_decode.{model}")
    assert list((tmp_path / "there").rglob(wanted))


def test_an_endless_input_gives_every_worker_the_same_examples(tmp_path):
    run = runs.new_run(support.DIGITS, tmp_path / "run")
    options = {"model": "case_decode.Shuffled", "override": "task.eval.samples_per_summary:64"}
    threads = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
    assert on_beam(run, threads, **options).scored == 4
    keys = [support.output_keys(run / "decoder_dev", step) for step in support.STEPS]
    assert len(keys[0]) == 64
    assert keys == keys[:1] * 4
    with pytest.raises(BadInputError, match="nosame_examples"):
        on_beam(run, same_examples=False, **options)


def test_a_damaged_checkpoint_costs_only_itself_and_is_all_that_the_next_job_does(tmp_path, caplog):
    run = runs.new_run(support.DIGITS, tmp_path / "run")
    data = next((run / "train").glob("ckpt-00000031.data-*"))
    whole = data.read_bytes()
    data.write_bytes(whole[:100])
    outcome = on_beam(run)
    assert (outcome.scored, outcome.failed) == (3, 1)
    assert "dev step 31 is not scored" in caplog.text
    data.write_bytes(whole)
    assert on_beam(run).scored == 1
    assert on_beam(run).scored == 0
    assert support.processed(run / "decoder_dev") == [1, 61, 91, 31]
    record = json.loads((run / "decoder_dev" / "record-00000031.json").read_text())
    assert record["checkpoint"] == str(run / "train" / "ckpt-00000031")
    assert not list(run.rglob("*.partial"))


def test_another_models_checkpoints_are_bad_input(tmp_path):
    run = runs.new_run(support.DIGITS, tmp_path / "run", slice(1))
    with pytest.raises(BadInputError, match="shape"):
        on_beam(run, override="task.softmax.num_classes:11")


def test_a_worker_gets_the_flags_that_lingvo_was_given(tmp_path):
    exchange, prefix = Exchange(str(tmp_path)), str(support.digits_checkpoints()[0])
    exchange.open()
    exchange.put("tasks/one", task_of("dev", str(tmp_path), pick(prefix), prefix))
    with flagsaver.flagsaver():
        flags.FLAGS(["test", "--noenable_asserts"])
        work = Decode(ModelSpec(support.DIGITS), support.settings(tmp_path), exchange)
    with flagsaver.flagsaver(enable_asserts=True):
        work.setup()
        list(work.process("one"))
        work.teardown()
        assert not flags.FLAGS.enable_asserts
    assert exchange.get("results/one").fields["examples"] == 297


def test_a_worker_takes_a_language_models_type_from_the_job(tmp_path):
    source = language.made("fine_tune")[0]
    settings = support.settings(source / "run", examples=examples(source / "dev.jsonl", "loss"))
    work = Decode(settings.model, settings, Exchange(str(tmp_path)), HUGGING_FACE)
    work.setup()
    scorer, instance, _ = work._build(settings.dataset_names[0], str(tmp_path), "bfloat16")
    instance.close()
    work.teardown()
    assert "scorer.dtype : bfloat16" in scorer.params


def test_beam_follows_no_run(tmp_path):
    with pytest.raises(BadInputError, match="add --once"):
        on_beam(tmp_path, once=False)
