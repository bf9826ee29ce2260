"""One dataset's checkpoints: which wait, which are rejected, and which are pinned or kept."""

import collections
import contextlib
import functools
import itertools
import logging
import math
import operator
import os
import tempfile
import threading
from collections.abc import Collection, Sequence

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DecoderError,
    ModelError,
    OutputError,
    UnfinishedCheckpointError,
)
from heartbeat.monitor import Backlog, Monitor
from predictor import files
from predictor.checkpoints.best import BestCheckpoints, checkpoints_in
from predictor.checkpoints.choose import Rejection
from predictor.checkpoints.download import Downloads
from predictor.checkpoints.follow import Follower, is_blameless, is_of_the_storage
from predictor.checkpoints.layouts import BASE, Checkpoint
from predictor.checkpoints.pin import Pins
from runner.decode.results import Results
from runner.decode.scorers import Scorer

log = logging.getLogger(__name__)

# Where a pin is a copy, it takes time and room.
_COPIES_AT_MOST = 2
_LOST_SHOWN = 24
# The model's own errors are rarely passing ones, and each try costs a decode.
_TRIES_AFTER_A_MODEL_ERROR = 3
_FIRST_KEEP_DELAY_SECONDS, _LONGEST_KEEP_DELAY_SECONDS = 0.05, 60.0
_SLOWEST_COPY_BYTES_PER_SECOND = 5e6


