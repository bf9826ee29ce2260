"""Watches a run, says which checkpoints a policy would take, and remembers the rejected ones."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import math
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DecoderError,
    DeviceError,
    OutOfMemoryError,
    OutputError,
    UnfinishedCheckpointError,
    UnreadableCheckpointError,
    excerpt,
)
from predictor import files
from predictor.checkpoints import best, choose, history
from predictor.checkpoints.choose import BEST, LATEST, Policy, Rejection, Retries, Target
from predictor.checkpoints.find import Finder, locate
from predictor.checkpoints.layouts import BASE, Checkpoint, Layout, same_fingerprint
from predictor.checkpoints.layouts.bundle import BUNDLE, BundleLayout
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.pattern import OverwrittenLayout
from predictor.checkpoints.layouts.recognise import describe_contents, recognise
from predictor.checkpoints.rank import Ranking, RankingError, score_label
from predictor.checkpoints.scores import DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX, Score, ScoreBook

log = logging.getLogger(__name__)

T = TypeVar("T")

_IDENTITIES_KEPT = 256
# A checkpoint that is unfinished so soon after a write is taken to be still arriving.
_WRITING_SECONDS = 30.0
_QUIET_TRIES = 5


class NoCheckpointError(BadCheckpointError):
    """There is none at all, whole or not."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    checkpoint: Checkpoint
    scored_as: str | None = None
    """The fingerprint that it must have, to be the one that was scored."""


class _Facts(NamedTuple):
    """What the layout says of one checkpoint. It holds for as long as no file changes."""

    checkpoint: Checkpoint
    saved_at: int
    is_unfinished: bool


