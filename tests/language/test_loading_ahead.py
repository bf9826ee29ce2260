"""While one checkpoint is scored, the next is loaded."""

import os
import threading

import numpy as np
import pytest

from predictor.checkpoints.scores import ScoreBook
from predictor.engines.pjrt.devices import DeviceMemory
from predictor.generation import engine
from predictor.generation.capacity import can_spare
from predictor.generation.settings import LanguageSettings
from predictor.generation.stepped import SteppedGenerator
from runner.decode.job import decode
from runner.decode.settings import DecodeSettings, ExamplesSettings
from tests.language.support import checkpoint, edited, made, running
from tests.processes import PATIENCE

STEPS = 80, 160, 240


@pytest.fixture(scope="module", autouse=True)
def programs():
    """While one engine is open, the others share its programs and need not load them."""
    with running(checkpoint(80)):
        yield


@pytest.fixture
def loads(monkeypatch):
    """The step of each checkpoint that is read, and whether that was ahead of its turn."""
    loads, restore = [], SteppedGenerator.restore

    def noted(self, path):
        is_ahead = threading.current_thread().name == "load ahead"
        loads.append((int(os.path.basename(path).partition("-")[2]), is_ahead))
        restore(self, path)

    monkeypatch.setattr(SteppedGenerator, "restore", noted)
    return loads


def losses(run, datasets=("dev",), spoil=lambda tensors: None):
    """By step, and the same for each dataset."""
    for step in STEPS:
        edited(checkpoint(step), run / f"checkpoint-{step}", *[spoil] * (step == 160))
    examples = ExamplesSettings(
        files=[str(made("fine_tune")[0] / "dev.jsonl")] * len(datasets),
        metrics=["loss"],
        batch_size=4,
        language=LanguageSettings(cache_mib=1),
    )
    decode(DecodeSettings(ckpt_dir=str(run), datasets=datasets, examples=examples, once=True))
    book = ScoreBook(str(run)).scan()
    first, *others = ({s: e.metrics["loss"] for s, e in book[d].items()} for d in datasets)
    assert all(each == pytest.approx(first) for each in others)
    return first


def right(*steps):
    return pytest.approx({s: made("fine_tune")[1][str(s)]["loss"] for s in steps}, rel=2e-3)


@pytest.mark.parametrize("datasets", [("dev",), ("dev", "test")])
def test_a_score_can_wait_for_the_next_load_and_each_is_read_once(
    tmp_path, loads, monkeypatch, datasets
):
    loaded, restore, submit = (
        threading.Condition(),
        SteppedGenerator.restore,
        SteppedGenerator.submit,
    )

    def restore_and_tell(self, path):
        restore(self, path)
        with loaded:
            loaded.notify_all()

    def submit_after_the_next(self, *arguments, **options):
        with loaded:
            assert loaded.wait_for(lambda: len(loads) >= min(self.weights.number + 2, 3), PATIENCE)
        return submit(self, *arguments, **options)

    monkeypatch.setattr(SteppedGenerator, "restore", restore_and_tell)
    monkeypatch.setattr(SteppedGenerator, "submit", submit_after_the_next)
    assert losses(tmp_path, datasets) == right(*STEPS)
    assert loads == [(80, False), (160, True), (240, True)]


def test_nothing_is_loaded_ahead_if_memory_is_short(tmp_path, loads, monkeypatch):
    monkeypatch.setattr(engine, "free_memory", lambda: 1000)
    assert losses(tmp_path) == right(*STEPS)
    assert loads == [(step, False) for step in STEPS]


def test_a_bad_checkpoint_fails_in_its_own_turn(tmp_path, caplog):
    found = losses(tmp_path, spoil=lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    assert found == right(80, 240) and "step 160 is not scored" in caplog.text


@pytest.mark.parametrize(
    "memory, fits",
    [
        (DeviceMemory(100, 50), True),
        (DeviceMemory(100, 65), False),
        (DeviceMemory(100, 50, is_shared=True), False),
    ],
)
def test_an_accelerator_keeps_room_for_its_work_and_for_a_trainer(memory, fits):
    assert can_spare(memory, 30) == fits
