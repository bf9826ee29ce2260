"""The reference: Lingvo's `DecodeIds` in a plain session, with none of this project in between."""

import importlib

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from absl import flags
from lingvo import model_registry
from lingvo.core import cluster_factory, py_utils


def _params(model, override):
    importlib.import_module(model.partition(".")[0])
    flags.FLAGS.mark_as_parsed()
    params = model_registry.GetParams(model, None)
    params.FromText(override)
    return params


def save_random_weights(model, prefix, override=""):
    with tf.Graph().as_default(), cluster_factory.SetEval(True), tf1.Session() as session:
        tf1.set_random_seed(1)
        params = _params(model, override)
        # With a seed of the task's, all weights of one shape would be equal.
        params.task.random_seed = None
        params.Instantiate()
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver().save(session, str(prefix), write_meta_graph=False)


class PlainDecoder:
    def __init__(self, model, checkpoint, longest, batch_size=0, override=""):
        with tf.Graph().as_default(), cluster_factory.SetEval(True):
            task = _params(model, override).Instantiate().GetTask()
            self._beams = task.params.decoder_beam_size
            width = -(-longest // self._beams) * self._beams
            self._shape = batch_size or task.params.batch_size, width
            self._ids, self._positions = (tf1.placeholder(tf.int32, self._shape) for _ in range(2))
            target = py_utils.NestedMap(
                ids=self._ids, segment_pos=self._positions, segment_ids=tf.ones(self._shape)
            )
            found = task.DecodeIds(task.theta, py_utils.NestedMap(tgt=target))
            self._fetches = found.topk_ids, found.topk_lens, found.topk_scores
            self._session = tf1.Session()
            tf1.train.Saver().restore(self._session, str(checkpoint))

    def decode(self, prompts):
        """For each list of ids, each beam's continuation and score."""
        results = []
        for start in range(0, len(prompts), self._shape[0]):
            batch = prompts[start : start + self._shape[0]]
            ids, positions = np.zeros((2, *self._shape), np.int32)
            for row, prompt in enumerate(batch):
                ids[row, -len(prompt) :] = prompt
                positions[row, -len(prompt) :] = range(len(prompt))
            found, lengths, scores = self._session.run(
                self._fetches, {self._ids: ids, self._positions: positions}
            )
            for row, prompt in enumerate(batch):
                beams = range(row * self._beams, (row + 1) * self._beams)
                results.append(
                    [(found[b, len(prompt) : lengths[b]].tolist(), scores[b]) for b in beams]
                )
        return results