class Follower:
    """Not thread-safe. `scan` looks at the disk; the rest goes by the last scan.

    Scores, and the checkpoints kept beside them, are looked for under `output_dir`, by default the
    run's. `on_reject(rejection, error)` is told of each new reason against a checkpoint. If the
    caller `waits`, one that is only still being written is not told of. With the
    `base_fingerprint` of a run of adapters, `BASE` is a candidate too, by its name and as step 0.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        layout: Layout = BUNDLE,
        policy: Policy = Policy(),  # noqa: B008
        output_dir: str = "",
        task: str = "",
        clock: Callable[[], float] = time.monotonic,
        on_reject: Callable[[Rejection, DecoderError], None] = lambda rejection, error: None,
        waits: bool = True,
        retries: Retries | None = None,
        base_fingerprint: str = "",
    ) -> None:
        self._base_fingerprint = base_fingerprint
        self._retries = retries
        self._waits = waits
        self.layout = layout
        self.policy = policy
        self.run = locate(path, layout)
        self.found: Sequence[Checkpoint] = ()
        self.live: Sequence[Checkpoint] = ()
        """The checkpoints that lead up to the trainer's last finished save, which comes last."""
        self.abandoned: Sequence[Checkpoint] = ()
        """Those that the trainer left behind when it resumed from an earlier step."""
        self.rejections: dict[str, Rejection] = {}
        """By prefix."""
        self.ranking: Ranking | None = None
        """What BEST went by when it was last asked for."""
        self.identify = functools.lru_cache(_IDENTITIES_KEPT)(layout.identify)
        self._path = files.absolute(path)
        self._task = task
        self._clock = clock
        self._on_reject = on_reject
        self._finder = Finder(self.run.train_dir, self.run.only, layout)
        self._book = ScoreBook(files.absolute(output_dir or self.run.log_dir))
        self._kept: dict[str, Finder] = {}
        self._by_step: Mapping[int, Checkpoint] = {}
        self._ranked: Sequence[Score] = ()
        self._ranked_from: tuple[object, object] = None, None
        self._scored_twice = False
        self._met: set[str] = set()
        self._listed: Sequence[Checkpoint] = ()
        self._saves: Sequence[Checkpoint] = ()
        self._facts: dict[str, _Facts] = {}
        self._watched: Sequence[Checkpoint] = ()

    def scan(self) -> Sequence[Checkpoint]:
        """One checkpoint for each step, lowest first: the very same list until one changes."""
        found = self._finder.scan([*self._rejected, *self._watched])
        # An empty directory does not show whether checkpoints will land in it or in train/.
        if not found and not self.run.only and (run := self.layout.locate(self._path)) != self.run:
            self.run, self._finder = run, Finder(run.train_dir, run.only, self.layout)
            found = self._finder.scan()
        if found is not self._listed:
            self._listed, self._by_step = found, {each.step: each for each in found}
            if len(self._by_step) < len(found):
                # A name may hold a loss too, so a trainer that went back leaves both.
                by_age = sorted(found, key=lambda each: each.written_at)
                self._by_step = {each.step: each for each in by_age}
                found = sorted(self._by_step.values())
            self.found = found
            self._trace_history()
        self._met.clear()
        return self.found

    @property
    def latest_step(self) -> int:
        """The step of the trainer's last save, finished or not. 0 if there is none."""
        return self._saves[-1].step if self._saves else 0

    def _trace_history(self) -> None:
        layout = self.layout
        # Asking the layout about every checkpoint of a long run would delay each new one.
        known, facts = self._facts, {}
        for each in self.found:
            if not (own := known.get(each.prefix)) or own.checkpoint is not each:
                own = _Facts(each, layout.saved_at(each), bool(layout.lacks(each)))
            facts[each.prefix] = own
        self._facts = facts
        self._saves = history.save_order(
            self.found, layout, lambda each: facts[each.prefix].saved_at
        )
        # A save that is not finished, or that failed, abandons nothing.
        whole: list[Checkpoint] = []
        unfinished: list[Checkpoint] = []
        for each in self._saves:
            (unfinished if facts[each.prefix].is_unfinished else whole).append(each)
        self.live = history.live_line(whole)
        steps = {each.step for each in self.live}
        before, self.abandoned = self.abandoned, sorted(c for c in whole if c.step not in steps)
        if left := sorted({c.step for c in self.abandoned} - {c.step for c in before}):
            log.info(
                "the trainer has resumed from an earlier step: it is at %d, and has abandoned %s",
                *(self.live[-1].step, excerpt(", ".join(map(str, left)))),
            )
        # The finder watches the highest steps, but a resumed trainer is at work below those.
        unfinished.sort(key=lambda each: each.written_at or math.inf)
        ahead = [each for each in self.abandoned if each.step > self.live[-1].step]
        self._watched = [*unfinished[-layout.rechecked :], *self.live[-1:], *ahead[:1]]

    def candidates(self, target: Target, pins: Sequence[Checkpoint] = ()) -> Iterator[Candidate]:
        """What `target` would take, best first. Raises RankingError."""
        pins = [
            pin for pin in pins if self.run.only in (None, pin.name) and not self.is_withdrawn(pin)
        ]
        is_base = target == BASE.name or (target == BASE.step and target not in self._by_step)
        if is_base and self._base_fingerprint:
            yield Candidate(BASE)
        elif target == LATEST:
            yield from map(Candidate, choose.newest_first(self._saves, pins, self.layout))
        elif isinstance(target, int):
            own = self._by_step.get(target)
            others = self._copies(target, [*self._best_of(() if own else self._book.scan()), *pins])
            yield from map(Candidate, [own, *others] if own else others)
        else:
            yield from self._best_first(pins)

    def is_withdrawn(self, copy: Checkpoint) -> bool:
        """Whether the trainer has marked its own checkpoint of that step as bad."""
        original = self._by_step.get(copy.step)
        return original is not None and self.layout.is_withdrawn(original)

    def take(
        self, candidates: Iterable[Candidate], use: Callable[[Checkpoint, str], T]
    ) -> T | None:
        """`use(checkpoint, fingerprint)` for the first whole one that it does not find bad."""
        for candidate in candidates:
            checkpoint = candidate.checkpoint
            self._met.add(checkpoint.prefix)
            if self.bars(checkpoint):
                continue
            try:
                fingerprint = (
                    self._base_fingerprint if checkpoint is BASE else self.identify(checkpoint)
                )
                if not same_fingerprint(candidate.scored_as or fingerprint, fingerprint):
                    continue
                result = use(checkpoint, fingerprint)
            except (BadCheckpointError, OutOfMemoryError) as error:
                self.reject(checkpoint, error)
                continue
            self.forgive(checkpoint)
            return result
        return None

    def bars(self, checkpoint: Checkpoint) -> bool:
        """Whether it was rejected as it now is, and its next try is not due."""
        rejection = self.rejections.get(checkpoint.prefix)
        return bool(rejection and rejection.bars(checkpoint, self._clock()))

    def reject(self, checkpoint: Checkpoint, error: DecoderError, tries: int | None = None) -> None:
        """It is tried again when it changes, and otherwise ever more rarely, up to `tries`."""
        earlier = self.rejections.get(checkpoint.prefix)
        delay = None
        if self._retries and not isinstance(error, UnfinishedCheckpointError):
            tries, delay = self._retries.most + 1, self._retries.seconds
        rejection = choose.reject(checkpoint, str(error), self._clock(), earlier, tries, delay)
        is_arriving = (
            isinstance(error, UnfinishedCheckpointError)
            and self._waits
            and rejection.tries <= _QUIET_TRIES
            and (
                not checkpoint.stamps
                or time.time() - checkpoint.written_at / 1e9 < _WRITING_SECONDS
            )
        )
        rejection = dataclasses.replace(
            rejection, keeps_its_pin=is_blameless(error), is_arriving=is_arriving
        )
        self.rejections[checkpoint.prefix] = rejection
        if not is_arriving and (
            not earlier or earlier.is_arriving or earlier.reason != rejection.reason
        ):
            self._on_reject(rejection, error)

    def will_retry(self, checkpoint: Checkpoint) -> bool:
        """Whether a rejected checkpoint gets another try without changing."""
        return self.rejections[checkpoint.prefix].retry_at < math.inf

    def retry_now(self, checkpoint: Checkpoint) -> None:
        if rejection := self.rejections.get(checkpoint.prefix):
            self.rejections[checkpoint.prefix] = dataclasses.replace(rejection, retry_at=0)

    def forgive(self, checkpoint: Checkpoint) -> None:
        self.rejections.pop(checkpoint.prefix, None)

    def forget_passed_over(self) -> None:
        """Drops the rejections that no `take` since the scan came to: deleted, or overtaken."""
        self.rejections = {k: v for k, v in self.rejections.items() if k in self._met}

    def describe_contents(self) -> str:
        """What is there, for a user who waits for a checkpoint."""
        return describe_contents(self.run.train_dir, self._path)

    @property
    def reasons(self) -> dict[int, str]:
        """By step, for the rejected checkpoints that are not merely arriving."""
        return {r.checkpoint.step: r.reason for r in self.rejections.values() if not r.is_arriving}

    @property
    def _rejected(self) -> list[Checkpoint]:
        return [rejection.checkpoint for rejection in self.rejections.values()]

    def _best_first(self, pins: Sequence[Checkpoint]) -> Iterator[Candidate]:
        """A step may have been used twice, so each score is matched to its content."""
        policy, train_dir = self.policy, self.run.train_dir
        own = best.read_ranking(train_dir)
        if own and policy.metric in ("", own.ranking.metric):
            ranking = Ranking.of(own.ranking.metric, policy.lower_is_better, own.ranking)
            self._rank_by(ranking)
            ranked: Sequence[Score] = ranking.best_of(_as_scores(own))
            kept = [c for folder in own.folders[1:] for c in self._scan_kept(train_dir, folder)]
        else:
            scores = self._book.scan()
            label = score_label(self._rankable(scores), policy.dataset, self._task)
            if not label:
                return
            ranked = self._best_scores(label, scores[label])
            # best/ has folders only for a step that was used twice. Otherwise a poll skips a read.
            kept = self._best_of([label], in_folders=self._scored_twice)
        for score in ranked:
            # No trainer writes to a kept copy, so that one comes first.
            step = score.step
            for copy in (*self._copies(step, kept), *self._in_run(step), *self._copies(step, pins)):
                yield Candidate(copy, score.fingerprint)

    def _rankable(self, scores: Mapping[str, Mapping[int, Score]]) -> list[str]:
        """The labels with scores. Where datasets differ in their metrics, those that can rank."""
        metric, scored = self.policy.metric, [label for label in scores if scores[label]]
        if self.policy.dataset or len(scores) < 2:
            return scored
        if not metric:
            return [k for k in scored if best.kept_by(*self._book.directories(k))] or scored
        having = [k for k in scored if metric in next(iter(scores[k].values())).metrics]
        # A dataset that has no score yet may turn out to have the metric.
        return having or (scored if len(scored) == len(scores) else [])

    def _best_scores(self, label: str, scores: Mapping[int, Score]) -> Sequence[Score]:
        replaced = self._book.replaced(label)
        if scores is self._ranked_from[0] and replaced is self._ranked_from[1]:
            return self._ranked
        directories = self._book.directories(label)
        base = scores.get(BASE.step)
        if base and base.is_of_the_base and self._base_fingerprint not in ("", base.fingerprint):
            raise RankingError(
                f"the adapters were scored for {label} on another base than this; name that one "
                "with --base_model, or score them again"
            )
        kept_by = best.kept_by(*directories)
        metric = self.policy.metric or (kept_by.metric if kept_by else "")
        every = [*scores.values(), *replaced]
        # A kept checkpoint's record may have been overwritten by a later one of the same step.
        every += [
            kept
            for directory in directories
            for kept in _as_scores(_ranking_in(directory))
            if not any(
                each.step == kept.step and same_fingerprint(each.fingerprint, kept.fingerprint)
                for each in every
            )
        ]
        if not any(metric in each.metrics for each in every):
            known = ", ".join(sorted({tag for each in every for tag in each.quality}))
            raise RankingError(
                f"no score for {label} has the metric '{metric}'; they have: {known}"
                if metric
                else f"follow best:METRIC, since no decoder keeps the best by one of: {known}"
            )
        ranking = Ranking.of(metric, self.policy.lower_is_better, kept_by)
        self._rank_by(ranking)
        self._ranked_from, self._ranked = (scores, replaced), ranking.best_of(every)
        self._scored_twice = len({each.step for each in every}) < len(every)
        return self._ranked

    def _rank_by(self, ranking: Ranking) -> None:
        if ranking != self.ranking:
            log.info("%s", ranking.explained())
        self.ranking = ranking

    def _in_run(self, step: int) -> Sequence[Checkpoint]:
        """There may be several, where a name holds a loss as well as a step."""
        key = operator.attrgetter("step")
        start = bisect.bisect_left(self._listed, step, key=key)
        return self._listed[start : bisect.bisect_right(self._listed, step, key=key)]

    def _copies(self, step: int, among: Sequence[Checkpoint]) -> list[Checkpoint]:
        return [each for each in among if each.step == step and not self.is_withdrawn(each)]

    def _best_of(self, labels: Iterable[str], in_folders: bool = True) -> list[Checkpoint]:
        found: list[Checkpoint] = []
        for directory in (d for label in labels for d in self._book.directories(label)):
            ranking = _ranking_in(directory) if in_folders else None
            for folder in ranking.folders if ranking else [""]:
                found += self._scan_kept(directory, best.DIRECTORY, folder)
        return found

    def _scan_kept(self, *parts: str) -> Sequence[Checkpoint]:
        directory = os.path.join(*filter(None, parts))
        if directory not in self._kept:
            self._kept[directory] = Finder(directory, self.run.only, self.layout)
        return self._kept[directory].scan(self._rejected)


