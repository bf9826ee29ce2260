"""A Lingvo model that reads a strip of digits: convolution, attention and beam search."""

from typing import Any

import lingvo.compat as tf
import numpy as np
from lingvo import model_registry
from lingvo.core import (
    base_input_generator,
    base_model,
    base_model_params,
    beam_search_helper,
    datasource,
    layers,
    metrics,
    optimizer,
    py_utils,
    schedule,
)
from lingvo.core.py_utils import NestedMap

from runner.demo import strips

_START, _END, _FIRST_DIGIT = 1, 2, 3
_VOCABULARY = _FIRST_DIGIT + 10
_STEPS = strips.MOST_DIGITS + 1
_FRAMES = strips.WIDTH - strips.HEIGHT + 1
_WIDTH = 96


def _ids(text: str) -> list[int]:
    ids = [_FIRST_DIGIT + int(digit) for digit in text]
    return ids + [_END] + [0] * (strips.MOST_DIGITS - len(ids))


def _text(ids: tf.Tensor) -> tf.Tensor:
    spelling = [""] * _FIRST_DIGIT + list("0123456789")
    return tf.strings.reduce_join(tf.gather(spelling, ids), axis=-1)


class StripInput(base_input_generator.BaseInputGenerator):
    @classmethod
    def Params(cls) -> Any:
        p = super().Params()
        p.Define("split", "train", "train, dev or test.")
        p.file_datasource = datasource.TFDatasetFnInput.Params().Set(shuffle_buffer_size=1)
        return p

    def LoadDataset(self) -> Any:
        def load() -> tuple[np.ndarray, np.ndarray]:
            images, texts = strips.strips(self.params.split)
            return images, np.array([_ids(text) for text in texts], np.int32)

        def rows(_: tf.Tensor) -> Any:
            # Loaded when first read, to keep megabytes of pixels out of the graph.
            images, labels = tf.numpy_function(load, [], [tf.uint8, tf.int32])
            images = tf.reshape(tf.cast(images, tf.float32), [-1, strips.HEIGHT, strips.WIDTH])
            numbers = tf.range(tf.shape(images)[0])
            return tf.data.Dataset.from_tensor_slices(
                NestedMap(image=images, labels=tf.reshape(labels, [-1, _STEPS]), number=numbers)
            )

        return tf.data.Dataset.range(1).flat_map(rows).batch(self.params.batch_size)

    def Reset(self, sess: Any = None) -> None:
        self.datasource.Reset(sess)


