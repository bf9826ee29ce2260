"""The stored form of scores, ours and Lingvo's. Reading them unpickles nothing.

A checkpoint counts as scored once its score file is whole. Our record of it is written just before.
When a step is scored again with other content, the earlier record stays as a replaced one.
"""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.checkpoints.layouts import BASE, Checkpoint, Layout, same_fingerprint
from predictor.checkpoints.layouts.bundle import BundleLayout
from predictor.tensors.json_codec import jsonable

FORMAT_VERSION = 1
"""Of a record, of the outputs file that it names, and of the list of abandoned steps."""

DIRECTORY_PREFIX = "decoder_"
EVAL_DIRECTORY_PREFIX = "eval_"
EVAL_METRIC_PREFIX = "eval/"
"""What the metrics of an `eval_<dataset>` directory are called beside the decoder's."""
PROCESSED_FILE = "processed_ckpts.txt"
ABANDONED_FILE = "abandoned.json"
BOOKKEEPING = ("examples/sec", "total_samples", "num_samples_in_batch")
"""Tags that every score has, and that say nothing of quality."""

_SCORE_FILE = re.compile(r"score-([0-9]+)\.txt")
_RECORD_FILE = re.compile(r"record-([0-9]+)\.json")
_REPLACED_FILE = re.compile(r"record-[0-9]+\.replaced-\w+\.json")


def score_file(global_step: int) -> str:
    return f"score-{global_step:08d}.txt"


def record_file(step: int) -> str:
    return f"record-{step:08d}.json"


def outputs_file(step: int) -> str:
    return f"outputs-{step:08d}.jsonl"


def replaced_file(name: str, fingerprint: str) -> str:
    """The name that a record or an outputs file takes when other content is scored at its step."""
    stem, suffix = os.path.splitext(name)
    return f"{stem}.replaced-{hashlib.sha256(fingerprint.encode()).hexdigest()[:12]}{suffix}"


@dataclasses.dataclass(frozen=True)
class Score:
    """One checkpoint's result on one dataset. Lingvo's have only the steps and the metrics."""

    step: int
    """The step in the checkpoint's name."""
    global_step: int
    """The step stored inside it, after which Lingvo names the score file."""
    metrics: dict[str, float]
    fingerprint: str | None = None
    checkpoint: str | None = None
    model: str | None = None
    outputs: str | None = None
    """The name of its JSON Lines file, if the task has outputs."""
    examples: float | None = None
    seconds: float | None = None
    time: float | None = None
    """When it was published, in seconds since the epoch."""
    params: str | None = None
    """A digest of the params that can alter a score, which `params.txt` lists."""
    engine: str | None = None
    signatures: dict[str, str] | None = None
    """sacrebleu's, for the metrics that it computed."""
    stamps: str | None = None
    """For a checkpoint in a bucket, a digest of its files' names, sizes and times."""

    @property
    def quality(self) -> dict[str, float]:
        return {tag: value for tag, value in self.metrics.items() if tag not in BOOKKEEPING}

    @property
    def is_of_the_base(self) -> bool:
        """Whether it is the score of the model that the run was fine-tuned from."""
        return self.checkpoint == BASE.prefix

    def is_of(self, checkpoint: Checkpoint, layout: Layout) -> bool:
        """Whether this very content was scored. Raises UnreadableCheckpointError."""
        if self.fingerprint is None:
            return self.step == checkpoint.step
        # A store's times show every write, so there they spare a download.
        if self.stamps and self.stamps == stamps_in_bucket(checkpoint):
            return True
        # An older record's fingerprint has only samples, which a later save may leave as they were.
        is_sampled = "." not in self.fingerprint and not isinstance(layout, BundleLayout)
        if is_sampled and self.time and layout.saved_at(checkpoint) / 1e9 > self.time:
            return False
        return layout.matches(checkpoint, self.fingerprint)


def stamps_in_bucket(checkpoint: Checkpoint) -> str | None:
    """The value of `Score.stamps`."""
    if not files.in_bucket(checkpoint.prefix):
        return None
    return hashlib.sha256(ascii(checkpoint.stamps).encode()).hexdigest()[:32]


def score_text(metrics: Iterable[tuple[str, float]]) -> str:
    return "\n".join(f"{tag}: {value:.8g}" for tag, value in metrics)


