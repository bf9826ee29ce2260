"""Word-for-word translation with lingvo.tasks.mt. Dev: 203 sentences."""

import random

import case_common
import lingvo.compat as tf
from lingvo import model_registry
from lingvo.core import base_model_params, datasource, py_utils, tokenizers
from lingvo.tasks.mt import base_config, input_generator, model

_SOURCE = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_TARGET = ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]
_VOCAB_SIZE = 32
_WIDTH = 10


def _sentences(split):
    rng = random.Random(split)
    return [
        [rng.randrange(10) for _ in range(rng.randint(4, 8))]
        for _ in range(2000 if split == "train" else 203)
    ]


def _rows(split):
    for digits in _sentences(split):
        source = [3 + d for d in digits] + [2]
        target = [13 + d for d in digits]
        count = len(source)
        yield {
            "source_id": source,
            "source_padding": [0.0] * count,
            "target_id": [1, *target],
            "target_label": [*target, 2],
            "target_padding": [0.0] * count,
            "target_weight": [1.0] * count,
        }


def _records(split):
    return case_common.record_file(f"mt-{split}.tfrecord", lambda: _rows(split))


def _tokenizer():
    # U+2581 starts a word: the task's BLEU metric expects word pieces.
    words = ["\u2581" + w for w in _SOURCE + _TARGET]
    words += [f"\u2581pad{i}" for i in range(_VOCAB_SIZE - 3 - len(words))]
    return tokenizers.VocabFileTokenizer.Params().Set(
        token_vocab_filepath=case_common.vocab_file("mt.vocab", words),
        load_token_ids_from_vocab=False,
        vocab_size=_VOCAB_SIZE,
    )


class OrderedInput(input_generator.NmtInput):
    """Reads the records in file order through tf.data, so it can rewind."""

    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("path", "", "A TFRecord file.")
        p.file_datasource = datasource.TFDatasetFnInput.Params().Set(
            load_fn="Rows", shuffle_buffer_size=1
        )
        return p

    def Rows(self):
        def parse(records):
            def column(key, dtype, fill):
                spec = tf.io.FixedLenSequenceFeature([], dtype, True, fill)
                values = tf.io.parse_example(records, {key: spec})[key]
                return tf.cast(values, tf.int32) if dtype == tf.int64 else values

            return py_utils.NestedMap(
                src=py_utils.NestedMap(
                    ids=column("source_id", tf.int64, 0),
                    paddings=column("source_padding", tf.float32, 1.0),
                ),
                tgt=py_utils.NestedMap(
                    ids=column("target_id", tf.int64, 0),
                    labels=column("target_label", tf.int64, 0),
                    weights=column("target_weight", tf.float32, 0.0),
                    paddings=column("target_padding", tf.float32, 1.0),
                ),
            )

        p = self.params
        return tf.data.TFRecordDataset(p.path).batch(p.bucket_batch_limit[0]).map(parse)

    def Reset(self, sess=None):
        self.datasource.Reset(sess)


@model_registry.RegisterSingleTaskModel
class Transformer(base_model_params.SingleTaskModelParams):
    """Resettable dev input, samples_per_summary=0, last batch of 11."""

    MODEL_DIM, HIDDEN_DIM, HEADS, LAYERS = 32, 64, 2, 1
    STEPS, LEARNING_RATE = 301, 0.004

    def _Input(self, split):
        return OrderedInput.Params().Set(
            path=_records(split),
            tokenizer=_tokenizer(),
            resettable=split != "train",
            bucket_upper_bound=[_WIDTH],
            bucket_batch_limit=[32 if split == "train" else 16],
        )

    def Train(self):
        return self._Input("train")

    def Dev(self):
        return self._Input("dev")

    def Test(self):
        return self._Input("test")

    def Task(self):
        p = base_config.SetupTransformerParams(
            model.TransformerModel.Params(),
            name="mt",
            vocab_size=_VOCAB_SIZE,
            model_dim=self.MODEL_DIM,
            hidden_dim=self.HIDDEN_DIM,
            num_heads=self.HEADS,
            num_layers=self.LAYERS,
            learning_rate=1.0,
            warmup_steps=1,
            residual_dropout_prob=0.0,
        )
        p.encoder.token_emb.max_num_shards = 1
        p.decoder.token_emb.max_num_shards = 1
        p.decoder.softmax.num_shards = 1
        p.decoder.target_seq_len = 12
        p.decoder.beam_search.num_hyps_per_beam = 4
        p.eval.samples_per_summary = 0
        return case_common.short_run(p, self.STEPS, self.LEARNING_RATE)


@model_registry.RegisterSingleTaskModel
class TransformerRecords(Transformer):
    """Unmodified NmtInput, as real recipes use it: seeded, shuffled, endless.

    It reads the checkpoints that Transformer writes.
    """

    def _Input(self, split):
        return input_generator.NmtInput.Params().Set(
            file_pattern="tfrecord:" + _records(split),
            tokenizer=_tokenizer(),
            file_parallelism=1,
            file_buffer_size=64,
            num_samples=203,
            bucket_upper_bound=[_WIDTH],
            bucket_batch_limit=[16],
        )

    def Task(self):
        p = super().Task()
        p.eval.samples_per_summary = 203
        return p
