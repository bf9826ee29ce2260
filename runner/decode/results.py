"""Writes one dataset's results: whole files only, and the score last."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Protocol

from tensorboard.compat.proto.summary_pb2 import Summary

from heartbeat.errors import BadCheckpointError, BadInputError, OutputError, TransientError, excerpt
from predictor import files
from predictor.checkpoints import best, scores
from predictor.checkpoints.layouts import Checkpoint, Layout, Run, same_fingerprint
from predictor.checkpoints.scores import Score
from predictor.models import params_text
from runner.decode import provenance
from runner.decode.events import EventLog

log = logging.getLogger(__name__)

EXAMPLES_FILE = "examples.tfrecord"
_PROCESSED = scores.PROCESSED_FILE
_REVISION = "scorer.revision"
_OURS = re.compile(
    r"(score|record|outputs)-\d+(\.replaced-\w+)?\.\w+"
    r"|decoder_out_\d+.*|events\.out\..*|processed_ckpts\.txt|abandoned\.json"
)


@dataclasses.dataclass(frozen=True)
class Result:
    """Everything to be published for one checkpoint."""

    checkpoint: Checkpoint
    fingerprint: str
    global_step: int
    model: str
    examples: float | None
    seconds: float
    summaries: Sequence[Summary]
    outputs: Sequence[tuple[Any, Any]]
    extra_summaries: Sequence[Summary] = ()
    finalize: Callable[[str], None] = lambda path: None
    """A task's DecodeFinalize, given the path of its `decoder_out` file."""
    signatures: dict[str, str] | None = None
    modules: Mapping[str, Mapping[str, str]] | None = None
    """The user's modules that a scorer function imported: each one's `path` and `digest`."""


class Publisher(Protocol):
    directory: str

    def publish(self, result: Result) -> Score: ...


