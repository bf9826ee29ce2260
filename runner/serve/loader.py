"""Keeps one model's versions loaded as its policies say, and publishes them to its listing.

Each look starts from what is on the disk and what is loaded, so a new checkpoint, a new score, a
repaired file, a new config and a rebuilt device are all the same case: a usable candidate is not
loaded yet.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DecoderError,
    DeviceLostError,
    OutOfMemoryError,
    StoppedError,
    UnfinishedCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from heartbeat.monitor import Backlog, ModelState, Monitor
from predictor import files
from predictor.checkpoints.choose import BEST, LATEST, Rejection, Target
from predictor.checkpoints.follow import (
    Candidate,
    Follower,
    has_changed,
    is_blameless,
    is_of_the_storage,
    say_which_is_best,
)
from predictor.checkpoints.layouts import Checkpoint, Layout
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.checkpoints.pin_store import PinStore
from predictor.checkpoints.rank import RankingError
from runner.serve.hosting import Host, Served
from runner.serve.listing import Listing
from runner.serve.model_config import VersionPolicy
from runner.serve.promotion import Promotion
from runner.serve.settings import ServeSettings
from runner.serve.slots import Choice, Slots
from runner.serve.versions import Version
from runner.supervisor import Connection, Supervised, Supervisor

log = logging.getLogger(__name__)

# Versions that slow requests still hold take memory, so no more are loaded beyond this many.
_MOST_UNLOADING = 2
# However rarely the disk is looked at, a verdict or a lost device is acted on this soon.
_TENDING_SECONDS = 1.0
_LOOK_UP_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Station:
    """What a model has of its server."""

    settings: ServeSettings
    monitor: Monitor
    listing: Listing
    stop: threading.Event
    loads: threading.Semaphore
    show: Callable[[ModelState, Backlog], None]

    def holding(
        self, lock: "threading.Semaphore | threading.Lock"
    ) -> contextlib.AbstractContextManager[None]:
        return hold(lock, self.stop, "stopped")


@contextlib.contextmanager
def hold(
    lock: "threading.Semaphore | threading.Lock", stop: threading.Event, why_stopped: str
) -> Iterator[None]:
    """Waits for the lock until `stop` is set. Its holder's work has limits of its own."""
    while not lock.acquire(timeout=_LOOK_UP_SECONDS):
        if stop.is_set():
            raise StoppedError(why_stopped)
    try:
        yield
    finally:
        lock.release()


