"""Keeps the examples that an endless or shuffled input gave first, to score all checkpoints on.

The file is a TFRecord: a JSON header, then for each batch a JSON list of keys followed by one
TensorProto for each key.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from heartbeat.errors import BadInputError, OutputError, excerpt
from predictor import files
from predictor.checkpoints.scores import ScoreDirectory
from runner.decode.lingvo.program import DecodeInstance, DecodeProgram, Examples
from runner.decode.results import EXAMPLES_FILE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def _records(path: str) -> Any:
    """A closable iterator over a TFRecord file. A cut or damaged one raises DataLossError."""
    # An open file can be read after it is deleted.
    with files.local_copy(path) as local:
        return tf.compat.v1.io.tf_record_iterator(local)


class KeptExamples:
    """One dataset's kept examples, which are valid until the input's params or tensors change."""

    def __init__(self, directory: str, program: DecodeProgram, samples: int) -> None:
        self.path = os.path.join(directory, EXAMPLES_FILE)
        tensors = [(key, t.dtype.name, str(t.shape)) for key, t in sorted(program.inputs.items())]
        source = f"{program.task.input.params.ToText()}\n{tensors}\n{samples}"
        self._header = {
            "version": FORMAT_VERSION,
            "input": hashlib.sha256(source.encode(errors="replace")).hexdigest(),
        }
        self.exist = files.exists(self.path) and self._are_current(directory, program.inputs)

    @contextlib.contextmanager
    def of(self, instance: DecodeInstance) -> Iterator[Iterator[Examples]]:
        """Yields the kept examples. The first time, it reads the input and keeps what is used."""
        if self.exist:
            yield self._replay()
            return
        with contextlib.ExitStack() as stack:
            with self._writing():
                partial = stack.enter_context(files.replacing(self.path))
                writer = stack.enter_context(tf.io.TFRecordWriter(partial))
                writer.write(json.dumps(self._header))
            yield self._record(instance.read_input(), writer)
            with self._writing():
                stack.close()
        self.exist = True
        log.info("every checkpoint will be scored on the examples kept in %s", self.path)

    def _record(self, batches: Iterator[Examples], writer: Any) -> Iterator[Examples]:
        for batch in batches:
            with self._writing():
                writer.write(json.dumps(list(batch)))
                for value in batch.values():
                    writer.write(tf.make_tensor_proto(value).SerializeToString())
            yield batch

    def _replay(self) -> Iterator[Examples]:
        # On Python 3.10 an abandoned replay ends in a reference cycle, which would hold the file.
        with self._reading(), contextlib.closing(_records(self.path)) as reader:
            stored = itertools.islice(reader, 1, None)
            for keys in map(json.loads, stored):
                values = map(TensorProto.FromString, itertools.islice(stored, len(keys)))
                yield dict(zip(keys, map(tf.make_ndarray, values), strict=True))

    def _are_current(self, directory: str, keys: Collection[str]) -> bool:
        with self._reading(), contextlib.closing(_records(self.path)) as reader:
            header, stored_keys = (json.loads(next(reader, b"")) for _ in range(2))
        if header["version"] > FORMAT_VERSION:
            raise BadInputError(f"{self.path} has a newer format; upgrade tpu-decoder")
        # Beside scores, the job has checked the params, and lets through data that has only moved.
        if set(stored_keys) == set(keys) and ScoreDirectory(directory).scan():
            return True
        if header != self._header:
            log.warning("the input has changed, so new examples replace %s", self.path)
        return header == self._header

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError, ValueError) as error:
            raise BadInputError(
                f"cannot read {self.path} ({excerpt(files.reason(error))}); "
                "delete it and start again to draw new examples"
            ) from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except files.FILE_ERRORS as error:
            raise OutputError(
                f"cannot write {self.path}: {excerpt(files.reason(error))}"
            ) from error
