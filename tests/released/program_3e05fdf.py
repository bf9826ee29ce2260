"""Uses the Python surface of release 3e05fdf, and passes with it. Never adapt it to a change.

Its arguments are a run of the digits model and an empty directory.
"""

import importlib
import sys
import threading

import numpy as np

import predictor
from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import BadFeedError, ModelSpec, Predictor, predictor_runner_base
from predictor.batching import Batcher, BatchSettings, DeadlineError, OverloadedError
from predictor.engines.settings import EngineSettings
from predictor.models import ModelSpec as SameModelSpec
from predictor.sessions import SessionSettings
from runner.beam import PredictorHandler
from runner.decode.job import decode
from runner.decode.settings import DecodeSettings
from runner.startup import StartupSettings

run, out = sys.argv[1:]
image = np.full((8, 8, 1), 0.5, np.float32)

for name in ("LoadInferenceGraph", "PredictorRunnerBase", "slowest_ops", "write_trace"):
    assert callable(getattr(predictor, name))
assert callable(importlib.import_module("runner.cli.main").main)
importlib.import_module("runner.cli.beam_worker")
assert ModelSpec is SameModelSpec and issubclass(DeadlineError, TimeoutError)
assert issubclass(OverloadedError, Exception)

with Predictor(run) as model, Predictor(run, engine="pjrt", device_type="cpu") as compiled:
    logits = model.Run("logits", normalized_image=image)
    np.testing.assert_allclose(compiled.Run("logits", normalized_image=image), logits, atol=1e-4)
    assert model.checkpoint.endswith("ckpt-00000091") and model.subgraphs == ["default"]
    spec = model.feed_specs()["normalized_image"]
    assert (spec.dtype.name, spec.shape) == ("float32", (8, 8, 1)) and spec.name.endswith(":0")
    assert str(spec) == "float32 of shape [8, 8, 1]"
    assert model.prepare("logits", "normalized_image")(image).tolist() == logits.tolist()
    assert model.first_non_finite({"normalized_image": image}) is None
    for call, error in (
        (lambda: model.Run("logits", normalized_image=1), BadFeedError),
        (lambda: model.Load(out), BadCheckpointError),
        (lambda: Predictor(run, engine="none"), BadInputError),
    ):
        try:
            call()
        except error as raised:
            assert type(raised).__name__ == error.__name__
        else:
            raise AssertionError(error)

with Batcher(lambda feeds: {"y": feeds["x"] * 2}, BatchSettings(max_batch_size=4)) as batcher:
    assert batcher({"x": [1, 2]}, timeout=60)["y"].tolist() == [2, 4]

handler = PredictorHandler(run, "logits", batch_size=2)
(result,) = handler.run_inference([{"normalized_image": image}], loaded := handler.load_model())
assert result.inference["logits"].tolist() == logits.tolist()
assert result.model_id == loaded.predictor.checkpoint


class Digits(predictor_runner_base.PredictorRunnerBase):
    def InputGenerator(self):
        yield image

    def RunBatch(self, output_dir, batch):
        self.found = self._predictor.Run("logits", normalized_image=batch[0][1])


(digits := Digits(f"{run}/train/ckpt-00000091")).Run()
assert digits.found.tolist() == logits.tolist()

settings = DecodeSettings(
    ckpt_dir=run,
    model=ModelSpec("case_image.Digits"),
    output_dir=out,
    once=True,
    keep_best=1,
    best_metric="accuracy",
    best_lower_is_better=False,
    engine=EngineSettings("session"),
    session=SessionSettings("", 600.0, False),
    startup=StartupSettings(stall_timeout=600),
)
outcome = decode(settings, None, threading.Event())
assert (outcome.reason, outcome.scored, outcome.failed) == ("handled what was there", 4, 0)
print("all is as it was")