class Results:
    """The one writer of a `decoder_<dataset>` directory.

    One thread at a time may publish, while another calls `has` or reads `scores`.
    """

    def __init__(
        self, directory: str, params: str, engine: str, layout: Layout, rescore: bool = False
    ) -> None:
        """Refuses scores that other `params` made. With `rescore` it sets them aside instead.

        `require_run` sets aside the scores of an earlier revision of the scorer, without `rescore`.
        """
        self.directory = directory
        self._engine = engine
        self._layout = layout
        self._rescore = rescore
        self._events = EventLog(directory)
        self._lock_file: IO[bytes] | None = None
        self._events_are_clean = self._is_of_the_run = self._has_params = False
        self.was_corrected = False
        """Whether the scores of an earlier revision of the scorer have been set aside."""
        try:
            files.make_directory(directory)
            self._lock_file = _lock(directory)
            files.remove_partials(directory)
            self._provenance = provenance.Provenance(params)
            best.make_safe(directory, layout)
            self._read()
            stored = provenance.stored_params(directory) if self.scores else None
            self._is_outdated = _is_of_an_earlier_revision(stored or {}, params_text.parse(params))
            is_comparable = self.scores and not self._is_outdated
            if is_comparable and (changes := self._provenance.differences(directory)):
                self._set_aside_or_refuse(f"were made with other params: {changes}", EXAMPLES_FILE)
            self._clean_events()
        except files.FILE_ERRORS as error:
            self.close()
            raise self._unwritable(error) from error
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()

    @property
    def newest_step(self) -> int | None:
        """The highest step that has a score and that the trainer has not abandoned."""
        return max(self.scores.keys() - self.abandoned, default=None)

    def require_run(self, run: Run, found: Sequence[Checkpoint]) -> bool:
        """Refuses the scores of another run. Returns whether any scores were set aside."""
        if self._is_of_the_run:
            return False
        other = None
        # Scores inside a run go wherever it goes.
        if found and os.path.dirname(self.directory) != run.log_dir:
            scored_at = [
                *self._processed.values(),
                *(s.checkpoint or "" for s in self.scores.values()),
            ]
            if other := provenance.other_run(
                run,
                self._layout,
                found,
                self.scores,
                filter(None, scored_at) if self.scores else (),
            ):
                self._set_aside_or_refuse(f"are of another run, {other}")
        is_set_aside = other is not None or self._is_outdated
        if self._is_outdated and other is None:
            self.start_again("were made before the scorer was corrected")
        self._is_outdated = False
        if found or not self.scores:
            self._write_params()
        self._is_of_the_run = bool(found)
        return is_set_aside

    def start_again(self, why: str) -> None:
        """Sets the scores aside. The checkpoints that `best/` holds are scored again too."""
        self._set_aside(why)
        self.was_corrected = True

    def _write_params(self) -> None:
        if self._has_params:
            return
        try:
            files.write_atomically(self._path(provenance.INPUTS_FILE), self._provenance.inputs_text)
            files.write_atomically(self._path(provenance.PARAMS_FILE), self._provenance.text)
        except files.FILE_ERRORS as error:
            raise self._unwritable(error) from error
        self._events.add_text(provenance.PARAMS_FILE, self._provenance.text)
        self._has_params = True

    def _read(self) -> None:
        stored = scores.ScoreDirectory(self.directory)
        self.scores = dict(stored.scan())
        self.replaced = stored.replaced
        self.abandoned = stored.abandoned
        self._processed = self._read_processed()

    def _set_aside_or_refuse(self, why: str, *also: str) -> None:
        if not self._rescore:
            raise BadInputError(
                f"the scores in {self.directory} {why}. Pass another --output_dir, or --rescore to "
                "set them aside and score again"
            )
        self._set_aside(why, *also)

    def _set_aside(self, why: str, *also: str) -> None:
        names = files.names_in(self.directory)
        aside = self._path(
            next(n for i in itertools.count(1) if (n := f"superseded-{i}") not in names)
        )
        files.make_directory(aside)
        # The scores go last, so that after a kill the rest is still seen to be in the way.
        ours = sorted(
            filter(_OURS.fullmatch, names), key=lambda n: n.startswith(("score", "record"))
        )
        for name in (provenance.PARAMS_FILE, provenance.INPUTS_FILE):
            if name in names:
                files.copy(self._path(name), os.path.join(aside, name))
        # Without their ranking file, the best checkpoints stay where they are for good.
        for name in (os.path.join(best.DIRECTORY, best.FILE_NAME), *also, *ours):
            if files.exists(self._path(name)):
                files.move(self._path(name), os.path.join(aside, os.path.basename(name)))
        log.info("the scores in %s %s; they are now in %s", self.directory, why, aside)
        self._read()

    def has(self, checkpoint: Checkpoint) -> bool | None:
        """Whether this content has a score, by us or by Lingvo. None if it cannot be read."""
        score = self.scores.get(checkpoint.step)
        if score is None:
            return False
        if score.fingerprint is None:
            # Lingvo writes its score first, and lists the checkpoint only after the outputs.
            return checkpoint.name in self._processed
        if not any(map(self._layout.is_last, checkpoint.file_names)):
            # It is being deleted or rewritten. If the latter, it is asked about again.
            return True
        try:
            return score.is_of(checkpoint, self._layout)
        except BadCheckpointError:
            return None

    def note_skipped(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Lists checkpoints from before `start_decoder_after`, with the next one published."""
        self._processed = {**self._processed, **{c.name: c.prefix for c in checkpoints}}

    def note_abandoned(self, steps: frozenset[int]) -> None:
        """Stores which scored steps the trainer has abandoned. File errors pass through."""
        if steps != self.abandoned:
            files.write_atomically(self._path(scores.ABANDONED_FILE), scores.abandoned_text(steps))
            self.abandoned = steps

    def publish(self, result: Result) -> Score:
        """Raises OutputError if it cannot write. The checkpoint then counts as not scored."""
        try:
            with self._staging() as staging:
                return self._publish(result, staging)
        except files.FILE_ERRORS as error:
            cause = excerpt(files.reason(error))
            raise OutputError(f"cannot write to {self.directory}: {cause}") from error

    @contextlib.contextmanager
    def _staging(self) -> Iterator[str]:
        """A local directory, since Lingvo's own DecodeFinalize can write nowhere else."""
        beside = self.directory if files.is_local(self.directory) else None
        with tempfile.TemporaryDirectory(
            ".partial", ".", beside, ignore_cleanup_errors=True
        ) as path:
            yield path

    def _publish(self, result: Result, staging: str) -> Score:
        self._provenance.confirm(self.directory, result.modules)
        checkpoint, text = result.checkpoint, scores.score_text(_scalars(result.summaries))
        score = Score(
            step=checkpoint.step,
            global_step=result.global_step,
            metrics=scores.parse_score_text(text),
            fingerprint=result.fingerprint,
            checkpoint=checkpoint.prefix,
            model=result.model,
            outputs=scores.outputs_file(checkpoint.step) if result.outputs else None,
            examples=result.examples,
            seconds=result.seconds,
            time=time.time(),
            params=self._provenance.digest,
            engine=self._engine,
            signatures=result.signatures,
            stamps=scores.stamps_in_bucket(checkpoint),
        )
        if score.outputs:
            with open(os.path.join(staging, score.outputs), "wb") as file:
                file.writelines(scores.output_line(pair[0], pair[1]) for pair in result.outputs)
        result.finalize(os.path.join(staging, f"decoder_out_{checkpoint.step:09d}"))

        self._clean_events()
        if earlier := self.scores.get(score.step):
            self._keep_replaced(earlier, score)
            # The old score must not vouch for the new files.
            files.remove(self._path(scores.score_file(earlier.global_step)))
            self.scores = {step: s for step, s in self.scores.items() if s is not earlier}
        _move_tree(staging, self.directory)
        files.write_atomically(
            self._path(scores.record_file(score.step)), scores.record_text(score)
        )
        self._events_are_clean = False
        self._events.add(
            [*result.extra_summaries, *result.summaries], score.global_step, score.time or 0
        )
        processed = {**self._processed, checkpoint.name: checkpoint.prefix}
        files.write_atomically(self._path(_PROCESSED), "\n".join(processed.values()) + "\n")
        files.write_atomically(self._path(scores.score_file(score.global_step)), text)
        self._events_are_clean = True
        # Replaced, not changed, since another thread may be reading them.
        self._processed = processed
        self.scores = {**self.scores, score.step: score}
        return score

    def _keep_replaced(self, earlier: Score, new: Score) -> None:
        """Keeps the score of other content at the same step, which may be the run's best."""
        if not (old := earlier.fingerprint) or same_fingerprint(old, new.fingerprint):
            return
        outputs, source = None, self._path(scores.outputs_file(earlier.step))
        if earlier.outputs and files.exists(source):
            outputs = scores.replaced_file(scores.outputs_file(earlier.step), old)
            files.copy(source, self._path(outputs))
        earlier = dataclasses.replace(earlier, outputs=outputs)
        record = scores.replaced_file(scores.record_file(earlier.step), old)
        files.write_atomically(self._path(record), scores.record_text(earlier))
        superfluous = (new.step, old), (new.step, new.fingerprint)
        others = (s for s in self.replaced if (s.step, s.fingerprint) not in superfluous)
        self.replaced = [*others, earlier]

    def _clean_events(self) -> None:
        if not self._events_are_clean:
            self._events.drop_unpublished({score.time for score in self.scores.values()})
            self._events_are_clean = True

    def _read_processed(self) -> dict[str, str]:
        """Paths by checkpoint name, which is all that survives moving a run."""
        if not files.exists(self._path(_PROCESSED)):
            return {}
        text = files.read_bytes(self._path(_PROCESSED)).decode("utf-8-sig", errors="replace")
        paths = filter(None, map(str.strip, text.splitlines()))
        return {os.path.basename(path): path for path in paths}

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)

    def _unwritable(self, error: BaseException) -> BadInputError:
        return (TransientError if files.may_pass(error) else BadInputError)(
            f"cannot write to {self.directory} ({excerpt(files.reason(error))}); "
            "pass another --output_dir"
        )


