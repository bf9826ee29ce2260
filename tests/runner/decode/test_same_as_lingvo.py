import json
import shutil

import pytest

from heartbeat.errors import BadInputError
from predictor.tensors.json_codec import jsonable
from tests import runs
from tests.runner.decode import stock, support


def score_lines(path):
    return [line for line in path.read_text().split("\n") if not line.startswith("examples/sec")]


@pytest.mark.parametrize(
    ("model", "trained_as", "task", "lanes"),
    [
        ("case_image.Digits", None, "", 1),
        ("case_image.DigitsEma", None, "", 1),
        ("case_mt.Transformer", None, "", 1),
        ("case_mt.Transformer", None, "", 3),
        ("case_decode.Full", "case_image.Digits", "", 2),
        ("case_decode.TwoTasks", None, "parity", 1),
    ],
)
def test_scores_outputs_and_events_equal_the_stock_decoders(
    tmp_path, model, trained_as, task, lanes
):
    log_dir = stock.decoded(model, trained_as, task)
    outcome = support.once(
        log_dir, model=model, task=task, output_dir=tmp_path, parallel_checkpoints=lanes
    )

    name = "_".join(filter(None, ["decoder_dev", task]))
    ours, theirs = tmp_path / name, log_dir / name
    scores = sorted(path.name for path in theirs.glob("score-*"))
    assert len(scores) == outcome.scored >= 3
    assert sorted(path.name for path in ours.glob("score-*")) == scores
    for score in scores:
        assert score_lines(ours / score) == score_lines(theirs / score)
        step = int(score[6:-4])
        outputs = support.pickled_outputs(theirs, step)
        assert outputs
        assert support.pickled_outputs(ours, step) == outputs
        rows = map(json.loads, (ours / f"outputs-{step:08d}.jsonl").read_text().splitlines())
        assert [[row["key"], row["value"]] for row in rows] == jsonable(outputs)
    assert {p.name for p in ours.glob("decoder_out*")} == {
        p.name for p in theirs.glob("decoder_out*")
    }
    assert (ours / "processed_ckpts.txt").read_text() == (
        theirs / "processed_ckpts.txt"
    ).read_text()
    assert sorted(support.events(ours)) == sorted(support.events(theirs))

    def model_lines(directory):
        lines = (directory / "params.txt").read_text().splitlines()
        return [
            line for line in lines if not line.startswith("cluster.") and "decode_all" not in line
        ]

    assert model_lines(ours) == model_lines(theirs)


def test_the_averaged_weights_make_a_difference(tmp_path):
    log_dir = runs.trained("case_image.DigitsEma")
    support.once(log_dir, output_dir=tmp_path / "averaged")
    support.once(log_dir, model=support.DIGITS, output_dir=tmp_path / "raw")
    assert support.qualities(tmp_path / "averaged")[91] != support.qualities(tmp_path / "raw")[91]


def test_only_the_first_batch_gives_summaries_and_never_its_scalars(tmp_path):
    support.once(runs.trained(support.DIGITS), model="case_decode.Full", output_dir=tmp_path)
    tags = [tag for step, tag in support.events(tmp_path / "decoder_dev") if step == 91]
    assert sum("first_digit" in tag for tag in tags) == 1
    assert tags.count("from_post_process") == 1
    assert not any("per_batch" in tag for tag in tags)


def test_a_directory_that_lingvo_began_is_resumed_after_a_move(tmp_path, expected):
    log_dir = shutil.copytree(stock.decoded(support.DIGITS), tmp_path / "moved")
    directory = log_dir / "decoder_dev"
    # Lingvo was killed after its third score, before it had listed that checkpoint.
    listed = (directory / "processed_ckpts.txt").read_text().splitlines(keepends=True)
    (directory / "processed_ckpts.txt").write_text("".join(listed[:2]))
    for name in ("score-00000091.txt", "decoder_out_000000091", "decoder_out_000000061"):
        (directory / name).unlink()
    untouched = (directory / "score-00000031.txt").read_bytes()

    assert support.once(log_dir).scored == 2

    assert support.qualities(log_dir) == expected
    assert support.processed(directory) == support.STEPS
    assert (directory / "score-00000031.txt").read_bytes() == untouched
    assert (directory / "decoder_out_000000061").exists()


def test_a_run_of_the_eager_trainer_is_scored_once_its_model_is_named(tmp_path):
    flags = "--mode=sync", "--job=trainer_client", "--use_eager"
    log_dir = runs.cached(
        f"eager-seed{runs.SEED}",
        support.DIGITS,
        lambda path: runs.lingvo(support.DIGITS, path, *flags, program=runs.SEEDED),
    )
    with pytest.raises(BadInputError, match="pass --model"):
        support.once(log_dir, model="", output_dir=tmp_path)
    support.once(log_dir, model=support.DIGITS, output_dir=tmp_path)
    scores = support.qualities(tmp_path)
    assert sorted(scores) == [0, 30, 60, 90, 91]
    assert scores[91]["accuracy"] > scores[0]["accuracy"] + 0.1
