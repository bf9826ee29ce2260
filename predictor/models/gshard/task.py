"""A GShard language model's `DecodeIds`, as a computation for any engine."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from lingvo.core import cluster_factory, py_utils

from heartbeat.errors import BadInputError
from predictor.checkpoints.layouts import Run
from predictor.engines.variables import initial_value
from predictor.models import ModelSpec
from predictor.models.graphs import registered, trained_params
from predictor.models.user_code import model_code
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import find_tokenizer
from predictor.xla import pure
from predictor.xla.lower import Shapes

# The default of Lingvo's gshard_lm_decode.
_PREFIX_MAX_LEN = 1024
# GShard's layers keep what they are decoding in a class attribute.
_tracing = threading.RLock()


def is_language_model(spec: ModelSpec) -> bool:
    return _has_decode_ids(registered.task_params(spec, registered.model_params(spec, None)))


def _has_decode_ids(task: Any) -> bool:
    return hasattr(task.cls, "DecodeIds") and "decoder_beam_size" in task and "builder" in task


def prompt_shapes(batch_size: int, width: int) -> Shapes:
    """Right-aligned ids, and each row's length."""
    return ((batch_size, width), np.dtype(np.int32)), ((batch_size,), np.dtype(np.int32))


class GShardTask:
    """Thread-safe. It traces the model when first asked for a shape, and allocates no weights."""

    def __init__(self, spec: ModelSpec, edit: Callable[[Any, Any], None] | None = None) -> None:
        """`edit` may change the params of the model and of its task."""
        self.spec = spec
        # Lingvo only annotates partitions for a TPU, and its own decoder builds for one too.
        self._cluster = registered.decoder_cluster().Set(
            xla_device="tpu", enable_asserts=False, enable_check_numerics=False
        )
        self._model_params = registered.model_params(spec, None, self._cluster)
        self.params = task = registered.task_params(spec, self._model_params)
        if not _has_decode_ids(task):
            raise BadInputError(
                f"{spec.name} is not a GShard language model: "
                f"its task, {task.cls.__name__}, has no DecodeIds that continues prompts"
            )
        if edit:
            edit(self._model_params, task)
        self.vocabulary = Vocabulary(task.vocab_size, task.decoder_bos_id, task.decoder_eos_id)
        self.beams: int = task.decoder_beam_size
        self.steps: int = task.decoder_max_steps
        if self.beams < 1 or self.steps < 1:
            raise BadInputError("decoder_beam_size and decoder_max_steps must be at least 1")
        self.batch_size = max(int(task.batch_size or 1), 1)
        mesh = setting(task.builder, "device_mesh_shape")
        self.partitions = int(math.prod(mesh) if mesh else task.builder.num_devices or 1)
        self.rows_interact = any(
            setting(task, name) for name in ("moe", "conv_kernel_size", "multi_dconv_head_att")
        )
        """Whether a result can depend on the other prompts in its batch, or on its padding."""
        learned = setting(task, "positional_embedding") and not setting(
            task, "sinusoid_positional_embedding"
        )
        self.longest_prompt = _PREFIX_MAX_LEN
        if learned:
            # A position beyond the table silently gets an embedding of zeros.
            room = task.max_length - self.steps
            self.longest_prompt = room if room >= self.beams else task.max_length
        self.identity = [spec.name, spec.task, spec.params_override, self.beams, self.steps]
        self.identity += [
            f"{key}:{value}"
            for key, _, value in spec.trained
            if trained_params.is_of_the_model(key)
        ]
        self._graph = tf.Graph()
        self._task: Any = None
        self._traced: dict[Shapes, tuple[list[tf.Tensor], list[tf.Tensor]]] = {}
        self._computations: dict[tuple[Shapes, bool], pure.Computation] = {}

    def tokenizer(self, settings: PromptSettings, run: Run | None = None) -> Tokenizer:
        """One that is only found in the run leaves prompts of ids as they are without it."""
        folders = [run.log_dir, run.train_dir] if run else []
        found = find_tokenizer(folders, settings.tokenizer, settings.spm_model)
        limit = settings.prefix_max_len or self.longest_prompt
        keeps_ids = not (settings.spm_model or settings.tokenizer)
        return Tokenizer(settings, self.vocabulary, limit, found, keeps_ids)

    def computation(self, shapes: Shapes, sharded: bool) -> pure.Computation:
        """Its outputs are each beam's ids, length and score, with a row for each prompt."""
        sharded = sharded and self.partitions > 1
        if (shapes, sharded) not in self._computations:
            with _tracing:
                if shapes not in self._traced:
                    self._traced[shapes] = self._trace(shapes)
                feeds, outputs = self._traced[shapes]
                computation = pure.computation_of(feeds, outputs, sharded=sharded)
                self._computations[shapes, sharded] = computation
        return self._computations[shapes, sharded]

    def random_value(self, name: str) -> np.ndarray:
        """Of a weight of a computation that has been traced."""
        return initial_value(self._graph, name)

    def _trace(self, shapes: Shapes) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        (batch_size, width), _ = shapes[0]
        with (
            model_code(f"building DecodeIds of {self.spec.name}"),
            self._graph.as_default(),
            cluster_factory.Cluster(self._cluster),
        ):
            if self._task is None:
                self._task = self._model_params.Instantiate().GetTask(self.spec.task or None)
            with self._graph.name_scope(f"decode_{batch_size}x{width}"):
                feeds = [tf1.placeholder(dtype, shape) for shape, dtype in shapes]
                batch = _input_batch(feeds[0], feeds[1], py_utils.FPropDtype(self._task.params))
                found = self._task.DecodeIds(self._task.theta, batch)
                return feeds, [
                    tf.reshape(found.topk_ids, [batch_size, self.beams, -1]),
                    tf.reshape(found.topk_lens, [batch_size, self.beams]),
                    tf.reshape(tf.cast(found.topk_scores, tf.float32), [batch_size, self.beams]),
                ]


def setting(params: Any, name: str) -> Any:
    return params.Get(name) if name in params else None


def _input_batch(ids: tf.Tensor, lengths: tf.Tensor, dtype: tf.DType) -> Any:
    positions = tf.range(ids.shape[1])[None] - (ids.shape[1] - lengths[:, None])
    target = py_utils.NestedMap(
        ids=ids,
        labels=tf.zeros_like(ids),
        segment_ids=tf.cast(positions >= 0, dtype),
        segment_pos=tf.maximum(positions, 0),
    )
    return py_utils.NestedMap(tgt=target, src=target.Transform(tf.zeros_like))
