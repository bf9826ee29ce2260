"""Which checkpoints are a run's live line, after its trainer has resumed from an earlier step."""

import pytest

from predictor.checkpoints.choose import LATEST
from predictor.checkpoints.follow import Follower, pick
from predictor.checkpoints.history import live_line, save_order
from predictor.checkpoints.layouts import Checkpoint
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.layouts.keras import KerasLayout
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from tests.predictor.checkpoints.folders import save, weights


def steps(checkpoints):
    return [each.step for each in checkpoints]


def line_of(seconds_by_step, size=1000, layout=KerasLayout(".keras")):  # noqa: B008
    found = [
        Checkpoint(step, f"/run/{step}", ((str(step), size, int(seconds * 1e9)),))
        for step, seconds in seconds_by_step.items()
    ]
    return steps(live_line(save_order(found, layout)))


@pytest.mark.parametrize(
    "seconds_by_step, live",
    [
        ({}, []),
        ({1: 0, 2: 60, 3: 120}, [1, 2, 3]),
        ({1: 0, 4: 60, 2: 120}, [1, 2]),
        ({1: 0, 4: 60, 2: 120, 3: 120.1}, [1, 2, 3]),
        ({1: 0, 4: 60, 2: 120, 5: 180}, [1, 2, 5]),
        ({1: 0, 9: 60, 5: 120, 7: 180, 3: 240}, [1, 3]),
        ({1: 0, 2: 0, 3: 0}, [1, 2, 3]),
    ],
)
def test_a_save_abandons_the_higher_steps_that_were_saved_before_it(seconds_by_step, live):
    assert line_of(seconds_by_step) == live


def test_a_copy_in_any_order_abandons_nothing_and_a_trainer_can_resume_in_it():
    assert line_of({1000: 0, 1500: 0.5, 500: 1}) == [500, 1000, 1500]
    assert line_of({1000: 0, 1500: 50, 500: 100}, size=10**9) == [500, 1000, 1500]
    assert line_of({1000: 0, 1500: 0.5, 500: 1, 1200: 60}) == [500, 1000, 1200]


def test_the_highest_saved_model_is_the_newest_whenever_it_arrived():
    assert line_of({2: 0, 1: 60}, layout=SAVED_MODEL) == [1, 2]


def test_latest_moves_to_a_resumed_trainers_checkpoint_once_that_is_whole(tmp_path):
    for step, age in ((100, 900), (400, 600)):
        save(tmp_path / f"checkpoint-{step}", weights(step), step, age)
    save(tmp_path / "checkpoint-150", weights(150), None, 300)
    follower = Follower(tmp_path, HUGGING_FACE)
    follower.scan()
    assert (steps(follower.live), steps(follower.abandoned)) == ([100, 400], [])
    assert pick(tmp_path, layout=HUGGING_FACE).step == 400
    save(tmp_path / "checkpoint-150", weights(150), 150, 300)
    follower.scan()
    assert (steps(follower.live), steps(follower.abandoned)) == ([100, 150], [400])
    assert steps(each.checkpoint for each in follower.candidates(LATEST)) == [150, 400, 100]
    assert pick(tmp_path, layout=HUGGING_FACE).step == 150
