"""The job's model, and the one checkpoint that answers every row. Only a graph needs TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from predictor import files
from predictor.checkpoints.find import fingerprint_at, locate
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts import Layout
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.engines.choose import Engine, choose, worker_of
from predictor.generation.generator import Supervision
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import holds_layered_model, open_model
from predictor.models.signatures import SignatureModel, with_signatures
from predictor.tensors.signature import Signature
from runner.predict.settings import PredictSettings
from runner.rows import checkpoint
from runner.rows.writer import Rows


class HeldModel(Protocol):
    @property
    def source(self) -> Any:
        """What a Predictor in another process opens: a path, or an InferenceGraph."""

    @property
    def checkpoint(self) -> str | None: ...

    @property
    def engine(self) -> Engine: ...

    @property
    def signature(self) -> Signature:
        """The one to run. Its `has_effects` is known."""

    def identity(self) -> dict[str, Any]:
        """What must be the same when a job resumes, wherever the files lie by then."""

    def fingerprint(self, path: str) -> str | None: ...

    def require_runnable(self, fetches: Sequence[str]) -> None: ...

    def open(self, device: Any, supervision: Supervision) -> Any:
        """An instance with no weights yet, which has `run(signature, feeds, fetches)`."""


@dataclasses.dataclass(frozen=True)
class HeldFolder:
    """A Hugging Face checkpoint."""

    model: SignatureModel
    layout: Layout
    checkpoint: str
    engine: Engine
    signature: Signature

    @property
    def source(self) -> str:
        return self.checkpoint

    def identity(self) -> dict[str, Any]:
        model, prompts = self.model, self.model.options.prompts
        base = model.adapted_folder and model.base_fingerprint and model.base_fingerprint()
        return {
            "graph": [model.name, model.dtype, base, prompts.tokenizer, prompts.prefix_max_len],
            "model flags": dict(model.identity),
            "checkpoint": self.fingerprint(self.checkpoint),
        }

    def fingerprint(self, path: str) -> str:
        return fingerprint_at(path, self.layout)

    def require_runnable(self, fetches: Sequence[str]) -> None:
        """Its engine runs every fetch."""

    def open(self, device: Any, supervision: Supervision) -> Any:
        return self.model.open(device, supervision)


@contextlib.contextmanager
def held_model(settings: PredictSettings, rows: Rows, reader: str) -> Iterator[HeldModel]:
    """Reads no weights. `reader` names the process that will; empty if it sees what we do."""
    if not holds_layered_model(path := settings.ckpt_dir):
        from runner.predict.graph import held_graph

        settings.language.require_unused("this is not a Hugging Face model")
        engine = choose(settings.engine, settings.session, exact=True)
        reader = worker_of(settings.engine, settings.session) or reader
        with held_graph(settings, engine, rows, reader) as graph:
            yield graph
        return
    with files.reading(path):
        layout = layout_for(path, settings.policy, settings.checkpoint_pattern) or BUNDLE
    options = ModelOptions(
        spec=settings.model,
        inference_graph=settings.inference_graph,
        prompts=settings.prompts,
        language=settings.language,
        engine=settings.engine,
        session=settings.session,
    )
    with checkpoint.held(path, rows, reader, settings.policy, "", layout) as held:
        model = with_signatures(
            open_model(locate(path, layout), Capability.PREDICT, options, layout, held)
        )
        yield HeldFolder(model, layout, held, model.engine(), model.signature(settings.subgraph))