def parse_score_text(text: str) -> dict[str, float]:
    """Raises ValueError if a line is not `tag: number`."""
    pairs = (line.rsplit(":", 1) for line in text.splitlines() if line.strip())
    return {tag.strip(): float(value) for tag, value in pairs}


def record_text(score: Score) -> str:
    record = {"version": FORMAT_VERSION, **dataclasses.asdict(score)}
    return json.dumps(jsonable(record), indent=1) + "\n"


def parse_record(text: str | bytes) -> Score:
    """Raises ValueError, KeyError or TypeError if damaged, and BadInputError if too new."""
    record = json.loads(text)
    if record["version"] > FORMAT_VERSION:
        raise BadInputError(f"a record has format version {record['version']}; upgrade tpu-decoder")
    # Older records lack these.
    record = dict.fromkeys(["params", "engine", "signatures", "stamps"]) | record
    fields = {field.name: record[field.name] for field in dataclasses.fields(Score)}
    fields["metrics"] = {tag: float(value) for tag, value in dict(record["metrics"]).items()}
    return Score(**fields)


def abandoned_text(steps: Iterable[int]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "steps": sorted(steps)}) + "\n"


def _parse_abandoned(content: bytes) -> frozenset[int]:
    stored = json.loads(content)
    if stored["version"] > FORMAT_VERSION:
        raise BadInputError(f"it has format version {stored['version']}; upgrade tpu-decoder")
    return frozenset(map(int, stored["steps"]))


def output_line(key: Any, value: Any) -> bytes:
    row = json.dumps({"key": jsonable(key), "value": jsonable(value)}, ensure_ascii=False)
    # A lone surrogate becomes its JSON escape.
    return row.encode(errors="backslashreplace") + b"\n"


