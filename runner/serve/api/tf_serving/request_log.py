"""Writes a sample of a model's requests and answers as PredictionLogs, in TFRecord files."""

import contextlib
import glob
import logging
import os
import queue
import random
import time
from concurrent import futures
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from heartbeat.errors import BadInputError, excerpt
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.batching import merge
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE
from runner.serve.api.tf_serving import protos
from runner.serve.requests.inference import InferenceRequest
from runner.serve.settings import LogSettings

log = logging.getLogger(__name__)

FILE_BYTES = 64 << 20
FILES_KEPT = 16
_MOST_WAITING = 1024
_WAITING_BYTES = 256 << 20
_CLOSING_SECONDS = 10.0


class RequestLog:
    """Writes from its own thread. If that falls behind, requests go unlogged instead of waiting."""

    def __init__(self, settings: LogSettings, model_name: str) -> None:
        self.settings = settings
        self._stem = f"{os.path.abspath(settings.prefix)}-{model_name}-v1-"
        self._waiting: queue.Queue[tuple | None] = queue.Queue(_MOST_WAITING)
        self._bytes_added = self._bytes_done = self._file_bytes = 0
        self._writer: Any = None
        self._trouble = ""
        try:
            os.makedirs(directory := os.path.dirname(self._stem), exist_ok=True)
            if not os.access(directory, os.W_OK):
                raise PermissionError(f"{directory} is not writable")
        except (OSError, ValueError) as error:
            raise BadInputError(f"cannot log requests to {settings.prefix}: {error}") from error
        self._writing = in_daemon_thread("request log", self._write_all)

    def should_log(self) -> bool:
        return random.random() < self.settings.rate

    def add(
        self, model: str, step: int, request: InferenceRequest, feeds: Tensors, outputs: Tensors
    ) -> bool:
        """Queues a record, or returns False if the queue is full. For the event loop only."""
        size = sum(merge.measure(each)[1] for each in (feeds, outputs))
        if self._bytes_added - self._bytes_done > _WAITING_BYTES or self._waiting.full():
            return False
        self._bytes_added += size
        names = request.method, request.signature_name or DEFAULT_SIGNATURE
        self._waiting.put_nowait((size, int(time.time()), model, step, *names, feeds, outputs))
        return True

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put(None, timeout=_CLOSING_SECONDS)
        futures.wait([self._writing], _CLOSING_SECONDS)

    def _write_all(self) -> None:
        while entry := self._waiting.get():
            try:
                self._write(self._record(*entry[1:]))
                self._trouble = ""
            except Exception as error:
                if self._trouble != (cause := excerpt(files.reason(error))):
                    log.warning("cannot log requests to %s: %s", self.settings.prefix, cause)
                self._trouble = cause
                self._close_file()
            self._bytes_done += entry[0]
        self._close_file()

    def _write(self, record: bytes) -> None:
        if self._writer is None:
            for old in sorted(glob.glob(f"{glob.escape(self._stem)}*.tfrecord"))[: 1 - FILES_KEPT]:
                files.remove(old)
            self._writer = tf.io.TFRecordWriter(f"{self._stem}{time.time_ns()}.tfrecord")
            self._file_bytes = 0
        self._writer.write(record)
        self._file_bytes += len(record)
        if self._file_bytes >= FILE_BYTES:
            self._close_file()
        elif self._waiting.empty():
            self._writer.flush()

    def _close_file(self) -> None:
        if writer := self._writer:
            self._writer = None
            with contextlib.suppress(*files.FILE_ERRORS):
                writer.close()

    def _record(
        self,
        seconds: int,
        model: str,
        step: int,
        method: str,
        signature: str,
        feeds: Tensors,
        outputs: Tensors,
    ) -> bytes:
        record = prediction_log_pb2.PredictionLog()
        metadata, entry = record.log_metadata, getattr(record, f"{method}_log")
        metadata.timestamp_secs = seconds
        metadata.sampling_config.sampling_rate = self.settings.rate
        for spec in (metadata.model_spec, entry.request.model_spec, entry.response.model_spec):
            spec.name, spec.signature_name = model, signature
        metadata.model_spec.version.value = entry.response.model_spec.version.value = step
        if method == "predict":
            for protos_by_name, tensors in (
                (entry.request.inputs, feeds),
                (entry.response.outputs, outputs),
            ):
                for name, value in tensors.items():
                    protos.fill(protos_by_name[name], name, value, True)
        else:
            for example in feeds["inputs"]:
                entry.request.input.example_list.examples.add().MergeFromString(example)
            protos.fill_result(entry.response.result, outputs)
        return record.SerializeToString()