class Loader:
    """One thread calls `follow`, and another may call `propose` and `adopt`."""

    def __init__(
        self,
        station: Station,
        served: Served,
        supervisor: Supervisor,
        layout: Layout,
        pins: PinStore,
        versions: VersionPolicy,
    ) -> None:
        self._station = station
        self._served = served
        self._settings = settings = station.settings
        self._monitor = monitor = station.monitor
        self._follow = settings.policy.follow
        self._targets = settings.targets
        self._poll_seconds = settings.poll_seconds
        self._follower = Follower(
            *(settings.path, layout, settings.policy, settings.output_dir, settings.model.task),
            clock=monitor.clock,
            on_reject=self._note_rejection,
            retries=settings.retries,
        )
        self._pins = pins
        self._inherited = pins.all()
        """The pins of an earlier server, kept until it is clear what to serve."""
        self._supervised = Supervised(supervisor, self._open_host, monitor, station.stop)
        self._host: Host | None = None
        self._slots = Slots(self._follow)
        self._promotion = Promotion(settings, self._slots, monitor.metrics, self._follower)
        self._versions = versions
        self._proposed: VersionPolicy | None = None
        self._turn = threading.Lock()
        self._scan_at = 0.0
        self._is_behind = False
        self._only_wrong_models = True
        self._complaints: dict[object, str] = {}
        self._shown: object = None
        self.has_looked = False

    def follow(self) -> None:
        """Returns or raises StoppedError at the stop event, with the versions still answering."""
        with self._station.holding(self._turn):
            self._supervised.prepare()
        while True:
            with self._station.holding(self._turn):
                self._look()
            self.has_looked = True
            if self._station.stop.wait(min(self._poll_seconds, _TENDING_SECONDS)):
                return

    def propose(self, versions: VersionPolicy | None) -> set[int]:
        """Loads what `versions` asks for beside what is served, and returns those that it got."""
        with self._station.holding(self._turn):
            self._proposed, self._scan_at = versions, 0.0
            self._look()
            return set(self._kept_by(versions)) if versions else set()

    def adopt(self, versions: VersionPolicy) -> None:
        with self._station.holding(self._turn):
            self._versions, self._proposed, self._is_behind = versions, None, True
            self._look()

    def is_idle(self) -> bool:
        """Closes the versions that no request holds. For a model that has left the service."""
        return all(version.holders.close_if_idle() for version in list(self._slots.loaded))

    def close(self) -> None:
        self._supervised.close()

    def _open_host(self, connection: Connection) -> Host:
        self._host = self._served.open_host(connection, self._drop_versions)
        return self._host

    def _drop_versions(self) -> None:
        self._slots.drop_versions()
        self._is_behind = True
        self._publish()

    def _look(self) -> None:
        if self._supervised.lost:
            self._supervised.prepare()
        stuck = self._host and self._host.is_stuck
        self._monitor.health.set_hold("run", "a run is ignoring its timeout" if stuck else None)
        if passed := self._promotion.concluded():
            self._assign(self._follow, passed)
        if self._slots.unloading:
            self._publish()
            self._unload()
        is_due = time.monotonic() >= self._scan_at
        if is_due or self._is_behind:
            self._choose(is_due)
        if self._slots.default:
            self._inherited = []
        chosen = (choice.pin for choice in self._slots.choices())
        doubted = (r.checkpoint for r in self._follower.rejections.values() if r.keeps_its_pin)
        self._pins.keep_only([*self._inherited, *self._slots.loaded.values(), *chosen, *doubted])
        self._publish()

    def _choose(self, scans: bool) -> None:
        self._is_behind, began = False, time.monotonic()
        try:
            if scans:
                self._follower.scan()
            for target in self._targets:
                self._settle(target)
            self._keep_versions()
        except files.FILE_ERRORS as error:
            self._complain("disk", f"cannot look for checkpoints: {excerpt(files.reason(error))}")
            self._monitor.metrics.storage_errors.inc()
            for target, choice in list(self._slots.chosen.items()):
                if not choice.version:
                    self._take(target, _held(choice))
        else:
            self._complaints.pop("disk", None)
            self._follower.forget_passed_over()
        if scans and (self._slots.default or self._poll_seconds < math.inf):
            self._scan_at = began + self._poll_seconds
        if not (self.has_looked or self._settings.is_one_of_many):
            self._fail_if_waiting_is_useless()

    def _settle(self, target: Target) -> None:
        """Gives `target` its first usable candidate. With none, it keeps what it has."""
        if target == self._follow:
            self._restore_incumbent()
        own = _held(self._slots.chosen.get(target))
        ranked = self._follower.candidates(target, self._pins.all())
        if target == self._follow:
            kept = self._slots.kept
            if specific := self._versions.specific:
                ranked = itertools.chain.from_iterable(
                    self._by_number(step, kept.get(step)) for step in sorted(specific, reverse=True)
                )
            ranked = self._promotion.eligible(ranked)
        # A step that was asked for by number keeps its weights, even if it is overwritten.
        order = (own, ranked) if isinstance(target, int) else (ranked, own)
        try:
            if not self._take(target, itertools.chain(*order)):
                self._complain(target, self._waiting_for(target), logging.INFO)
        except RankingError as error:
            if not self.has_looked:
                raise
            self._complain(target, str(error))
            self._take(target, own)

    def _restore_incumbent(self) -> None:
        if not (incumbent := self._promotion.incumbent):
            return
        step, fingerprint = incumbent
        if step in (self._versions.specific or [step]):
            copies = self._by_number(step, self._slots.default)
            self._take(self._follow, (Candidate(each.checkpoint, fingerprint) for each in copies))

    def _by_number(self, step: int, held: Choice | None) -> Iterator[Candidate]:
        yield from self._follower.candidates(step, self._pins.all())
        yield from _held(held)

    def _take(self, target: Target, candidates: Iterable[Candidate]) -> bool:
        def use(checkpoint: Checkpoint, fingerprint: str) -> bool:
            if not (choice := self._obtain(checkpoint, fingerprint, target == self._follow)):
                return True
            is_on_trial = target == self._follow and self._promotion.holds_back(choice)
            if not is_on_trial and choice is not self._slots.chosen.get(target):
                self._assign(target, choice)
            return True

        return bool(self._follower.take(candidates, use))

    def _keep_versions(self) -> None:
        """What a policy no longer wants is let go only once the rest has been loaded."""
        versions = self._versions
        is_plain = versions.latest == 1 and not (versions.labels or self._proposed)
        wanted = {} if is_plain else self._kept_by(versions)
        wanted |= self._kept_by(self._proposed) if self._proposed else {}
        if not self._is_behind:
            self._slots.kept = wanted

    def _kept_by(self, versions: VersionPolicy) -> dict[int, Choice]:
        found: dict[int, Choice] = {}
        kept = self._slots.kept

        def use(checkpoint: Checkpoint, fingerprint: str) -> bool:
            if choice := self._obtain(checkpoint, fingerprint, True):
                found[checkpoint.step] = kept[checkpoint.step] = choice
            return True

        for step in sorted(versions.specific or (), reverse=True):
            self._follower.take(self._by_number(step, kept.get(step)), use)
        on_disk, reason_against = self._follower.candidates(LATEST), self._promotion.reason_against
        newest = (each for each in on_disk if not reason_against(each.checkpoint))
        for _ in range(versions.latest):
            if not self._follower.take(newest, use):
                break
        # The default stays loaded in any case, as the last of a directory that was emptied does.
        if (default := self._slots.default) and default.version and not found and versions.latest:
            found[default.pin.step] = default
        return found

    def _obtain(
        self, checkpoint: Checkpoint, fingerprint: str, may_be_tried: bool
    ) -> Choice | None:
        """None if it must wait for others to unload."""
        if choice := self._slots.find(checkpoint.step, fingerprint):
            return choice
        if len(self._slots.unloading) >= _MOST_UNLOADING:
            self._is_behind = True
            return None
        self._slots.loading = checkpoint.step
        self._publish()
        try:
            with self._station.holding(self._station.loads):
                awaits_trial = may_be_tried and self._promotion.would_try(checkpoint)
                return self._load(self._pins.pin(checkpoint), fingerprint, awaits_trial)
        finally:
            self._slots.loading = None

    def _load(self, pin: Checkpoint, fingerprint: str, awaits_trial: bool) -> Choice:
        def verify() -> None:
            if has_changed(self._follower.layout, pin, fingerprint):
                raise BadCheckpointError(f"{pin.name} changed while it was being read")

        def promote(host: Host) -> Version:
            is_export = self._follower.layout is SAVED_MODEL
            home = pin.prefix if is_export else self._follower.run.log_dir
            return host.promote(pin, home, verify, awaits_trial)

        try:
            version = self._supervised.run(pin.path, promote, reload=True)
        except (BadCheckpointError, OutOfMemoryError) as error:
            if not is_blameless(error) and all(c.pin != pin for c in self._slots.choices()):
                self._pins.unpin(pin)
            _let_go(error)
            raise
        except (StoppedError, DeviceLostError):
            raise
        except Exception as error:
            # Ending the loader would take the model's good version away too.
            if not (self._settings.is_one_of_many and self._slots.default):
                raise
            raise BadCheckpointError(f"{pin.name} cannot be served: {excerpt(error)}") from error
        self._slots.loaded[version] = pin
        return Choice(pin, fingerprint, version)

    def _assign(self, target: Target, choice: Choice) -> None:
        before = self._slots.chosen.get(target)
        self._slots.chosen[target] = choice
        if target == self._follow:
            self._slots.trial = None
        self._complaints.pop(target, None)
        self._publish()
        if target != self._follow:
            log.info("label %s is now step %d", target, choice.pin.step)
            return
        self._promotion.note_serving(choice)
        if choice.version and (completions := choice.version.generator):
            # A tokenizer, and with it a chat template, may arrive after the first weights.
            self._monitor.describe(prompts="chat" if completions.tokenizer.template else "text")
        if before and before.pin != choice.pin:
            self._monitor.metrics.swaps.inc()
        say_which_is_best(self._follower, choice.pin)
        log.info("serving step %d as model '%s'", choice.pin.step, self._settings.model_name)

    def _unload(self) -> None:
        for version in [each for each in self._slots.unloading if each.holders.close_if_idle()]:
            del self._slots.loaded[version]
            self._slots.ended.append(version.step)
            assert self._host
            self._host.take_back(version)

    def _note_rejection(self, rejection: Rejection, error: DecoderError) -> None:
        self._only_wrong_models &= isinstance(error, WrongCheckpointError)
        if is_of_the_storage(error):
            self._monitor.metrics.storage_errors.inc()
        if rejection.tries == 1 or isinstance(error, UnfinishedCheckpointError):
            self._monitor.metrics.checkpoints.labels("rejected").inc()
        log.warning(
            "%snot serving step %d: %s", self._settings.log_prefix, rejection.checkpoint.step, error
        )

    def _fail_if_waiting_is_useless(self) -> None:
        follow = self._follow
        if self._slots.default:
            return
        is_one_model = self._follower.run.only and (
            not self._served.has_one_model or self._follower.layout is MODEL_FOLDER
        )
        if (reasons := self._follower.reasons) and (self._only_wrong_models or is_one_model):
            raise BadInputError(next(iter(reasons.values())))
        steps = [each.step for each in self._follower.found]
        if not isinstance(follow, int) or follow in steps:
            return
        if is_one_model or follow < self._follower.latest_step:
            there = ", ".join(map(str, steps[-10:]))
            raise BadInputError(f"there is no step {follow} to serve; the newest are: {there}")

    def _waiting_for(self, target: Target) -> str:
        if target == BEST:
            metric = self._settings.policy.metric
            return "waiting for a usable checkpoint with a score" + f" for '{metric}'" * bool(
                metric
            )
        steps = [target] if isinstance(target, int) else sorted(self._versions.specific or ())
        wanted = f"step {' or '.join(map(str, steps))}" if steps else "a checkpoint"
        there = "" if self._follower.found else f"; {self._follower.describe_contents()}"
        return f"waiting for {wanted}{there}"

    def _complain(self, about: object, message: str, level: int = logging.WARNING) -> None:
        if self._complaints.get(about) != message:
            self._complaints[about] = message
            log.log(level, "%s%s", self._settings.log_prefix, message)

    def _publish(self) -> None:
        """Shows the present state to requests, to health checks, on the page and in the metrics."""
        slots, monitor, follower = self._slots, self._monitor, self._follower
        rejected = {**follower.reasons, **self._promotion.passed_over}
        self._station.listing.table = table = slots.table(rejected, self._versions.labels)
        waiting = self._complaints.get(self._follow, "waiting for a checkpoint")
        monitor.health.set_hold("job", None if table.default else waiting)
        served = slots.default.pin.step if slots.default else 0
        is_pinned = self._versions.specific is not None
        state = ModelState(
            self._settings.path,
            served if table.default else None,
            sorted(table.by_step),
            {
                **{k: v.step for k, v in table.by_label.items() if k != LATEST},
                **table.steps_by_label,
            },
            0 if is_pinned else max(follower.latest_step - served, 0),
            self._complaints.get("disk") or "; ".join(monitor.health.holds()),
            self._promotion.state,
        )
        backlog = Backlog([] if slots.loading is None else [slots.loading], rejected)
        if self._shown == (shown := (state, backlog, follower.ranking)):
            return
        self._shown = shown
        self._station.show(state, backlog)
        monitor.describe(trouble=self._complaints.get("disk", ""))
        if ranking := follower.ranking:
            better = "lower" if ranking.lower_is_better else "higher"
            monitor.describe(best_metric=ranking.metric, better=better)
        if table.default and not self._settings.is_one_of_many:
            monitor.metrics.served_step.set(served)
            monitor.describe(served_step=str(served))


def _held(choice: Choice | None) -> list[Candidate]:
    return [Candidate(choice.pin, choice.fingerprint)] if choice else []


def _let_go(error: BaseException | None) -> None:
    """An error from another thread is part of a cycle, and its frames hold the checkpoint open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
