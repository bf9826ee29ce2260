"""`best/`: the best checkpoints, kept past the trainer's clean-up, and `ranking.json` beside them.

What is kept is a reflink or a copy, because a trainer that saves in place writes through a hard
link. It is often the only copy. So one is deleted only if `ranking.json` says that the present rule
put it there, and enough better ones are there too. A new rule starts afresh and deletes nothing.

A checkpoint is kept under its own name. A resumed trainer uses a name twice, and while the first
holder of the name is kept, the second lies in a folder `resumed-N/`.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from heartbeat.errors import BadCheckpointError, BadInputError, UnreadableCheckpointError, excerpt
from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Layout, same_fingerprint
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.pin import Copies, at_hand, shared_files
from predictor.checkpoints.rank import Ranking, RankingError
from predictor.checkpoints.scores import EVAL_DIRECTORY_PREFIX, EVAL_METRIC_PREFIX, Score
from predictor.engines.settings import SessionSettings

log = logging.getLogger(__name__)

DIRECTORY = "best"
FILE_NAME = "ranking.json"
FORMAT = 2
"""Under format 1, the checkpoints were hard links, and none had a `folder`."""

_RESUMED = re.compile(r"resumed-[0-9]+")


@dataclasses.dataclass(frozen=True)
class Kept:
    name: str
    step: int
    value: float
    fingerprint: str | None
    is_ours: bool
    """False if it was there before the rule was, and so is never deleted."""
    folder: str = ""
    """The folder of `best/` that holds it, if another kept checkpoint has its name."""

    @property
    def path(self) -> str:
        """From `best/`."""
        return os.path.join(self.folder, self.name)


@dataclasses.dataclass(frozen=True)
class RankingFile:
    ranking: Ranking
    count: int
    kept: Sequence[Kept]
    """Best first. A step may appear more than once."""
    version: int = FORMAT

    @property
    def folders(self) -> list[str]:
        """The folders of `best/` that hold the kept checkpoints. The first is `best/` itself."""
        return sorted({"", *(each.folder for each in self.kept)})


def read_ranking(directory: str) -> RankingFile | None:
    """None only if there is no such file. Raises RankingError if it is damaged, or OSError."""
    path = os.path.join(directory, FILE_NAME)
    try:
        with files.as_os_errors():
            if not files.exists(path):
                return None
            with files.open_to_read(path) as file:
                fields = json.load(file)
        if fields["version"] > FORMAT:
            raise ValueError("it has a newer format; upgrade tpu-decoder")
        kept = [Kept(**each) for each in fields["kept"]]
        if not all(_RESUMED.fullmatch(each.folder) for each in kept if each.folder):
            raise ValueError("a folder is not named resumed-N")
        return RankingFile(Ranking(**fields["ranking"]), fields["count"], kept, fields["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise RankingError(f"cannot read {path}: {excerpt(error)}") from error


def kept_by(*dataset_dirs: str) -> Ranking | None:
    """What a dataset's best checkpoints are kept by, if that can be found out."""
    for directory in dataset_dirs:
        with contextlib.suppress(RankingError):
            if found := read_ranking(os.path.join(directory, DIRECTORY)):
                return found.ranking
    return None


def checkpoints_in(dataset_dir: str, layout: Layout) -> list[Checkpoint]:
    """Every checkpoint in a dataset's `best/`, whether or not it is ranked."""
    folders = _open_folders(os.path.join(dataset_dir, DIRECTORY), layout)
    return [copy for copies in folders.values() for copy in copies.all()]


def make_safe(dataset_dir: str, layout: Layout) -> None:
    """Replaces the hard links in `best/` by copies. Only the dataset's one writer may call this.

    A checkpoint that was already written through loses its rank, and moves to `overwritten-N/`.
    """
    directory = os.path.join(dataset_dir, DIRECTORY)
    if not files.is_local(directory):
        return
    copies = Copies(directory, layout)
    files.remove_partials(directory)
    linked = {copy.name: copy for copy in copies.all() if shared_files(copy)}
    for name, copy in linked.items():
        log.info("replacing the hard links of %s in %s by copies", name, directory)
        try:
            copies.unshare(copy)
        except OSError as error:
            log.warning("the trainer can still overwrite %s: %s", copy.prefix, excerpt(error))
    try:
        stored = read_ranking(directory)
    except RankingError:
        return
    if not stored:
        return
    intact = list(stored.kept)
    for kept in stored.kept:
        was_a_link = stored.version == 1 or kept.path in linked
        if not (was_a_link and kept.fingerprint and (found := copies.get(kept.path))):
            continue
        with contextlib.suppress(UnreadableCheckpointError):
            if not layout.matches(found, kept.fingerprint):
                aside = _set_aside(found, directory)
                log.warning(
                    "%s was overwritten in place, and the weights that scored %g are lost; "
                    "its files are now in %s",
                    *(found.prefix, kept.value, aside),
                )
                intact.remove(kept)
                _write_ranking(directory, dataclasses.replace(stored, kept=intact))


