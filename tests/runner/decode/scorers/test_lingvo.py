"""A Lingvo run's loss, its scores on the user's files, and its other checkpointers."""

import json
import shutil

import case_mt
import pytest
import sacrebleu

from heartbeat.errors import BadInputError
from predictor import ModelSpec, Predictor
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import pick
from predictor.checkpoints.scores import ScoreDirectory
from predictor.engines.settings import EngineSettings
from runner.report.compare import compare
from runner.report.fields import fields_of
from runner.report.read import read_report
from tests import runs
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import examples, outputs, write_rows
from tests.runner.decode.support import DIGITS, STEPS, once, qualities
from tests.runner.predict import support as predicting

MT = "case_mt.Transformer"


def evaluated(model):
    """A log directory that Lingvo's own evaler has been through. It is shared."""
    source = runs.trained(model)

    def make(path):
        shutil.copytree(source / "train", path / "train")
        state = path / "train" / "checkpoint"
        state.write_text(state.read_text().replace(str(source), str(path)))
        override = "--model_params_override=task.eval.eval_all_checkpoints:True"
        runs.lingvo(model, path, "--job=evaler_dev", override)

    return runs.cached(f"evaler-{source.name}", model, make)


def score_files(directory):
    return {path.name: path.read_text() for path in directory.glob("eval_dev/score-*.txt")}


@pytest.mark.parametrize("model", [DIGITS, MT])
def test_the_loss_is_that_of_lingvos_evaler(model, tmp_path):
    theirs = score_files(evaluated(model))
    once(runs.trained(model), datasets=[], eval_datasets=["dev"], output_dir=tmp_path)
    assert len(theirs) == 4
    assert score_files(tmp_path) == theirs


def test_the_loss_compiles_too(tmp_path):
    options = {"datasets": [], "eval_datasets": ["dev"], "engine": EngineSettings("pjrt")}
    once(runs.checkpoints(runs.trained(DIGITS))[-1], output_dir=tmp_path, **options)
    ours, theirs = (qualities(each)[91]["eval/loss"] for each in (tmp_path, evaluated(DIGITS)))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_evalers_directory_is_carried_on_and_its_loss_stands_beside_the_decode(tmp_path):
    run = shutil.copytree(evaluated(DIGITS), tmp_path / "run")
    (run / "eval_dev" / "score-00000091.txt").unlink()
    assert read_report(str(run)).curves[0].metric == "eval/loss"
    assert once(run, eval_datasets=["dev"], keep_best=1, best_metric="eval/loss").scored == 5
    losses = {s: e.metrics["loss"] for s, e in ScoreDirectory(str(run / "eval_dev")).scan().items()}
    report = read_report(str(run))
    assert [curve.metric for curve in report.curves][:2] == ["eval/loss", "accuracy"]
    assert report.curves[0].points == losses
    shutil.rmtree(run / "train")
    assert pick(run, Policy.parse("best")).step == min(losses, key=losses.get)


def test_a_tasks_inference_is_scored_on_a_file(tmp_path):
    import case_keras

    rows = zip(case_keras.IMAGES[1500:].reshape(-1, 8, 8, 1), case_keras.LABELS[1500:], strict=True)
    path = write_rows(
        tmp_path / "dev.jsonl", [{"x": x.tolist(), "target": int(y)} for x, y in rows]
    )
    run = runs.new_run(DIGITS, tmp_path / "run")
    once(run)
    with pytest.raises(BadInputError, match="the scorer was the task itself and is examples"):
        once(run, examples=examples(path, "accuracy"))
    with decoding.running(run, examples=examples(path, "accuracy"), datasets=["mine"]) as job:
        assert job.outcome().reason == "training has finished, at max_steps=91"
    for step in STEPS:
        assert qualities(run, "mine")[step]["accuracy"] == pytest.approx(
            qualities(run)[step]["accuracy"]
        )


def test_the_stock_translation_task_translates_and_scores_text_files(tmp_path):
    run = runs.new_run(MT, tmp_path / "run", slice(1, None, 2))
    once(run)
    decoded = [fields_of(value) for value in outputs(run / "decoder_dev", 301)]
    sources, targets, answers = ([row[n] for row in decoded] for n in ("src", "tgt", "hyp0"))
    (tmp_path / "dev.en").write_text("\n".join(sources))
    (tmp_path / "dev.de").write_text("\n".join(targets))
    asked = examples(
        tmp_path / "dev.en", "bleu", references=[str(tmp_path / "dev.de")], batch_size=16
    )
    once(run, examples=asked, datasets=["text"])
    assert [row["answer"] for row in outputs(run / "decoder_text", 301)] == answers
    bleu = sacrebleu.corpus_bleu(answers, [targets]).score
    assert qualities(run, "text")[301]["bleu"] == pytest.approx(bleu)
    for dataset in ("dev", "text"):
        (difference,) = compare(read_report(str(run)), dataset, 101, 301).differences
        assert difference.uncertainty

    (tmp_path / "new.txt").write_text(f"{sources[0]}\n{'one ' * 1100}\n  {sources[1]} \n")
    written = predicting.predict(run, tmp_path / "new.txt", tmp_path / "out")
    assert written.outputs("translation") == answers[:2]
    assert "more than 1024 tokens" in json.dumps(written.errors)


def test_raw_text_is_cut_into_the_word_pieces_of_a_recipes_vocabulary(tmp_path):
    from lingvo.core import tokenizers

    from predictor.models.graphs import translation

    pieces = ["<unk>", "<s>", "</s>", "\u2581a", "\u2581ab", "\u2581", "a", "b", "c"]
    (vocabulary := tmp_path / "wpm.voc").write_text("\n".join(pieces) + "\n")
    with (tf1 := translation.tf1).Graph().as_default(), tf1.Session() as session:
        params = case_mt._tokenizer().Set(name="t", token_vocab_filepath=str(vocabulary))
        assert params.cls is tokenizers.VocabFileTokenizer
        ids, paddings = session.run(translation._encode(params.Instantiate(), ["abc  c", "a"]))
    assert ids[0].tolist() == [4, 8, 5, 8, 2]
    assert paddings[1].tolist() == [0, 0, 1, 1, 1]


def test_predictor_translates_too():
    with Predictor(ModelSpec(MT), checkpoint=runs.trained(MT)) as model:
        assert model.fetch_keys == ["score", "translation"]


def test_the_asynchronous_checkpointer_is_followed_while_it_deletes(tmp_path):
    settings = "async_checkpointing:True", "save_max_to_keep:1"
    override = ";".join(f"{scope}.{each}" for scope in ("train", "task.train") for each in settings)
    (tmp_path / "train").mkdir()
    with decoding.running(tmp_path, model=DIGITS, keep_best=9, best_metric="accuracy") as job:
        job.wait_for((tmp_path / "decoder_dev" / "params.txt").exists)
        runs.train(DIGITS, tmp_path, f"--model_params_override={override}")
        outcome = job.outcome()
    assert (outcome.failed, job.scored_steps[-1]) == (0, 91)
    assert len(job.scored_steps) > len(runs.checkpoints(tmp_path))


def test_object_based_checkpoints_are_named(tmp_path):
    runs.copy_checkpoint(decoding.digits_checkpoints()[0], tmp_path / "train" / "ckpt_V2")
    with pytest.raises(BadInputError, match=r"object-based.*--use_eager_v2_checkpoints"):
        once(tmp_path)