class ReaderTask(base_model.BaseTask):
    def __init__(self, params: Any) -> None:
        super().__init__(params)

        for name, inputs, outputs, activation in (
            ("window", strips.HEIGHT**2, _WIDTH, "RELU"),
            ("value", _WIDTH, _WIDTH, "RELU"),
            ("key", _WIDTH, _WIDTH, "NONE"),
            ("output", _WIDTH, _VOCABULARY, "NONE"),
        ):
            dense = layers.FCLayer.Params().Set(
                input_dim=inputs,
                output_dim=outputs,
                activation=activation,
                params_init=py_utils.WeightInit.Xavier(seed=self._seed(name)),
            )
            self.CreateChild(name, dense)
        self.CreateChild(
            "beam_search",
            beam_search_helper.BeamSearchHelper.Params().Set(
                num_hyps_per_beam=4,
                target_seq_len=_STEPS,
                target_sos_id=_START,
                target_eos_id=_END,
                force_eos_in_last_step=True,
            ),
        )

    def _CreateLayerVariables(self) -> None:
        super()._CreateLayerVariables()
        for name, rows in (("frame", _FRAMES), ("step", _STEPS), ("token", _VOCABULARY)):
            init = py_utils.WeightInit.Gaussian(0.3, self._seed(name))
            self.CreateVariable(name, py_utils.WeightParams([rows, _WIDTH], init, tf.float32))

    def _seed(self, name: str) -> int:
        # Under Lingvo's trainer, `random_seed` alone does not reach the weights.
        return int(py_utils.GenerateSeedFromName(f"{name}/{self.params.random_seed}"))

    def _encode(self, theta: NestedMap, image: tf.Tensor) -> NestedMap:
        """One frame for each position of a window that slides along the strip."""
        columns = tf.transpose(image / strips.INK, [0, 2, 1])
        windows = tf.concat([columns[:, i : i + _FRAMES] for i in range(strips.HEIGHT)], axis=2)
        features = self.window.FProp(theta.window, windows)
        return NestedMap(
            key=self.key.FProp(theta.key, features) + theta.frame,
            value=self.value.FProp(theta.value, features),
            padding=tf.zeros([_FRAMES, tf.shape(image)[0]]),
        )

    def _attend(self, theta: NestedMap, frames: NestedMap, queries: tf.Tensor) -> tuple[Any, Any]:
        """Logits and attention for `queries` of [batch, any number, width]."""
        attention = tf.nn.softmax(tf.matmul(queries, frames.key, transpose_b=True) / 3)
        return self.output.FProp(theta.output, tf.matmul(attention, frames.value)), attention

    def ComputePredictions(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        previous = tf.pad(input_batch.labels[:, :-1], [[0, 0], [1, 0]], constant_values=_START)
        queries = theta.step + 0.1 * tf.gather(theta.token, previous)
        logits, _ = self._attend(theta, self._encode(theta, input_batch.image), queries)
        return NestedMap(logits=logits)

    def ComputeLoss(self, theta: NestedMap, predictions: NestedMap, input_batch: NestedMap) -> Any:
        weights = tf.cast(input_batch.labels > 0, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=input_batch.labels, logits=predictions.logits
        )
        total = tf.reduce_sum(weights)
        return {"loss": (tf.reduce_sum(losses * weights) / total, total)}, {}

    def _read(self, theta: NestedMap, image: tf.Tensor) -> NestedMap:
        batch, beams = tf.shape(image)[0], self.beam_search.params.num_hyps_per_beam

        def begin(*_: Any) -> tuple[NestedMap, NestedMap]:
            first = NestedMap(
                log_probs=tf.zeros([batch * beams, _VOCABULARY]),
                atten_probs=tf.zeros([batch * beams, _FRAMES]),
            )
            return first, NestedMap(step=tf.constant(0))

        def advance(theta: Any, frames: Any, ids: Any, state: Any, *_: Any) -> tuple[Any, Any]:
            # Lingvo orders hypotheses by beam first, and then by example.
            queries = theta.step[state.step] + 0.1 * tf.gather(theta.token, ids[:, 0])
            queries = tf.transpose(tf.reshape(queries, [beams, batch, _WIDTH]), [1, 0, 2])
            logits, attention = (
                tf.reshape(tf.transpose(x, [1, 0, 2]), [batch * beams, -1])
                for x in self._attend(theta, frames, queries)
            )
            result = NestedMap(log_probs=tf.nn.log_softmax(logits), atten_probs=attention)
            return result, NestedMap(step=state.step + 1)

        found = self.beam_search.BeamSearchDecode(
            theta, self._encode(theta, image), 0, begin, advance, lambda t, f, ids, state: state
        )
        best = tf.reshape(found.topk_ids, [batch, beams, -1])[:, 0]
        return NestedMap(text=_text(best), log_prob=found.topk_scores[:, 0])

    def DecodeWithTheta(self, theta: NestedMap, input_batch: NestedMap) -> NestedMap:
        decoded = self._read(theta, input_batch.image)
        decoded.truth = _text(input_batch.labels)
        decoded.number = input_batch.number
        decoded.errors = tf.edit_distance(
            *(tf.strings.bytes_split(text).to_sparse() for text in (decoded.text, decoded.truth)),
            normalize=False,
        )
        return decoded

    def CreateDecoderMetrics(self) -> dict[str, Any]:
        names = "num_samples_in_batch", "exact_match", "digit_error_rate"
        return {name: metrics.AverageMetric() for name in names}

    def PostProcessDecodeOut(self, decoded: NestedMap, totals: dict[str, Any]) -> list[Any]:
        count, digits = len(decoded.text), sum(map(len, decoded.truth))
        totals["num_samples_in_batch"].Update(count)
        totals["exact_match"].Update(float(np.mean(decoded.text == decoded.truth)), count)
        totals["digit_error_rate"].Update(float(decoded.errors.sum()) / digits, digits)
        return [
            (f"strip {number}", {"truth": truth.decode(), "read": text.decode()})
            for number, truth, text in zip(decoded.number, decoded.truth, decoded.text, strict=True)
        ]

    def Inference(self) -> dict[str, Any]:
        image = tf.placeholder(tf.float32, [None, strips.HEIGHT, strips.WIDTH], name="image")
        return {"default": (dict(self._read(self.theta, image)), {"image": image})}


@model_registry.RegisterSingleTaskModel
class DigitStrips(base_model_params.SingleTaskModelParams):
    def _input(self, split: str) -> Any:
        return StripInput.Params().Set(
            name=split,
            split=split,
            num_samples=strips.SIZES[split],
            batch_size=32 if split == "train" else 100,
            resettable=split != "train",
        )

    def Train(self) -> Any:
        return self._input("train")

    def Dev(self) -> Any:
        return self._input("dev")

    def Test(self) -> Any:
        return self._input("test")

    def Task(self) -> Any:
        p = ReaderTask.Params().Set(name="reader", random_seed=7)
        p.eval.samples_per_summary = 0
        p.train.Set(
            # The first save is at step 1, so this ends on a save.
            max_steps=2001,
            save_interval_steps=200,
            async_checkpointing=False,
            optimizer=optimizer.Adam.Params(),
            learning_rate=0.001,
            lr_schedule=schedule.Constant.Params(),
        )
        return p
