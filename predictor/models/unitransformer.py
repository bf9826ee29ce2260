"""Runs Lingvo's UniTransformer on the one decoder, if that computes what the model's own code does.

A builder is code, and can change the arithmetic in ways that no param shows. So a small copy of the
model, with random weights, is run both ways, and the model is taken only if the two agree.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor.checkpoints import restore
from predictor.checkpoints.layouts import Run
from predictor.engines.choose import choose
from predictor.engines.device import Weights
from predictor.engines.pjrt import devices
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.language import batches, search
from predictor.language.architecture import BLOCK, Architecture
from predictor.language.batches import Beam
from predictor.language.family import Parts, Transformer, why_not_stepped
from predictor.language.prompts import PromptSettings
from predictor.language.requests import Request
from predictor.language.schedule import Row
from predictor.language.settings import Capacity, LanguageSettings
from predictor.models.gshard import GShardModel, prompt_shapes, setting

log = logging.getLogger(__name__)

_EMBEDDING = "dec_emb/w/embedding"
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "sqr_relu": "relu_squared", "silu": "silu"}
_TRIAL_LENGTHS = (2, 5, 30, 150)
_TRIAL_CONTEXT = 3 * BLOCK
_TRIAL_TOLERANCE = 2e-4


def stepped(
    model: GShardModel,
    run: Run | None,
    prompts: PromptSettings,
    language: LanguageSettings,
    engine: EngineSettings,
    session: SessionSettings,
) -> Transformer | str:
    """The model for the language engine, or else why each call must be a whole `DecodeIds`."""
    flags = why_not_stepped(engine, session) or devices.jax_problem()
    if model.beams > 1:
        reason = f"it searches with {model.beams} beams (task.decoder_beam_size)"
    elif model.rows_interact:
        reason = "it has experts or convolutions"
    elif flags:
        reason = f"the language engine is ruled out: {flags}"
    elif translation := _translation_that_agrees(model, engine.compile_cache):
        tokenizer = model.tokenizer(prompts, run)
        context = max(tokenizer.limit + model.steps, model.task.max_length)
        architecture = translation.architecture(model.task, context)
        read = functools.partial(translation.read, model.task, architecture)
        return Transformer(
            model.spec.name,
            architecture,
            read,
            lambda _: tokenizer,
            model.steps,
            model.task.dtype == tf.bfloat16,
        )
    else:
        reason = "its layers compute something that the language engine does not"
        log.info("%s runs a whole DecodeIds for each call, since %s", model.spec.name, reason)
    reason = f"{model.spec.name} does not run a step at a time, since {reason}"
    language.require_unused(reason)
    return reason


@dataclasses.dataclass(frozen=True)
class _Translation:
    pattern: str
    """A variable's name in a checkpoint, with {} for its name within the task."""
    has_whole_timescales: bool
    """Lingvo's own rotation rounds them down, where positions are integers."""

    def architecture(self, task: Any, context: int) -> Architecture:
        builder, gate = task.builder, "gelu" if task.gated_gelu else None
        gate = "silu" if task.gated_ffn_activation == "silu" else gate or task.gated_ffn_activation
        width = builder.attention_key_value_dim
        exponents = np.arange(0, width - 1, 2, dtype=np.float32) / np.float32(width)
        timescales = np.float32(builder.rope_emb_max_timescale) ** exponents
        frequencies = 1 / (np.floor(timescales) if self.has_whole_timescales else timescales)
        rotates = builder.use_rotary_position_emb and task.positional_embedding
        return Architecture(
            vocabulary=task.vocab_size,
            width=builder.model_dim,
            hidden=builder.ff_dim,
            layers=task.num_transformer_layers,
            heads=builder.attention_num_heads,
            memory_heads=builder.attention_num_memory_heads or builder.attention_num_heads,
            head_width=width,
            context=context,
            epsilon=builder.layer_norm_epsilon,
            # An activation that is a function gets a guess, which the trial then judges.
            activation=_ACTIVATIONS.get(gate or task.activation, "silu"),
            is_gated=bool(gate),
            output_scale=builder.model_dim**-0.5 if task.scale_decoder_outputs else 1.0,
            frequencies=tuple(frequencies.tolist()) if rotates else (),
            biases=("head",) * task.softmax_bias,
            has_position_table=task.positional_embedding,
            distances=0
            if task.positional_embedding
            else builder.relative_attention_max_distance + 1,
            extra_logit=builder.attention_extra_logit,
            logit_cap=task.softmax_logit_cap or 0.0,
        )

    def read(self, task: Any, architecture: Architecture, prefix: str) -> Parts:
        wanted = {
            name: restore.Weight(tf.TensorShape(shape), task.dtype)
            for name, shape in self.shapes(task, architecture).items()
        }
        with restore.opened(prefix, wanted, casts=True) as checkpoint:
            yield from self.parts(task, architecture, lambda n: checkpoint.reader.get_tensor(n))

    def shapes(self, task: Any, architecture: Architecture) -> dict[str, tuple[int, ...]]:
        recipes = _recipes(task, architecture)
        return {self.pattern.format(n): shape for _, of, _ in recipes for n, shape in of.items()}

    def parts(self, task: Any, architecture: Architecture, get: Callable[[str], Any]) -> Parts:
        for part, sources, join in _recipes(task, architecture):
            yield part, join(*(get(self.pattern.format(name)) for name in sources))