def _ranking_in(dataset_dir: str) -> best.RankingFile | None:
    """A damaged one counts as none, since the scores can do without it."""
    with contextlib.suppress(RankingError):
        return best.read_ranking(os.path.join(dataset_dir, best.DIRECTORY))
    return None


def _as_scores(file: best.RankingFile | None) -> list[Score]:
    if not file:
        return []
    return [Score(k.step, k.step, {file.ranking.metric: k.value}, k.fingerprint) for k in file.kept]


def kept_directories(output_dir: str) -> list[str]:
    """Where decoders may have kept their best checkpoints."""
    prefixes = DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX
    names = sorted(name for name in files.names_in(output_dir) if name.startswith(prefixes))
    return [os.path.join(output_dir, name, best.DIRECTORY) for name in names]


def layout_for(
    path: str, policy: Policy, checkpoint_pattern: str = "", output_dir: str = ""
) -> Layout | None:
    """The format of the checkpoints that `policy` chooses among. None while there are none.

    Once a run's series is deleted, only `best/` shows its format. A final model may still be there.
    """
    own = recognise(path, checkpoint_pattern)
    has_series = own and own is not MODEL_FOLDER and not isinstance(own, OverwrittenLayout)
    if has_series or checkpoint_pattern or policy.follow == LATEST:
        return own
    for directory in kept_directories(files.absolute(output_dir or path)):
        if own and any(own.step_of(name) is not None for name in files.names_in(directory)):
            break
        if kept := recognise(directory):
            return kept
    return own


