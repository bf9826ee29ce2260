"""Reads a UniTransformer's variables into our layers, once a trial has shown that the two agree.

A builder is code, and can change the arithmetic in ways that no param shows. So a small copy of the
model, with random weights, is run both ways, and the model is taken only if the two agree.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor.backends import backend_for
from predictor.backends.base import BLOCK_SIZE
from predictor.checkpoints import restore
from predictor.engines.choose import choose
from predictor.engines.connect import connect
from predictor.engines.device import Weights
from predictor.engines.pjrt.runtime import runtimes
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation import search
from predictor.generation.capacity import Capacity
from predictor.generation.model_runner import ModelRunner
from predictor.generation.requests import Beam, Request
from predictor.generation.sampling import Draw
from predictor.generation.scheduler import Row, Stream, Table
from predictor.models.gshard import batches, unitransformer
from predictor.models.gshard.task import GShardTask, prompt_shapes, setting
from predictor.models.layered import NamedWeights

log = logging.getLogger(__name__)

_TRIAL_LENGTHS = (2, 5, 30, 150)
_TRIAL_CONTEXT = 192
_TRIAL_TOLERANCE = 2e-4


@dataclasses.dataclass(frozen=True)
class Translation:
    pattern: str
    """A variable's name in a checkpoint, with {} for its name within the task."""
    has_whole_timescales: bool

    def architecture(self, task: Any, context: int) -> Any:
        return unitransformer.from_params(task, context, self.has_whole_timescales)

    def read(self, task: Any, architecture: Any, prefix: str) -> NamedWeights:
        wanted = {
            name: restore.Weight(tf.TensorShape(shape), task.dtype)
            for name, shape in self.shapes(task, architecture).items()
        }
        with restore.opened(prefix, wanted, casts=True) as checkpoint:
            yield from self.weights(task, architecture, lambda n: checkpoint.reader.get_tensor(n))

    def shapes(self, task: Any, architecture: Any) -> dict[str, tuple[int, ...]]:
        parameters = unitransformer.stored_parameters(task, architecture).values()
        return {
            self.pattern.format(n): shape
            for p in parameters
            for n, shape in (p.sources or {}).items()
        }

    def weights(self, task: Any, architecture: Any, get: Callable[[str], Any]) -> NamedWeights:
        for name, each in unitransformer.stored_parameters(task, architecture).items():
            yield (
                name,
                each.join(*(get(self.pattern.format(source)) for source in each.sources or ())),
            )


def _shrink(model: Any, task: Any) -> None:
    builder = task.builder
    task.Set(num_transformer_layers=2, vocab_size=48, max_length=_TRIAL_CONTEXT)
    task.Set(decoder_max_steps=4, decoder_bos_id=0, decoder_eos_id=1)
    builder.Set(model_dim=32, ff_dim=64, attention_num_heads=4)
    for params in (model, task, builder):
        params.Set(dtype=tf.float32, fprop_dtype=tf.float32)
    if setting(builder, "attention_logits_dtype"):
        builder.attention_logits_dtype = tf.float32


def translation_that_agrees(model: GShardTask, compile_cache: bool) -> Translation | None:
    random = np.random.default_rng(0)
    prompts = [random.integers(2, 48, length).tolist() for length in _TRIAL_LENGTHS]
    try:
        small = GShardTask(model.spec, _shrink)
        computation = small.computation(prompt_shapes(len(prompts), max(_TRIAL_LENGTHS)), False)
    except BadInputError as error:
        log.debug("a small copy of %s cannot be built: %s", model.spec.name, error)
        return None
    shapes = {name: tuple(slot.weight.shape) for name, slot in computation.slots.items()}
    values = {
        name: random.normal("scale" in name, 0.3 if "scale" in name else 0.2, shape).astype("f")
        for name, shape in shapes.items()
    }
    embedding = unitransformer.EMBEDDING
    pattern = next((name.replace(embedding, "{}") for name in shapes if embedding in name), "")
    device = connect(choose(EngineSettings("session"), SessionSettings()))
    with (
        contextlib.closing(device),
        contextlib.closing(device.executor(Weights(computation.slots, values.__getitem__))) as own,
    ):
        own.restore(None)
        feeds = batches.pack(prompts, len(prompts), [max(_TRIAL_LENGTHS)])
        beams = [found[0] for found in batches.unpack(prompts, own.run(computation, feeds))]
    for has_whole_timescales in (True, False):
        translation = Translation(pattern, has_whole_timescales)
        architecture = translation.architecture(small.params, _TRIAL_CONTEXT)
        if translation.shapes(small.params, architecture) == shapes:
            named = translation.weights(small.params, architecture, values.__getitem__)
            if _scores_agree(architecture, named, prompts, beams, compile_cache):
                return translation
    return None


def _scores_agree(
    architecture: Any,
    named: NamedWeights,
    prompts: list[list[int]],
    beams: list[Beam],
    compile_cache: bool,
) -> bool:

    capacity = Capacity(_TRIAL_CONTEXT // BLOCK_SIZE, _TRIAL_CONTEXT, 1, (_TRIAL_CONTEXT,))
    runtime = runtimes("cpu", 1, 1, compile_cache)[0]
    runner = ModelRunner(architecture, backend_for("cpu", "float32"), capacity, runtime)
    runner.compile()
    weights, cache = runner.put(named), runner.new_cache()
    for prompt, beam in zip(prompts, beams, strict=True):
        stream = Stream([*prompt, *beam.ids], 0, None)
        stream.tables = [Table(list(range(capacity.blocks)))]
        cache, hidden = runner.forward(weights, cache, [Row(stream, 0, stream.tokens)])
        draws = [Draw(Request(prompt), 0, token) for token in beam.ids]
        columns = range(len(prompt) - 1, len(stream.tokens) - 1)
        tokens = runner.tokens(runner.sample(weights, hidden, columns, draws, 0), draws)
        score = search.score_of(sum(token.logprob for token in tokens), len(tokens) - 1)
        if not math.isclose(score, beam.score, abs_tol=_TRIAL_TOLERANCE):
            return False
    return True