_Recipe = tuple[str, Mapping[str, tuple[int, ...]], Callable[..., np.ndarray]]
"""A part, the variables that it is made of with their shapes, and how."""


def _recipes(task: Any, a: Architecture) -> Iterator[_Recipe]:
    builder, width = task.builder, a.width

    def heads(count: int) -> tuple[int, ...]:
        return (count * a.head_width,) if builder.attention_combine_dims else (count, a.head_width)

    def rows(matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(width, -1).T

    yield "embedding", {_EMBEDDING: (a.vocabulary, width)}, np.asarray
    yield "final_norm", {"decoder/final_layer_norm/w/scale": (width,)}, np.asarray
    if task.softmax_bias:
        yield "head_bias", {"softmax_bias": (a.vocabulary,)}, np.asarray
    if task.positional_embedding and task.sinusoid_positional_embedding:
        yield "positions", {}, lambda: _sinusoids(a, task.pos_emb_max_timescale)
    elif task.positional_embedding:
        # Lingvo gives zeros to a position beyond its table.
        beyond = (0, a.context - task.max_length), (0, 0)
        table = {"dec_pos_emb/w/embedding": (task.max_length, width)}
        yield "positions", table, lambda learnt: np.pad(learnt, beyond)
    for n in range(a.layers):
        first, second = (f"decoder/layer_{2 * n + half:03d}" for half in (0, 1))
        attend, widen = f"{first}/dec_self_attention/w/w", f"{second}/dense_relu_dense/w/w"
        counts = {"q": a.heads, "k": a.memory_heads, "v": a.memory_heads}
        qkv = {attend + letter: (width, *heads(count)) for letter, count in counts.items()}
        ups = dict.fromkeys(
            [f"{widen}i_0", f"{widen}i_1"] if a.is_gated else [f"{widen}i"], (width, a.hidden)
        )
        yield f"{n}/attention_norm", {f"{first}/ln/w/scale": (width,)}, np.asarray
        yield f"{n}/qkv", qkv, lambda *each: a.fused(*map(rows, each))
        yield f"{n}/out", {f"{attend}o": (*heads(a.heads), width)}, lambda w: w.reshape(-1, width).T
        yield f"{n}/mlp_norm", {f"{second}/ln/w/scale": (width,)}, np.asarray
        yield f"{n}/up", ups, (lambda *each: a.gated(*map(rows, each))) if a.is_gated else rows
        yield f"{n}/down", {f"{widen}o": (a.hidden, width)}, np.transpose
        if a.distances:
            is_shared = builder.relative_attention_type == "bias_shared"
            owner = "decoder/layer_000" if is_shared else first
            name = f"{owner}/dec_self_attention/wrb{'_dec_self_attention_shared_var' * is_shared}"
            count = builder.relative_attention_num_buckets
            table = {f"{name}/wrb": (a.heads, count)}
            yield f"{n}/distance_bias", table, functools.partial(_by_distance, a.distances)


def _by_distance(distances: int, by_bucket: np.ndarray) -> np.ndarray:
    """Half of the buckets hold one distance each, and the rest ever more, as in T5."""
    count, distance = by_bucket.shape[1], np.arange(distances, dtype=np.float32)
    near = count // 2
    far = np.log(np.maximum(distance, near) / near) / np.log(distance[-1] / near) * (count - near)
    return by_bucket[:, np.minimum(np.minimum(distance, near) + far // 1, count - 1).astype(int)]


def _sinusoids(architecture: Architecture, longest: float) -> np.ndarray:
    rates = np.geomspace(1, 1 / longest, architecture.width // 2)
    angles = np.arange(architecture.context)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)


def _shrink(model: Any, task: Any) -> None:
    builder = task.builder
    task.Set(num_transformer_layers=2, vocab_size=48, max_length=_TRIAL_CONTEXT)
    task.Set(decoder_max_steps=4, decoder_bos_id=0, decoder_eos_id=1)
    builder.Set(model_dim=32, ff_dim=64, attention_num_heads=4)
    for params in (model, task, builder):
        params.Set(dtype=tf.float32, fprop_dtype=tf.float32)
    if setting(builder, "attention_logits_dtype"):
        builder.attention_logits_dtype = tf.float32


def _translation_that_agrees(model: GShardModel, compile_cache: bool) -> _Translation | None:
    random = np.random.default_rng(0)
    prompts = [random.integers(2, 48, length).tolist() for length in _TRIAL_LENGTHS]
    try:
        small = GShardModel(model.spec, _shrink)
        computation = small.computation(prompt_shapes(len(prompts), max(_TRIAL_LENGTHS)), False)
    except BadInputError as error:
        log.debug("a small copy of %s cannot be built: %s", model.spec.name, error)
        return None
    shapes = {name: tuple(slot.weight.shape) for name, slot in computation.slots.items()}
    values = {
        name: random.normal("scale" in name, 0.3 if "scale" in name else 0.2, shape).astype("f")
        for name, shape in shapes.items()
    }
    pattern = next((name.replace(_EMBEDDING, "{}") for name in shapes if _EMBEDDING in name), "")
    device = choose(EngineSettings("session"), SessionSettings()).connect()
    with (
        contextlib.closing(device),
        contextlib.closing(device.executor(Weights(computation.slots, values.__getitem__))) as own,
    ):
        own.restore(None)
        feeds = batches.pack(prompts, len(prompts), [max(_TRIAL_LENGTHS)])
        beams = [found[0] for found in batches.unpack(prompts, own.run(computation, feeds))]
    for has_whole_timescales in (True, False):
        translation = _Translation(pattern, has_whole_timescales)
        architecture = translation.architecture(small.task, _TRIAL_CONTEXT)
        if translation.shapes(small.task, architecture) == shapes:
            parts = translation.parts(small.task, architecture, values.__getitem__)
            if _scores_agree(architecture, parts, prompts, beams, compile_cache):
                return translation
    return None


def _scores_agree(
    architecture: Architecture,
    parts: Parts,
    prompts: list[list[int]],
    beams: list[Beam],
    compile_cache: bool,
) -> bool:
    from predictor.engines.pjrt.runtime import runtimes
    from predictor.language.model import LanguageModel
    from predictor.language.sampling import Draw

    blocks = tuple(range(_TRIAL_CONTEXT // BLOCK))
    capacity = Capacity(len(blocks), _TRIAL_CONTEXT, (), (_TRIAL_CONTEXT,))
    model = LanguageModel(
        architecture, "float32", capacity, runtimes("cpu", 1, 1, compile_cache)[0]
    )
    model.compile()
    weights, cache = model.put(parts), model.new_cache()
    for prompt, beam in zip(prompts, beams, strict=True):
        cache, hidden = model.prefill(weights, cache, Row(0, 0, (*prompt, *beam.ids), blocks))
        draws = [Draw(Request(prompt), 0, token) for token in beam.ids]
        tokens = model.choose(weights, hidden, draws, 0, len(prompt) - 1)
        score = search.score_of(sum(token.logprob for token in tokens), len(tokens) - 1)
        if not math.isclose(score, beam.score, abs_tol=_TRIAL_TOLERANCE):
            return False
    return True
