"""Keeps a version loaded for each target of the policy, and publishes them to the service.

Each look starts from what is on the disk and what is loaded, so a new checkpoint, a new score, a
repaired file and a rebuilt device are all the same case: a target's first usable candidate is not
loaded yet.
"""

import collections
import dataclasses
import itertools
import logging
import threading
import traceback
from collections.abc import Callable, Iterable

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DecoderError,
    OutOfMemoryError,
    UnfinishedCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from heartbeat.monitor import Backlog, Monitor
from predictor import files
from predictor.checkpoints.choose import BEST, Rejection, Target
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
from runner.serve.errors import Code
from runner.serve.hosting import Host, Served
from runner.serve.service import Service
from runner.serve.settings import ServeSettings
from runner.serve.versions import Status, Table, Version
from runner.supervisor import Connection, Supervised, Supervisor

log = logging.getLogger(__name__)

_ENDED_SHOWN = 8
# Versions that slow requests still hold take memory, so no more are loaded beyond this many.
_MOST_UNLOADING = 2


@dataclasses.dataclass(frozen=True)
class _Choice:
    pin: Checkpoint
    fingerprint: str
    version: Version | None
    """None after the device was lost."""


class Loader:
    """One thread calls `follow`. `on_swap(step)` is told of each new default version."""

    def __init__(
        self,
        served: Served,
        settings: ServeSettings,
        monitor: Monitor,
        layout: Layout,
        pins: PinStore,
        service: Service,
        stop: threading.Event,
        on_swap: Callable[[int], None],
    ) -> None:
        self._served = served
        self._settings = settings
        self._monitor = monitor
        self._policy = settings.policy
        self._follower = Follower(
            *(settings.path, layout, settings.policy, settings.output_dir, settings.model.task),
            clock=monitor.clock,
            on_reject=self._note_rejection,
        )
        self._pins = pins
        self._inherited = pins.all()
        """The pins of an earlier server, kept until it is clear what to serve."""
        self._service = service
        self._stop = stop
        self._on_swap = on_swap
        self._supervisor = Supervisor(served.engine, settings.startup, monitor, stop)
        self._supervised = Supervised(self._supervisor, self._open_host)
        self._host: Host | None = None
        self._chosen: dict[Target, _Choice] = {}
        self._unloading: dict[Version, Checkpoint] = {}
        self._ended: collections.deque[int] = collections.deque(maxlen=_ENDED_SHOWN)
        self._loading: int | None = None
        self._only_wrong_models = True
        self._complaints: dict[object, str] = {}
        self.has_looked = False

    def follow(self) -> None:
        """Returns or raises StoppedError at the stop event, with the versions still answering."""
        self._supervised.prepare()
        while True:
            self._look()
            self.has_looked = True
            if self._stop.wait(self._settings.poll_seconds):
                return

    def close(self) -> None:
        self._supervised.close()
        self._supervisor.close()

    def _open_host(self, connection: Connection) -> Host:
        self._host = self._served.open_host(connection, self._drop_versions)
        return self._host

    def _drop_versions(self) -> None:
        self._chosen = {t: dataclasses.replace(c, version=None) for t, c in self._chosen.items()}
        self._unloading = {}
        self._publish()

    def _look(self) -> None:
        if self._supervised.lost:
            self._supervised.prepare()
        stuck = self._host and self._host.is_stuck
        self._monitor.health.set_hold("run", "a run is ignoring its timeout" if stuck else None)
        self._unload()
        try:
            self._follower.scan()
            for target in self._settings.targets:
                self._settle(target)
        except files.FILE_ERRORS as error:
            self._complain("disk", f"cannot look for checkpoints: {excerpt(files.reason(error))}")
            self._monitor.metrics.storage_errors.inc()
            for target in list(self._chosen):
                self._take(target, self._held_by(target))
        else:
            self._complaints.pop("disk", None)
            self._follower.forget_passed_over()
        if not self.has_looked:
            self._fail_if_waiting_is_useless()
        if self._policy.follow in self._chosen:
            self._inherited = []
        chosen = (choice.pin for choice in self._chosen.values())
        doubted = (r.checkpoint for r in self._follower.rejections.values() if r.keeps_its_pin)
        self._pins.keep_only([*self._inherited, *self._unloading.values(), *chosen, *doubted])
        self._publish()

    def _held_by(self, target: Target) -> list[Candidate]:
        held = self._chosen.get(target)
        return [Candidate(held.pin, held.fingerprint)] if held else []

    def _settle(self, target: Target) -> None:
        """Gives `target` its first usable candidate. With none, it keeps what it has."""
        own, ranked = self._held_by(target), self._follower.candidates(target, self._pins.all())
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

    def _take(self, target: Target, candidates: Iterable[Candidate]) -> bool:
        def use(checkpoint: Checkpoint, fingerprint: str) -> bool:
            choice = self._loaded(checkpoint.step, fingerprint)
            if choice is None and len(self._unloading) < _MOST_UNLOADING:
                choice = self._load(checkpoint, fingerprint)
            if choice and choice is not self._chosen.get(target):
                self._assign(target, choice)
            return True

        return bool(self._follower.take(candidates, use))

    def _loaded(self, step: int, fingerprint: str) -> _Choice | None:
        for choice in self._chosen.values():
            if choice.version and (choice.pin.step, choice.fingerprint) == (step, fingerprint):
                return choice
        return None

    def _load(self, checkpoint: Checkpoint, fingerprint: str) -> _Choice:
        self._loading = checkpoint.step
        self._publish()
        try:
            pin = self._pins.pin(checkpoint)
        except BaseException:
            self._loading = None
            raise

        def verify() -> None:
            if has_changed(self._follower.layout, pin, fingerprint):
                raise BadCheckpointError(f"{pin.name} changed while it was being read")

        def promote(host: Host) -> Version:
            is_export = self._follower.layout is SAVED_MODEL
            return host.promote(
                pin, pin.prefix if is_export else self._follower.run.log_dir, verify
            )

        try:
            return _Choice(pin, fingerprint, self._supervised.run(pin.path, promote, reload=True))
        except (BadCheckpointError, OutOfMemoryError) as error:
            if not is_blameless(error) and all(c.pin != pin for c in self._chosen.values()):
                self._pins.unpin(pin)
            _let_go(error)
            raise
        finally:
            self._loading = None

    def _assign(self, target: Target, choice: _Choice) -> None:
        before = self._chosen.get(target)
        self._chosen[target] = choice
        self._complaints.pop(target, None)
        if before and before.version and before not in self._chosen.values():
            self._unloading[before.version] = before.pin
        self._publish()
        if target != self._policy.follow:
            log.info("label %s is now step %d", target, choice.pin.step)
            return
        if before and before.pin != choice.pin:
            self._monitor.metrics.swaps.inc()
        say_which_is_best(self._follower, choice.pin)
        self._on_swap(choice.pin.step)

    def _unload(self) -> None:
        for version in [each for each in self._unloading if each.holders.close_if_idle()]:
            del self._unloading[version]
            self._ended.append(version.step)
            assert self._host
            self._host.take_back(version)

    def _note_rejection(self, rejection: Rejection, error: DecoderError) -> None:
        self._only_wrong_models &= isinstance(error, WrongCheckpointError)
        if is_of_the_storage(error):
            self._monitor.metrics.storage_errors.inc()
        if rejection.tries == 1 or isinstance(error, UnfinishedCheckpointError):
            self._monitor.metrics.checkpoints.labels("rejected").inc()
        log.warning("not serving step %d: %s", rejection.checkpoint.step, error)

    def _fail_if_waiting_is_useless(self) -> None:
        follow, rejections = self._policy.follow, self._follower.rejections
        if follow in self._chosen:
            return
        is_one_model = self._follower.run.only and (
            not self._served.has_one_model or self._follower.layout is MODEL_FOLDER
        )
        if (self._follower.reasons and self._only_wrong_models) or (rejections and is_one_model):
            raise BadInputError(next(iter(rejections.values())).reason)
        steps = [each.step for each in self._follower.found]
        passed = isinstance(follow, int) and steps and follow < steps[-1]
        if (passed or is_one_model) and follow not in steps:
            there = ", ".join(map(str, steps[-10:]))
            raise BadInputError(f"there is no step {follow} to serve; the newest are: {there}")

    def _waiting_for(self, target: Target) -> str:
        if target == BEST:
            metric = f" for '{self._policy.metric}'" if self._policy.metric else ""
            return f"waiting for a usable checkpoint with a score{metric}"
        wanted = f"step {target}" if isinstance(target, int) else "a checkpoint"
        there = "" if self._follower.found else f"; {self._follower.describe_contents()}"
        return f"waiting for {wanted}{there}"

    def _complain(self, about: object, message: str, level: int = logging.WARNING) -> None:
        if self._complaints.get(about) != message:
            self._complaints[about] = message
            log.log(level, "%s", message)

    def _publish(self) -> None:
        """Shows the present state to requests, to health checks and in the metrics."""
        follow, metrics = self._policy.follow, self._monitor.metrics
        loaded = {target: c.version for target, c in self._chosen.items() if c.version}
        default = loaded.get(follow)
        by_step = {each.step: each for each in (*loaded.values(), default) if each}
        rejected = self._follower.reasons
        statuses = [
            *(Status(step, "END") for step in self._ended),
            *(
                Status(step, "END", Code.FAILED_PRECONDITION, rejected[step])
                for step in sorted(rejected)[-_ENDED_SHOWN:]
            ),
            *(Status(version.step, "UNLOADING") for version in self._unloading),
            *([] if self._loading is None else [Status(self._loading, "LOADING")]),
            *(Status(step, "AVAILABLE") for step in by_step),
        ]
        last_word = {status.step: status for status in statuses}
        self._service.table = Table(
            default,
            by_step,
            {target: version for target, version in loaded.items() if isinstance(target, str)},
            [last_word[step] for step in sorted(last_word, reverse=True)],
        )
        self._monitor.health.set_hold(
            "job", None if default else self._complaints.get(follow, "waiting for a checkpoint")
        )
        waiting = [] if self._loading is None else [self._loading]
        self._monitor.set_backlog("serve", Backlog(waiting, rejected))
        served = self._chosen[follow].pin.step if follow in self._chosen else 0
        found = self._follower.found
        metrics.checkpoint_lag.set(max(found[-1].step - served, 0) if found else 0)
        self._monitor.describe(trouble=self._complaints.get("disk", ""))
        if ranking := self._follower.ranking:
            better = "lower" if ranking.lower_is_better else "higher"
            self._monitor.describe(best_metric=ranking.metric, better=better)
        if default:
            metrics.served_step.set(served)
            self._monitor.describe(served_step=str(served))


def _let_go(error: BaseException | None) -> None:
    """An error from another thread is part of a cycle, and its frames hold the checkpoint open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