def has_changed(layout: Layout, checkpoint: Checkpoint, fingerprint: str) -> bool:
    """Whether other weights now lie in its place. Ones that are merely gone were read whole."""
    if checkpoint is BASE:
        # The model that reads a base checks it.
        return False
    try:
        if isinstance(layout, BundleLayout):
            return not layout.matches(checkpoint, fingerprint)
        now = layout.reread(checkpoint)
        return not layout.lacks(now) and not layout.matches(now, fingerprint)
    except FileNotFoundError:
        return bool(checkpoint.overwritten)
    except (BadCheckpointError, OSError):
        return False


def is_of_the_storage(error: DecoderError) -> bool:
    return isinstance(error, UnreadableCheckpointError | OutputError)


def is_blameless(error: DecoderError) -> bool:
    """Whether `error` leaves open that the checkpoint is a good one."""
    return is_of_the_storage(error) or isinstance(error, OutOfMemoryError | DeviceError)


def pick(
    path: str | os.PathLike[str],
    policy: Policy = Policy(),  # noqa: B008
    layout: Layout = BUNDLE,
    task: str = "",
) -> Checkpoint:
    """The whole checkpoint that `policy` takes at present.

    If there is none, it raises the BadCheckpointError of the first that it would have taken.
    """
    errors: list[DecoderError] = []
    with files.reading(os.fspath(path)):
        follower = Follower(
            path, layout, policy, task=task, on_reject=lambda _, e: errors.append(e), waits=False
        )
        follower.scan()
        taken = follower.take(follower.candidates(policy.follow), lambda checkpoint, _: checkpoint)
    if taken is None and errors:
        raise errors[0]
    if taken is None and (policy.follow == LATEST or not follower.found):
        raise NoCheckpointError(
            f"no checkpoint at {os.fspath(path)}; {follower.describe_contents()}"
        )
    if taken is None:
        wanted = "has a score" if policy.follow == BEST else f"is of step {policy.follow}"
        raise BadInputError(f"no checkpoint at {os.fspath(path)} {wanted}")
    for error in errors:
        log.warning("passing over a checkpoint: %s", error)
    say_which_is_best(follower, taken)
    return taken


def say_which_is_best(follower: Follower, taken: Checkpoint) -> None:
    """In a decoder's `best/`, the newest checkpoint may not be the one that the user means."""
    if follower.policy.follow != LATEST or follower.run.only:
        return
    with contextlib.suppress(RankingError, OSError):
        own = best.read_ranking(follower.run.train_dir)
        if own and own.kept and own.kept[0].name != taken.name:
            log.warning(
                "taking the newest checkpoint here, %s, but %s has %s; --follow best takes that",
                *(taken.name, own.kept[0].name, own.ranking),
            )