def read_outputs(path: str) -> Iterator[tuple[Any, Any]]:
    """The keys and values in an outputs file. Raises BadInputError at a damaged line."""
    with files.open_to_read(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                yield row["key"], row["value"]
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise BadInputError(
                    f'line {number} of {path} is not a JSON object with "key" and "value": '
                    + excerpt(line.decode(errors="replace").strip(), 80)
                ) from error


class ScoreDirectory:
    """Reads one `decoder_<dataset>` directory, each file once. Not thread-safe."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._watch = files.DirectoryWatch(path, PROCESSED_FILE)
        self._read: dict[str, tuple[tuple[int, int], Any]] = {}
        self._scores: dict[int, Score] = {}
        self.replaced: Sequence[Score] = ()
        """The last scan's scores of checkpoints whose step was used again, oldest first."""
        self.abandoned: frozenset[int] = frozenset()
        """The last scan's steps whose checkpoints a resumed trainer has left behind."""
        self._entries = 0

    def scan(self) -> dict[int, Score]:
        """The whole scores by step, in order: the very same dict until one changes."""
        if not self._watch.may_have_changed(self._entries):
            return self._scores
        try:
            with files.one_look():
                return self._scan()
        except BaseException:
            self._watch.doubt()
            raise

    def _scan(self) -> dict[int, Score]:
        names = files.names_in(self.path)
        self._entries = len(names)
        self._read = {name: self._read[name] for name in names if name in self._read}
        stock, records, replaced = {}, {}, []
        for name in names:
            if match := _SCORE_FILE.fullmatch(name):
                stock[int(match[1])] = self._parsed(name, _parse_score_file)
            elif match := _RECORD_FILE.fullmatch(name):
                records[int(match[1])] = self._parsed(name, parse_record)
            elif _REPLACED_FILE.fullmatch(name) and (old := self._parsed(name, parse_record)):
                replaced.append(old)
        claimed = {record.global_step if record else step for step, record in records.items()}
        scores = {
            step: Score(step, step, metrics)
            for step, metrics in stock.items()
            if metrics and step not in claimed
        }
        for step, record in records.items():
            if record and _ends_alike(stock.get(record.global_step), record.metrics):
                scores[step] = record
        if scores != self._scores:
            self._scores = dict(sorted(scores.items()))
        abandoned = ABANDONED_FILE in names and self._parsed(ABANDONED_FILE, _parse_abandoned)
        self.abandoned = frozenset(abandoned or ()).intersection(scores)
        # Content that has come back has a current score again.
        current = {(step, score.fingerprint) for step, score in scores.items()}
        replaced = [old for old in replaced if (old.step, old.fingerprint) not in current]
        replaced.sort(key=lambda old: old.time or 0)
        if replaced != list(self.replaced):
            self.replaced = replaced
        return self._scores

    def _parsed(self, name: str, parse: Any) -> Any:
        """The file's content, or None if it is half written or gone. A failed read raises."""
        path = os.path.join(self.path, name)
        try:
            with files.as_os_errors():
                stamp = files.stamp(path)
                if name not in self._read or self._read[name][0] != stamp:
                    with files.open_to_read(path) as file:
                        self._read[name] = stamp, parse(file.read())
        except BadInputError as error:
            raise BadInputError(f"{path}: {error}") from error
        except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
            return None
        return self._read[name][1]


def _parse_score_file(content: bytes) -> dict[str, float]:
    return parse_score_text(content.decode("utf-8-sig"))


def _ends_alike(stored: dict[str, float] | None, recorded: dict[str, float]) -> bool:
    """Whether a score file is whole, which a file system without atomic rename does not ensure."""
    if not stored:
        return False
    return score_text(list(stored.items())[-1:]) == score_text(list(recorded.items())[-1:])


def with_eval(decoded: dict[int, Score], evaluated: dict[int, Score]) -> dict[int, Score]:
    """One dataset's scores, with those that an evaler gave the same weights."""
    merged = dict(decoded)
    for step, score in evaluated.items():
        metrics = {EVAL_METRIC_PREFIX + tag: value for tag, value in score.quality.items()}
        own = decoded.get(step) or dataclasses.replace(score, metrics={})
        fingerprints = own.fingerprint, score.fingerprint
        if None in fingerprints or same_fingerprint(*fingerprints):
            merged[step] = dataclasses.replace(own, metrics=own.metrics | metrics)
    return dict(sorted(merged.items()))


class ScoreBook:
    """Reads the scores of every dataset under an output directory. Not thread-safe."""

    def __init__(self, output_dir: str) -> None:
        self.output_dir = output_dir
        self._watch = files.DirectoryWatch(output_dir)
        self._entries = 0
        self._directories: dict[str, ScoreDirectory] = {}
        self._merged: dict[str, tuple[object, object, dict[int, Score]]] = {}
        self._replaced: dict[str, Sequence[Score]] = {}

    def directories(self, label: str) -> list[str]:
        """Those of a label that the last scan found, the decoder's first."""
        names = DIRECTORY_PREFIX + label, EVAL_DIRECTORY_PREFIX + label
        return [self._directories[name].path for name in names if name in self._directories]

    def abandoned(self, label: str) -> frozenset[int]:
        """The last scan's steps whose checkpoints a resumed trainer has left behind."""
        names = DIRECTORY_PREFIX + label, EVAL_DIRECTORY_PREFIX + label
        directories = filter(None, map(self._directories.get, names))
        return frozenset(step for directory in directories for step in directory.abandoned)

    def replaced(self, label: str) -> Sequence[Score]:
        """The last scan's scores whose step was used again: the same list until it changes."""
        own, evalers = (
            directory.replaced if (directory := self._directories.get(prefix + label)) else ()
            for prefix in (DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX)
        )
        if not evalers:
            return own
        both = [*own, *(with_eval({}, {each.step: each})[each.step] for each in evalers)]
        both.sort(key=lambda score: score.time or 0)
        if both != self._replaced.get(label):
            self._replaced[label] = both
        return self._replaced[label]

    def scan(self) -> dict[str, dict[int, Score]]:
        """Scores by label (`<dataset>[_<task>]`), then by step."""
        if self._watch.may_have_changed(self._entries):
            try:
                self._list()
            except BaseException:
                self._watch.doubt()
                raise
        read = {name: directory.scan() for name, directory in self._directories.items()}
        scores = {}
        for label in sorted({name.partition("_")[2] for name in read}):
            decoded = read.get(DIRECTORY_PREFIX + label)
            if evaluated := read.get(EVAL_DIRECTORY_PREFIX + label):
                last = self._merged.get(label)
                if not last or last[0] is not decoded or last[1] is not evaluated:
                    self._merged[label] = decoded, evaluated, with_eval(decoded or {}, evaluated)
                scores[label] = self._merged[label][2]
            elif decoded is not None:
                scores[label] = decoded
        return scores

    def _list(self) -> None:
        with files.one_look():
            names = files.names_in(self.output_dir)
            self._directories = {
                name: self._directories.get(name) or ScoreDirectory(path)
                for name in names
                if name.startswith((DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX))
                and files.is_directory(path := os.path.join(self.output_dir, name))
            }
        self._entries = len(names)
