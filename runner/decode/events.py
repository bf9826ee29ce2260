"""TensorBoard events, in which a checkpoint appears once however often the decoder is killed.

The message classes are TensorBoard's own, which need no TensorFlow.
"""

import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from predictor import files
from runner.rows import tfrecords

_PREFIX = "events.out.tfevents."
_SUFFIX = ".tpu-decoder"


class EventLog:
    """Appends to this process's own events file. A checkpoint's events have its score's time.

    No file is left open, since an object store, mounted or not, shows only closed files. In a
    bucket, where nothing can be appended, each checkpoint gets a file.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._path = ""
        self._texts: list[Summary] = []

    def add_text(self, tag: str, text: str) -> None:
        """Shows `text` in TensorBoard. It is written with the next checkpoint's events."""
        value = Summary.Value(tag=tag)
        value.tensor.dtype = DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(text.replace("\n", "  \n").encode(errors="replace"))
        self._texts.append(Summary(value=[value]))

    def add(self, summaries: Iterable[Summary], step: int, wall_time: float) -> None:
        events = [Event(wall_time=wall_time, summary=text) for text in self._texts]
        events += [Event(wall_time=wall_time, step=step, summary=s) for s in summaries]
        is_local = files.is_local(self._directory)
        if not (self._path and is_local):
            # TensorBoard reads a directory's files in the order of their names.
            self._path = os.path.join(self._directory, f"{_PREFIX}{time.time():.6f}{_SUFFIX}")
            events.insert(0, Event(wall_time=wall_time, file_version="brain.Event:2"))
        content = b"".join(tfrecords.framed(event.SerializeToString()) for event in events)
        if is_local:
            with open(self._path, "ab") as file:
                file.write(content)
        else:
            files.write_atomically(self._path, content)
        self._texts = []

    def drop_unpublished(self, published_at: Collection[float | None]) -> None:
        """Removes the events that a killed job wrote for a score that it never published.

        They can only be at the end of the newest file. `published_at` has the scores' times.
        """
        self._path = ""
        ours = [name for name in files.names_in(self._directory) if name.endswith(_SUFFIX)]
        if not ours:
            return
        path = os.path.join(self._directory, max(ours))
        total = keep = 0
        for total, record in enumerate(_records_until_damage(path), 1):
            if record and Event.FromString(record).wall_time in published_at:
                keep = total
        if keep == 0:
            files.remove(path)
        elif keep < total:
            kept = filter(None, itertools.islice(_records_until_damage(path), keep))
            files.write_atomically(path, b"".join(map(tfrecords.framed, kept)))


def _records_until_damage(path: str) -> Iterator[bytes | None]:
    """The file's records, and then None if it is cut short or damaged."""
    with files.open_to_read(path) as file:
        try:
            yield from tfrecords.records_in(file)
        except EOFError:
            yield None