def _is_of_an_earlier_revision(stored: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether the same scorer has since been corrected. Its first revision went unrecorded."""
    if not stored or stored.get("scorer") != now.get("scorer"):
        return False
    before, present = (params.get(_REVISION, "1") for params in (stored, now))
    return before.isdecimal() and int(before) < int(present)


def _scalars(summaries: Iterable[Summary]) -> list[tuple[str, float]]:
    values = (value for summary in summaries for value in summary.value)
    return [(value.tag, value.simple_value) for value in values if value.HasField("simple_value")]


def _lock(directory: str) -> IO[bytes] | None:
    """Holds the directory until the file is closed or the process dies, where locks exist."""
    if not files.is_local(directory):
        return None
    try:
        return files.lock(os.path.join(directory, ".lock"))
    except BlockingIOError as error:
        raise BadInputError(
            f"another decoder is writing to {directory}; stop it, or pass another --output_dir"
        ) from error
    except OSError as error:
        if error.filename:
            raise
        log.warning("%s cannot be locked: run only one decoder on it", directory)
        return None


def _move_tree(source: str, target: str) -> None:
    for name in files.names_in(source):
        inner, moved = os.path.join(source, name), os.path.join(target, name)
        if files.is_directory(inner):
            files.make_directory(moved)
            _move_tree(inner, moved)
        else:
            files.move(inner, moved)