class CheckpointQueue:
    """A checkpoint waits from when it is seen until it is scored, or gone and not pinned.

    Only the job's main thread uses this, except where a method says otherwise.
    """

    def __init__(
        self,
        scorer: Scorer,
        results: Results,
        monitor: Monitor,
        keeps_best: bool,
        is_read_here: bool,
        pinned: Sequence[Checkpoint],
    ) -> None:
        self._label = scorer.task.label
        self._results = results
        self._base_fingerprint = scorer.base_fingerprint
        self._first_step = first_step = scorer.first_step
        self._settings = scorer.task.settings
        self._monitor = monitor
        self._keeps_best = keeps_best
        self._layout = scorer.task.layout
        self._is_final = functools.lru_cache(1)(self._layout.is_final)
        self.follower = Follower(
            scorer.path,
            self._layout,
            clock=monitor.clock,
            on_reject=self._note_rejection,
            waits=not self._settings.once,
        )
        run, self._closing = self.follower.run, contextlib.ExitStack()
        self._pins = self._open_pins(is_read_here)
        self._pins.remove_remains()
        self.best = self._open_best()
        self._best_lock = threading.Lock()
        self._best_is_due = True
        self._keep_at = self._keep_delay = 0.0
        """When to try again after a failure to keep the best, and the delay that led there."""
        # After a correction of the scorer, what `best/` holds needs new scores to be ranked.
        kept = checkpoints_in(results.directory, self._layout) if results.was_corrected else []
        for only_copy in (*kept, *pinned):
            if not self._pins.get(only_copy.name):
                self._pins.pin(only_copy)
        self._found: Sequence[Checkpoint] | None = None
        self._seen: dict[str, Checkpoint] = {}
        self._arrivals: dict[str, int] = {}
        self._scans = 0
        self._line_has_changed = False
        self._waiting: dict[str, Checkpoint] = {}
        self._in_order: list[Checkpoint] | None = None
        self._unwritten: set[str] = set()
        self._unsure: set[str] = set()
        """Checkpoints whose step has a score, but that could not be read to compare with it."""
        self._lost: collections.deque[int] = collections.deque(maxlen=_LOST_SHOWN)
        self._unpinnable: set[Checkpoint] = set()
        self._spared = {pin.name for pin in self._pins.all() if run.only not in (None, pin.name)}
        self.failed: set[int] = set()
        """Steps that were due and have no score."""
        for pin in self._pins.all():
            if pin.name not in self._spared and pin.step >= first_step and not results.has(pin):
                original = os.path.join(run.train_dir, pin.name)
                self._waiting[pin.name] = Checkpoint(pin.step, original, pin.stamps)

    def _open_pins(self, is_read_here: bool) -> Pins:
        directory = os.path.join(self._results.directory, ".pinned")
        if is_read_here and files.in_bucket(directory):
            directory = self._closing.enter_context(
                tempfile.TemporaryDirectory(prefix="decoder-pins-", ignore_cleanup_errors=True)
            )
        downloads = is_read_here and files.in_bucket(self.follower.run.train_dir)
        pins = (Downloads if downloads else Pins)(directory, self._layout)
        return self._closing.enter_context(contextlib.closing(pins))

    def close(self) -> None:
        self._closing.close()

    @property
    def lag_steps(self) -> int:
        """How far the newest waiting checkpoint is ahead of the newest score."""
        if not self._waiting:
            return 0
        return max(self._oldest_first()[-1].step - (self._results.newest_step or 0), 0)

    def last_step(self, max_steps: float) -> float | None:
        """The step at which training ends, once that checkpoint is handled. Until then, None."""
        if not (self._found and (live := self.follower.live)):
            return None
        # An unfinished checkpoint that was saved after it shows that the trainer is still at work.
        newest, saved_at = live[-1], self._layout.saved_at
        if any(
            c.step >= newest.step and saved_at(c) >= saved_at(newest)
            for c in self._waiting.values()
        ):
            return None
        if newest.step >= max_steps:
            return max_steps
        with contextlib.suppress(*files.FILE_ERRORS):
            return newest.step if self._is_final(newest) else None
        return None

    def waits_up_to(self, step: int) -> bool:
        """Whether a checkpoint of `step` or before is still to be tried."""
        return any(c.step <= step and c.step not in self.failed for c in self._waiting.values())

    def scan(self) -> None:
        if (found := self.follower.scan()) is not self._found:
            if self._results.require_run(self.follower.run, found):
                self.best = self._open_best()
            self._update(found)
        for name in list(self._unsure):
            self._enqueue_unless_scored(self._seen[name])
        if self._line_has_changed:
            self._note_abandoned()

    def _open_best(self) -> BestCheckpoints | None:
        settings = self._settings
        if not (settings.keep_best and self._keeps_best):
            return None
        rule = settings.ranked_metric, settings.best_lower_is_better, settings.keep_best
        return BestCheckpoints(self._results.directory, *rule, self._layout)

    def _update(self, found: Sequence[Checkpoint]) -> None:
        self._found, self._in_order = found, None
        self._scans += 1
        self._line_has_changed = True
        before, self._seen = self._seen, {checkpoint.name: checkpoint for checkpoint in found}
        changed = [c for c in found if (old := before.get(c.name)) is not c and old != c]
        for checkpoint in [c for c in changed if self._is_being_deleted(before.get(c.name), c)]:
            changed.remove(checkpoint)
            self._seen[checkpoint.name] = before[checkpoint.name]
        # The trainer could write, so there may be room again, and older steps should go first.
        for name in self._unwritten if changed else ():
            self.follower.retry_now(self._waiting[name])
        if skipped := [c for c in changed if c.step < self._first_step]:
            self._results.note_skipped(skipped)
        for checkpoint in changed:
            if checkpoint.step >= self._first_step:
                self._enqueue_unless_scored(checkpoint)
        for name in before.keys() - self._seen.keys():
            self._arrivals.pop(name, None)
            self._unsure.discard(name)
            if name in self._waiting and not self._pins.get(name):
                self._lose(name)

    def _is_being_deleted(self, before: Checkpoint | None, now: Checkpoint) -> bool:
        """Whether the trainer is deleting a checkpoint that is already pinned or scored."""
        return bool(
            before
            and set(now.stamps) < set(before.stamps)
            and not self._layout.lacks(before)
            and (self._pins.get(now.name) or now.name not in self._waiting)
        )

    def due(self, busy: Collection[Checkpoint]) -> list[Checkpoint]:
        """What to decode next, in order. It also pins those, and reports the backlog."""
        # This runs for each checkpoint of a backlog, so it must cost little for each of the others.
        due, rejections = self._oldest_first(), self.follower.rejections
        due = [each for each in due if not self.follower.bars(each)] if rejections else due.copy()
        for checkpoint in busy:
            if (current := self._waiting.get(checkpoint.name)) and current in due:
                due.remove(current)
        if self._settings.latest_only and due:
            due = self._only_the_latest(due)
        self._pin([*busy, *due[: self._settings.max_pinned]])
        if self._unsure:
            due = [checkpoint for checkpoint in due if checkpoint.name not in self._unsure]
        reasons = self.follower.reasons
        waiting = list(map(operator.attrgetter("step"), itertools.chain(busy, due)))
        if reasons:
            waiting = [step for step in waiting if step not in reasons]
        self._monitor.set_backlog(self._label, Backlog(waiting, reasons, tuple(self._lost)))
        return due

    def due_base(self, busy: Collection[Checkpoint]) -> list[Checkpoint]:
        """`BASE`, if that is to be scored. A run's own step 0 goes in its place."""
        if not self._base_fingerprint or BASE in busy or self.follower.bars(BASE):
            return []
        if score := self._results.scores.get(BASE.step):
            is_due = score.is_of_the_base and score.fingerprint != self._base_fingerprint
        else:
            is_due = bool(self._found and self._found[0].step > BASE.step)
        return [BASE] * is_due

    def readable(self, checkpoint: Checkpoint) -> str:
        """The path to read `checkpoint` from: its pin's, if it has one."""
        return (self._pins.get(checkpoint.name) or checkpoint).path

    def wait_for_pin(self, checkpoint: Checkpoint) -> None:
        """Returns once the path of `readable` can be read. Any thread may call this.

        Raises BadCheckpointError if the pin no longer holds what was pinned.
        """
        name = checkpoint.name
        self._pins.wait(name)
        if self._pins.is_written_through(name):
            # If the original is still there, the next scan finds it as a new arrival.
            kind = UnfinishedCheckpointError if name in self._seen else BadCheckpointError
            raise kind(f"{name} was overwritten in place before it could be scored")

    def scored(self, checkpoint: Checkpoint) -> None:
        self.failed.discard(checkpoint.step)
        if checkpoint is BASE:
            self.follower.forgive(BASE)
        if checkpoint.step in self._lost:
            self._lost.remove(checkpoint.step)
        self._best_is_due = True
        current = self._waiting.get(checkpoint.name)
        is_scored = current is not None and (current == checkpoint or self._results.has(current))
        if is_scored:
            self._forget(checkpoint.name)
        elif is_scored is None and checkpoint.name in self._seen:
            self._unsure.add(checkpoint.name)
        self._note_abandoned()

    def _note_abandoned(self) -> None:
        """Stores which scored steps a resumed trainer abandoned, before it deletes their files."""
        live, scores = self.follower.live, self._results.scores
        self._line_has_changed = False
        if not live or self.follower.run.only:
            return
        left = {*self._results.abandoned, *(each.step for each in self.follower.abandoned)}
        # The trainer has saved a lower step since these were scored.
        head, saved_at = live[-1].step, self._layout.saved_at(live[-1]) / 1e9
        left |= {
            step for step, s in scores.items() if step > head and saved_at > (s.time or math.inf)
        }
        left -= {each.step for each in live if each.name not in self._waiting}
        try:
            self._results.note_abandoned(frozenset(left & scores.keys()))
        except files.FILE_ERRORS:
            self._line_has_changed = True

    def reject(self, checkpoint: Checkpoint, error: DecoderError) -> None:
        name = checkpoint.name
        if checkpoint not in (self._waiting.get(name), BASE):
            return
        is_of_the_model = isinstance(error, BadInputError | ModelError)
        tries = (
            1 if self._settings.once else _TRIES_AFTER_A_MODEL_ERROR if is_of_the_model else None
        )
        self.follower.reject(checkpoint, error, tries)
        if not self.follower.rejections[checkpoint.prefix].is_arriving:
            self.failed.add(checkpoint.step)
        if is_of_the_storage(error):
            self._monitor.metrics.storage_errors.inc()
        if isinstance(error, OutputError) and checkpoint is not BASE:
            self._unwritten.add(name)
        else:
            self._unwritten.discard(name)
        # A scorer that has failed may be tried again after the trainer has deleted the original.
        is_retried = isinstance(error, ModelError) and self.follower.will_retry(checkpoint)
        if not (is_blameless(error) or is_retried):
            self._pins.unpin(name)
            if name not in self._seen:
                self._forget(name)

    def _note_rejection(self, rejection: Rejection, error: DecoderError) -> None:
        log.warning("%s step %d is not scored: %s", self._label, rejection.checkpoint.step, error)
        self._monitor.metrics.checkpoints.labels("rejected").inc()

    def _oldest_first(self) -> list[Checkpoint]:
        if self._in_order is None:
            self._in_order = sorted(self._waiting.values(), key=lambda c: (c.step, c.prefix))
        return self._in_order

    def _enqueue_unless_scored(self, checkpoint: Checkpoint) -> None:
        name, pin = checkpoint.name, self._pins.get(checkpoint.name)
        self._unsure.discard(name)
        if pin and self._layout.lacks(checkpoint) and not self._layout.is_withdrawn(checkpoint):
            # The trainer is halfway through deleting it.
            return
        if pin and (pin.stamps, pin.rewrites) != (checkpoint.stamps, checkpoint.rewrites):
            self._pins.unpin(name)
        self._arrivals[name] = self._scans
        is_scored = self._results.has(checkpoint)
        if is_scored is None:
            self._unsure.add(name)
        elif is_scored:
            self._forget(name)
        else:
            self._waiting[name], self._in_order = checkpoint, None

    def _only_the_latest(self, due: list[Checkpoint]) -> list[Checkpoint]:
        # Arrival counts before step, for a trainer that has restarted from an earlier one.
        def age(name: str, step: int) -> tuple[int, int]:
            return self._arrivals.get(name, 0), step

        handled = (age(n, c.step) for n, c in self._seen.items() if n not in self._waiting)
        newest_handled = max(handled, default=(-1, -1))
        for checkpoint in due:
            if age(checkpoint.name, checkpoint.step) < newest_handled:
                self._forget(checkpoint.name)
        left = [checkpoint for checkpoint in due if checkpoint.name in self._waiting]
        return sorted(left, key=lambda c: age(c.name, c.step))[-1:]

    def _pin(self, next_up: list[Checkpoint]) -> None:
        # The trainer deletes the oldest first, and those are also the first to be decoded.
        # Ones that only wait for room on the disk keep their pins too.
        held_up = [
            r.checkpoint
            for r in self.follower.rejections.values()
            if self._pins.get(r.checkpoint.name)
        ]
        wanted = list(dict.fromkeys([*next_up[: self._settings.max_pinned], *held_up]))
        wanted = wanted[: self._settings.max_pinned]
        # A pin that is the last copy of a checkpoint stays, and counts towards the bound.
        pinned = (pin.name for pin in self._pins.all())
        last_copies = {name for name in pinned if name in self._waiting and name not in self._seen}
        if not self._best_is_due:
            self._pins.keep_only({c.name for c in wanted} | last_copies | self._spared)
        self._unpinnable.intersection_update(wanted[:_COPIES_AT_MOST])
        for place, checkpoint in enumerate(wanted):
            if len(self._pins.all()) - len(self._spared) >= self._settings.max_pinned:
                break
            if self._pins.get(checkpoint.name) or self._layout.lacks(checkpoint):
                continue
            may_copy = place < _COPIES_AT_MOST and checkpoint not in self._unpinnable
            if not self._pins.pin(checkpoint, copy=may_copy) and may_copy:
                self._unpinnable.add(checkpoint)

    def keep_best(self) -> None:
        """Brings `best/` up to date with a new score. The thread that published it calls this.

        A copy takes long, and meanwhile the main thread goes on pinning new checkpoints.
        """
        # The main thread meets the same error again, and reports it.
        with self._best_lock, contextlib.suppress(BadInputError, *files.FILE_ERRORS):
            self._update_best()

    @property
    def is_best_behind(self) -> bool:
        """Whether the last try at updating `best/` failed."""
        return bool(self._keep_delay)

    def catch_up_on_best(self) -> None:
        """Updates `best/` if `keep_best` failed to. No pin is released until that succeeds."""
        is_due = self._best_is_due and self._monitor.clock() >= self._keep_at
        if not (is_due and self._best_lock.acquire(blocking=False)):
            return
        try:
            self._update_best()
            self._best_is_due, self._keep_delay = False, 0.0
        except files.FILE_ERRORS as error:
            if not self._keep_delay:
                log.warning("cannot keep the best of %s: %s", self._label, files.reason(error))
            self._monitor.metrics.storage_errors.inc()
            delay = max(2 * self._keep_delay, _FIRST_KEEP_DELAY_SECONDS)
            self._keep_delay = min(delay, _LONGEST_KEEP_DELAY_SECONDS)
            self._keep_at = self._monitor.clock() + self._keep_delay
        finally:
            self._best_lock.release()

    def _update_best(self) -> None:
        if not self.best:
            return
        seen = list(self._seen.values())
        withdrawn = {each.step for each in seen if self._layout.is_withdrawn(each)}
        sources = [each for each in (*self._pins.all(), *seen) if each.step not in withdrawn]
        size = max((sum(stamp[1] for stamp in each.stamps) for each in sources), default=0)
        copying = self._settings.keep_best * size / _SLOWEST_COPY_BYTES_PER_SECOND
        limit = self._settings.startup.stall_limit + copying
        with self._monitor.watchdog.guard("keeping the best", limit):
            self.best.update(self._results.scores, sources, self._results.replaced)

    def _lose(self, name: str) -> None:
        step = self._waiting[name].step
        if not self._settings.latest_only:
            log.warning("%s step %d was deleted before it could be scored", self._label, step)
            self._monitor.metrics.checkpoints.labels("lost").inc()
            self.failed.add(step)
            self._lost.append(step)
        self._forget(name)

    def _forget(self, name: str) -> None:
        checkpoint = self._waiting.pop(name, None)
        self._unwritten.discard(name)
        if checkpoint:
            self.follower.forgive(checkpoint)
        if checkpoint and self._in_order:
            self._in_order.remove(checkpoint)