def _set_aside(copy: Checkpoint, directory: str) -> str:
    names = files.names_in(directory)
    folder = next(name for n in itertools.count(1) if (name := f"overwritten-{n}") not in names)
    files.make_directory(aside := os.path.join(directory, folder))
    for entry in {name.partition("/")[0] for name in copy.file_names}:
        files.move(os.path.join(directory, entry), os.path.join(aside, entry))
    return aside


def _open_folders(directory: str, layout: Layout) -> dict[str, Copies]:
    resumed = sorted(filter(_RESUMED.fullmatch, files.names_in(directory)))
    folders = {name: Copies(os.path.join(directory, name), layout) for name in resumed}
    return {"": Copies(directory, layout), **folders}


def _write_ranking(directory: str, ranking: RankingFile) -> None:
    fields = {"version": ranking.version, **dataclasses.asdict(ranking)}
    files.make_directory(directory)
    files.write_atomically(os.path.join(directory, FILE_NAME), json.dumps(fields, indent=1) + "\n")


class BestCheckpoints:
    """The one writer of a dataset's `best/`. Not thread-safe."""

    def __init__(
        self,
        dataset_dir: str,
        metric: str,
        lower_is_better: bool | None,
        count: int,
        layout: Layout,
    ) -> None:
        self._directory = os.path.join(dataset_dir, DIRECTORY)
        self._layout = layout
        self._count = count
        is_of_an_evaler = os.path.basename(dataset_dir).startswith(EVAL_DIRECTORY_PREFIX)
        # An evaler's own files give its metrics no prefix.
        self._tag = metric.removeprefix(EVAL_METRIC_PREFIX) if is_of_an_evaler else metric
        self._not_finite: set[Checkpoint] = set()
        earlier = read_ranking(self._directory)
        self.ranking = Ranking.of(metric, lower_is_better, earlier.ranking if earlier else None)
        self._folders = _open_folders(self._directory, layout)
        goes_on = earlier and earlier.ranking == self.ranking and earlier.count <= count
        self._stored = earlier if goes_on else None
        self._kept: dict[str, Kept] = {}
        """By path."""
        for each in self._stored.kept if self._stored else ():
            if self._copy_of(each):
                self._kept[each.path] = each
            elif each.is_ours:
                self._folder(each.folder).remove_remains(each.name)
        if not goes_on and (others := self._folders[""].all()):
            log.info(
                "%s already holds %s, which %s; they stay until you delete them",
                self._directory,
                excerpt(", ".join(each.name for each in others)),
                f"were the best {earlier.count} by {earlier.ranking}" if earlier else "came before",
            )

    def update(
        self,
        scores: Mapping[int, Score],
        sources: Iterable[Checkpoint],
        replaced: Sequence[Score] = (),
    ) -> None:
        """Takes in those of `sources` that rank high enough. File errors pass through.

        `replaced` are the scores of checkpoints whose step has been used again.
        """
        if scores and not any(self._tag in score.metrics for score in scores.values()):
            metric, valid = self.ranking.metric, ", ".join(scores[max(scores)].metrics)
            raise BadInputError(f"--best_metric={metric} is not a metric; use one of: {valid}")
        by_step: dict[int, list[Checkpoint]] = {}
        for source in sources:
            by_step.setdefault(source.step, []).append(source)
        self._take_new_values(scores)
        try:
            for score in self.ranking.best_of([*replaced, *scores.values()], self._tag):
                key = self.ranking.key(score.step, score.metrics[self._tag])
                if sum(self._key(each) <= key for each in self._kept.values()) >= self._count:
                    break
                if not any(self._holds(each, score) for each in self._kept.values()):
                    self._keep(score, by_step.get(score.step, []))
            self._drop_beaten()
            self._take_free_names()
        finally:
            self._save()

    def _key(self, kept: Kept) -> tuple[float, int]:
        return self.ranking.key(kept.step, kept.value)

    def _folder(self, name: str) -> Copies:
        if name not in self._folders:
            self._folders[name] = Copies(os.path.join(self._directory, name), self._layout)
        return self._folders[name]

    def _copy_of(self, kept: Kept) -> Checkpoint | None:
        return self._folder(kept.folder).get(kept.name)

    def _holds(self, kept: Kept, score: Score) -> bool:
        """Whether the kept checkpoint is the one that has this score."""
        if kept.step != score.step or not same_fingerprint(kept.fingerprint, score.fingerprint):
            return False
        if kept.fingerprint == score.fingerprint:
            return True
        # One of the two fingerprints has only samples, so the files decide.
        copy = self._copy_of(kept)
        return bool(copy and self._is_scored_as(copy, score))

    def _take_new_values(self, scores: Mapping[int, Score]) -> None:
        """For kept checkpoints that have been scored again."""
        again = (scores[each.step] for each in self._kept.values() if each.step in scores)
        for score in self.ranking.best_of(again, self._tag):
            for path, each in list(self._kept.items()):
                if self._holds(each, score):
                    self._kept[path] = self._entry(score, each.name, each.folder, each.is_ours)

    def _entry(self, score: Score, name: str, folder: str, is_ours: bool) -> Kept:
        return Kept(name, score.step, score.metrics[self._tag], score.fingerprint, is_ours, folder)

    def _keep(self, score: Score, sources: Sequence[Checkpoint]) -> None:
        for folder, copies in self._folders.items():
            for copy in (each for each in copies.all() if each.step == score.step):
                entry = self._entry(score, copy.name, folder, is_ours=False)
                if entry.path not in self._kept and self._may_keep(copy, score):
                    self._kept[entry.path] = entry
                    return
        if not (source := next((each for each in sources if self._may_keep(each, score)), None)):
            return
        folders = itertools.chain([""], (f"resumed-{n}" for n in itertools.count(1)))
        folder = next(each for each in folders if not self._folder(each).get(source.name))
        entry = self._entry(score, source.name, folder, is_ours=True)
        # A bucket copies its own files, which spares an upload of what was downloaded.
        twins = [each for each in sources if each.stamps == source.stamps]
        twins.sort(key=lambda each: not files.on_one_store(each.prefix, self._directory))
        # Noted first, so that what a kill leaves of the copy is known to be ours.
        self._kept[entry.path] = entry
        try:
            self._save()
            self._copy_any(twins, self._folder(folder), score)
        except BaseException:
            del self._kept[entry.path]
            raise

    def _copy_any(self, twins: Sequence[Checkpoint], copies: Copies, score: Score) -> None:
        for twin in twins:
            try:
                copy = copies.add(twin)
                if files.is_local(copy.prefix) and not self._is_scored_as(copy, score):
                    raise OSError(f"{twin.name} changed while it was being copied")
                return
            except files.FILE_ERRORS:
                copies.unpin(twin.name)
                if twin is twins[-1]:
                    raise

    def _may_keep(self, source: Checkpoint, score: Score) -> bool:
        if source in self._not_finite or not self._is_scored_as(source, score):
            return False
        try:
            return self._is_finite(source)
        except UnreadableCheckpointError as error:
            raise OSError(str(error)) from error
        except BadCheckpointError:
            return False

    def _is_scored_as(self, source: Checkpoint, score: Score) -> bool:
        """Raises OSError if the checkpoint is there and cannot be read."""
        try:
            self._layout.require_whole(source)
            return score.is_of(source, self._layout)
        except UnreadableCheckpointError as error:
            if all(files.exists(source.path_of(name)) for name in source.file_names):
                raise OSError(str(error)) from error
            return False
        except BadCheckpointError:
            return False

    def _is_finite(self, source: Checkpoint) -> bool:
        if self._layout is not BUNDLE:
            return True
        from predictor.checkpoints.finite import FiniteCheck

        with (
            contextlib.closing(FiniteCheck(SessionSettings.timeout)) as check,
            at_hand(source, BUNDLE) as local,
        ):
            problem = check.find(local.prefix)
        if problem:
            log.warning("not keeping %s as one of the best: it holds %s", source.name, problem)
            self._not_finite.add(source)
        return not problem

    def _drop_beaten(self) -> None:
        for each in sorted(self._kept.values(), key=self._key)[self._count :]:
            if each.is_ours:
                self._remove(each)
                log.info(
                    "removed %s from %s, where better ones have taken its place",
                    each.path,
                    self._directory,
                )
            del self._kept[each.path]

    def _take_free_names(self) -> None:
        """Moves a checkpoint out of its `resumed-N/` once no other has its name."""
        for each in sorted(self._kept.values(), key=self._key):
            top = self._folders[""]
            if each.is_ours and not top.get(each.name) and (copy := self._copy_of(each)):
                top.add(copy, is_ours=True)
                del self._kept[each.path]
                self._kept[each.name] = dataclasses.replace(each, folder="")
                self._save()
                self._remove(each)

    def _remove(self, kept: Kept) -> None:
        copies = self._folder(kept.folder)
        copies.unpin(kept.name)
        if kept.folder and not files.names_in(copies.directory):
            files.remove(copies.directory)

    def _save(self) -> None:
        now = RankingFile(self.ranking, self._count, sorted(self._kept.values(), key=self._key))
        if (now.kept or self._stored) and repr(now) != repr(self._stored):
            _write_ranking(self._directory, now)
            self._stored = now
