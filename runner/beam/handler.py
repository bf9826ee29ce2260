"""Predictor as a model handler for Beam's RunInference."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from apache_beam.ml.inference.base import ModelHandler, PredictionResult

from heartbeat.errors import BadInputError, DecoderError
from predictor import Predictor, files
from predictor.checkpoints.choose import LATEST, Policy
from predictor.checkpoints.layouts.saved_model import is_saved_model
from predictor.engines.instance import as_tensors
from predictor.folder_predictor import checkpoint_in
from predictor.models.graphs.load import checkpoint_at, version_at
from predictor.models.open import holds_layered_model
from runner.rows.batches import Batching, BatchRunner, RowShapes


class PredictorRunner(BatchRunner):
    """A Predictor's default subgraph, as a function of examples."""

    def __init__(self, predictor: Predictor, batching: Batching) -> None:
        shapes = RowShapes(predictor.feed_specs(), predictor.fetch_specs(), batching)
        super().__init__(
            lambda feeds, keys: as_tensors(keys, predictor.run_feeds(keys, feeds)),
            shapes,
            batching,
            predictor.has_effects(),
        )
        self.predictor = predictor


class PredictorHandler(ModelHandler[Mapping[str, Any], PredictionResult, PredictorRunner]):
    """Maps an example, {feed: value}, to a PredictionResult whose inference is {fetch: array}.

    `model` is a path or a ModelSpec, as for Predictor, which also gets `predictor_options`.
    A bad example fails its batch, or with `return_errors` has a ValueError as its inference.
    """

    def __init__(
        self,
        model: Any,
        fetch_keys: str | Sequence[str] = (),
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        batch_size: int = 64,
        batch_safe: bool = False,
        whole_feeds: bool = False,
        return_errors: bool = False,
        **predictor_options: Any,
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise BadInputError("batch_size must be 1 or more")
        policy = Policy.parse(str(predictor_options.get("follow", LATEST)))
        if isinstance(model, str | os.PathLike) and holds_layered_model(files.absolute(model)):
            model, checkpoint = (
                checkpoint_in(files.absolute(checkpoint or model), policy)[1].path,
                None,
            )
        elif isinstance(model, str | os.PathLike):
            model = version_at(model, policy)
            if files.is_directory(model) and not is_saved_model(model):
                checkpoint = checkpoint or model
        self._model = model
        # Chosen here, or workers that start at different times would each take their newest.
        self._checkpoint = checkpoint_at(checkpoint, policy) if checkpoint else None
        keys = (fetch_keys,) if isinstance(fetch_keys, str) else tuple(fetch_keys)
        self._batching = Batching(keys, batch_size, whole_feeds, batch_safe)
        self._return_errors = return_errors
        self._predictor_options = predictor_options

    def load_model(self) -> PredictorRunner:
        predictor = Predictor(self._model, checkpoint=self._checkpoint, **self._predictor_options)
        return PredictorRunner(predictor, self._batching)

    def run_inference(
        self,
        batch: Sequence[Mapping[str, Any]],
        model: PredictorRunner,
        inference_args: dict[str, Any] | None = None,
    ) -> Iterable[PredictionResult]:
        results = []
        for example, answer in zip(batch, model.answer(batch)[0], strict=True):
            inference: Any
            if isinstance(answer, DecoderError):
                # TensorFlow's own errors do not survive pickling.
                inference = BadInputError(str(answer))
                if not self._return_errors:
                    raise inference
            else:
                # A view would keep its whole batch in memory.
                inference = {key: np.array(value) for key, value in answer.items()}
            results.append(PredictionResult(example, inference, model.predictor.checkpoint))
        return results

    def validate_inference_args(self, inference_args: dict[str, Any] | None) -> None:
        if inference_args:
            raise BadInputError("PredictorHandler takes no inference_args; put feeds in examples")

    def batch_elements_kwargs(self) -> Mapping[str, Any]:
        size = self._batching.batch_size
        return {"min_batch_size": size, "max_batch_size": size}

    def get_metrics_namespace(self) -> str:
        return "Predictor"
