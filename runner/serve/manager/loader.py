"""Keeps one model's versions loaded as its policies say, and publishes them to its router.

Each update compares what is on the disk with what is loaded. So a new checkpoint, a new score, a
repaired file, a new config and a rebuilt device are all one case: a usable candidate is not loaded
yet.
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
from heartbeat.threads import holding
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
from predictor.checkpoints.layouts import BASE, Checkpoint, Layout
from predictor.checkpoints.pin_store import PinStore
from predictor.checkpoints.rank import RankingError
from runner.serve.config.models import VersionPolicy
from runner.serve.manager.hosts.base import Host, Servable
from runner.serve.manager.loaded_versions import LoadedVersions, PinnedVersion
from runner.serve.manager.rollouts import RolloutController
from runner.serve.requests.versions import Version, VersionRouter
from runner.serve.settings import ModelSettings
from runner.supervisor import Connection, Supervised, Supervisor

log = logging.getLogger(__name__)

# Versions that slow requests still hold take memory, so no more are loaded beyond this many.
_MOST_UNLOADING = 2
# A rollout's verdict or a lost device is acted on this soon, however rarely the disk is scanned.
_UPDATE_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class LoaderContext:
    """The settings and services that a ManagedModel shares with its loader."""

    settings: ModelSettings
    monitor: Monitor
    router: VersionRouter
    stop: threading.Event
    loads: threading.Semaphore
    show: Callable[[ModelState, Backlog], None]

    def holding(
        self, lock: "threading.Semaphore | threading.Lock"
    ) -> contextlib.AbstractContextManager[None]:
        return holding(lock, self.stop, "stopped")


class Loader:
    """One thread calls `follow`, and another may call `propose` and `adopt`."""

    def __init__(
        self,
        context: LoaderContext,
        servable: Servable,
        supervisor: Supervisor,
        layout: Layout,
        pins: PinStore,
        version_policy: VersionPolicy,
    ) -> None:
        self._context = context
        self._servable = servable
        self._settings = settings = context.settings
        self._monitor = monitor = context.monitor
        self._follow = settings.policy.follow
        self._targets = settings.targets + [BASE.name] * bool(servable.base_fingerprint)
        self._poll_seconds = settings.poll_seconds
        self._follower = Follower(
            *(settings.path, layout, settings.policy, settings.output_dir, settings.model.task),
            clock=monitor.clock,
            on_reject=self._note_rejection,
            retries=settings.retries,
            base_fingerprint=servable.base_fingerprint,
        )
        self._pins = pins
        self._inherited = pins.all()
        """Pins that an earlier server left. They are kept until a version has been chosen."""
        self._supervised = Supervised(supervisor, self._open_host, monitor, context.stop)
        self._host: Host | None = None
        self._versions = LoadedVersions(self._follow)
        self._rollouts = RolloutController(
            settings, self._versions, monitor.metrics, self._follower
        )
        self._version_policy = version_policy
        self._proposed: VersionPolicy | None = None
        self._lock = threading.Lock()
        self._scan_at = 0.0
        self._is_behind = False
        self._only_wrong_models = True
        self._logged: dict[object, str] = {}
        self._shown: object = None
        self.has_scanned = False

    def follow(self) -> None:
        """Keeps the versions up to date until the stop event. They still answer afterwards."""
        with self._context.holding(self._lock):
            self._supervised.prepare()
        while True:
            with self._context.holding(self._lock):
                self._update()
            self.has_scanned = True
            if self._context.stop.wait(min(self._poll_seconds, _UPDATE_SECONDS)):
                return

    def propose(self, version_policy: VersionPolicy | None) -> set[int]:
        """Loads a policy's versions beside those that serve, and returns the steps that loaded."""
        with self._context.holding(self._lock):
            self._proposed, self._scan_at = version_policy, 0.0
            self._update()
            return set(self._kept_by(version_policy)) if version_policy else set()

    def adopt(self, version_policy: VersionPolicy) -> None:
        with self._context.holding(self._lock):
            self._version_policy, self._proposed, self._is_behind = version_policy, None, True
            self._update()

    def is_idle(self) -> bool:
        """Closes the versions that no request holds, and returns whether all are closed."""
        return all(version.references.close_if_idle() for version in list(self._versions.loaded))

    def close(self) -> None:
        self._supervised.close()

    def _open_host(self, connection: Connection) -> Host:
        self._host = self._servable.open_host(connection, self._drop_versions)
        return self._host

    def _drop_versions(self) -> None:
        self._versions.drop_versions()
        self._is_behind = True
        self._publish()

    def _update(self) -> None:
        if self._supervised.lost:
            self._supervised.prepare()
        stuck = self._host and self._host.is_stuck
        self._monitor.health.set_hold("run", "a run is ignoring its timeout" if stuck else None)
        if passed := self._rollouts.concluded():
            self._assign(self._follow, passed)
        if self._versions.unloading:
            self._publish()
            self._unload()
        is_due = time.monotonic() >= self._scan_at
        if is_due or self._is_behind:
            self._choose(is_due)
        if self._versions.default:
            self._inherited = []
        chosen = (choice.pin for choice in self._versions.choices())
        doubted = (r.checkpoint for r in self._follower.rejections.values() if r.keeps_its_pin)
        self._pins.keep_only([*self._inherited, *self._versions.loaded.values(), *chosen, *doubted])
        self._publish()

    def _choose(self, scans: bool) -> None:
        self._is_behind, began = False, time.monotonic()
        try:
            if scans:
                self._follower.scan()
            for target in self._targets:
                self._fill_target(target)
            self._keep_versions()
        except files.FILE_ERRORS as error:
            self._log_once("disk", f"cannot look for checkpoints: {excerpt(files.reason(error))}")
            self._monitor.metrics.storage_errors.inc()
            for target, choice in list(self._versions.chosen.items()):
                if not choice.version:
                    self._take(target, _as_candidates(choice))
        else:
            self._logged.pop("disk", None)
            self._follower.forget_passed_over()
        if scans and (self._versions.default or self._poll_seconds < math.inf):
            self._scan_at = began + self._poll_seconds
        if self._settings.is_required and not self.has_scanned:
            self._fail_unless_waiting_can_help()

    def _fill_target(self, target: Target) -> None:
        """Gives `target` its first usable candidate. If there is none, it keeps its version."""
        if target == self._follow:
            self._restore_incumbent()
        own = _as_candidates(self._versions.chosen.get(target))
        ranked = self._follower.candidates(target, self._pins.all())
        if target == self._follow:
            kept = self._versions.kept
            if specific := self._version_policy.specific:
                ranked = itertools.chain.from_iterable(
                    self._by_number(step, kept.get(step)) for step in sorted(specific, reverse=True)
                )
            ranked = self._rollouts.eligible(ranked)
        # A step that was asked for by number keeps its weights, even if it is overwritten.
        order = (own, ranked) if isinstance(target, int) else (ranked, own)
        try:
            if not self._take(target, itertools.chain(*order)):
                self._log_once(target, self._waiting_for(target), logging.INFO)
        except RankingError as error:
            if not self.has_scanned:
                raise
            self._log_once(target, str(error))
            self._take(target, own)

    def _restore_incumbent(self) -> None:
        if not (incumbent := self._rollouts.incumbent):
            return
        step, fingerprint = incumbent
        if step in (self._version_policy.specific or [step]):
            copies = self._by_number(step, self._versions.default)
            self._take(self._follow, (Candidate(each.checkpoint, fingerprint) for each in copies))

    def _by_number(self, step: int, held: PinnedVersion | None) -> Iterator[Candidate]:
        yield from self._follower.candidates(step, self._pins.all())
        yield from _as_candidates(held)

    def _take(self, target: Target, candidates: Iterable[Candidate]) -> bool:
        def use(checkpoint: Checkpoint, fingerprint: str) -> bool:
            if not (choice := self._obtain(checkpoint, fingerprint, target == self._follow)):
                return True
            is_on_trial = target == self._follow and self._rollouts.holds_back(choice)
            if not is_on_trial and choice is not self._versions.chosen.get(target):
                self._assign(target, choice)
            return True

        return bool(self._follower.take(candidates, use))

    def _keep_versions(self) -> None:
        """Loads the versions of the config's policy, and only then releases the unwanted ones."""
        version_policy = self._version_policy
        if self._settings.is_required and version_policy.latest == 1:
            version_policy = dataclasses.replace(
                version_policy, latest=self._servable.versions_kept
            )
        is_plain = version_policy.latest == 1 and not (version_policy.labels or self._proposed)
        wanted = {} if is_plain else self._kept_by(version_policy)
        wanted |= self._kept_by(self._proposed) if self._proposed else {}
        if not self._is_behind:
            self._versions.kept = wanted

    def _kept_by(self, version_policy: VersionPolicy) -> dict[int, PinnedVersion]:
        found: dict[int, PinnedVersion] = {}
        kept = self._versions.kept

        def use(checkpoint: Checkpoint, fingerprint: str) -> bool:
            if choice := self._obtain(checkpoint, fingerprint, True):
                found[checkpoint.step] = kept[checkpoint.step] = choice
            return True

        for step in sorted(version_policy.specific or (), reverse=True):
            self._follower.take(self._by_number(step, kept.get(step)), use)
        on_disk, reason_against = self._follower.candidates(LATEST), self._rollouts.reason_against
        newest = (each for each in on_disk if not reason_against(each.checkpoint))
        for _ in range(version_policy.latest):
            if not self._follower.take(newest, use):
                break
        # The default version stays loaded even if its directory has been emptied.
        if (
            (default := self._versions.default)
            and default.version
            and not found
            and version_policy.latest
        ):
            found[default.pin.step] = default
        return found

    def _obtain(
        self, checkpoint: Checkpoint, fingerprint: str, may_be_tried: bool
    ) -> PinnedVersion | None:
        """Finds or loads a checkpoint's version. Returns None if others must unload first."""
        if choice := self._versions.find(checkpoint.step, fingerprint):
            return choice
        if len(self._versions.unloading) >= _MOST_UNLOADING:
            self._is_behind = True
            return None
        self._versions.loading = checkpoint.step
        self._publish()
        try:
            with self._context.holding(self._context.loads):
                awaits_trial = may_be_tried and self._rollouts.would_try(checkpoint)
                pin = BASE if checkpoint is BASE else self._pins.pin(checkpoint)
                return self._load(pin, fingerprint, awaits_trial)
        finally:
            self._versions.loading = None

    def _load(self, pin: Checkpoint, fingerprint: str, awaits_trial: bool) -> PinnedVersion:
        follower = self._follower

        def verify() -> None:
            if has_changed(follower.layout, pin, fingerprint):
                raise BadCheckpointError(f"{pin.name} changed while it was being read")

        def promote(host: Host) -> Version:
            asset_dir = pin.prefix if follower.layout.export_kind else follower.run.log_dir
            return host.promote(pin, asset_dir, verify, awaits_trial)

        try:
            version = self._supervised.run(pin.path, promote, reload=True)
        except (BadCheckpointError, OutOfMemoryError) as error:
            if not is_blameless(error) and all(c.pin != pin for c in self._versions.choices()):
                self._pins.unpin(pin)
            _clear_frames(error)
            raise
        except (StoppedError, DeviceLostError):
            raise
        except Exception as error:
            # CallLabels the loader would take the model's good version away too.
            if self._settings.is_required or not self._versions.default:
                raise
            raise BadCheckpointError(f"{pin.name} cannot be served: {excerpt(error)}") from error
        self._versions.loaded[version] = pin
        return PinnedVersion(pin, fingerprint, version)

    def _assign(self, target: Target, choice: PinnedVersion) -> None:
        before = self._versions.chosen.get(target)
        self._versions.chosen[target] = choice
        if target == self._follow:
            self._versions.trial = None
        self._logged.pop(target, None)
        self._publish()
        if target != self._follow:
            log.info("label %s is now step %d", target, choice.pin.step)
            return
        self._rollouts.note_serving(choice)
        if choice.version and (completions := choice.version.generator):
            # A tokenizer, and with it a chat template, may arrive after the first weights.
            self._monitor.describe(prompts="chat" if completions.tokenizer.template else "text")
        if before and before.pin != choice.pin:
            self._monitor.metrics.swaps.inc()
        say_which_is_best(self._follower, choice.pin)
        log.info("serving step %d as model '%s'", choice.pin.step, self._settings.model_name)

    def _unload(self) -> None:
        for version in [
            each for each in self._versions.unloading if each.references.close_if_idle()
        ]:
            del self._versions.loaded[version]
            self._versions.ended.append(version.step)
            assert self._host
            self._host.unload(version)

    def _note_rejection(self, rejection: Rejection, error: DecoderError) -> None:
        self._only_wrong_models &= isinstance(error, WrongCheckpointError)
        if is_of_the_storage(error):
            self._monitor.metrics.storage_errors.inc()
        if rejection.tries == 1 or isinstance(error, UnfinishedCheckpointError):
            self._monitor.metrics.checkpoints.labels("rejected").inc()
        log.warning(
            "%snot serving step %d: %s", self._settings.log_prefix, rejection.checkpoint.step, error
        )

    def _fail_unless_waiting_can_help(self) -> None:
        follow = self._follow
        if self._versions.default:
            return
        is_one_model = self._follower.run.only and (
            not self._servable.has_one_model or self._follower.layout.export_kind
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
        steps = [target] if isinstance(target, int) else sorted(self._version_policy.specific or ())
        wanted = f"step {' or '.join(map(str, steps))}" if steps else "a checkpoint"
        there = "" if self._follower.found else f"; {self._follower.describe_contents()}"
        return f"waiting for {wanted}{there}"

    def _log_once(self, about: object, message: str, level: int = logging.WARNING) -> None:
        if self._logged.get(about) != message:
            self._logged[about] = message
            log.log(level, "%s%s", self._settings.log_prefix, message)

    def _publish(self) -> None:
        """Shows the present state to requests, to health checks, on the page and in the metrics."""
        versions, monitor, follower = self._versions, self._monitor, self._follower
        rejected = {**follower.reasons, **self._rollouts.passed_over}
        self._context.router.table = table = versions.table(rejected, self._version_policy.labels)
        waiting = self._logged.get(self._follow, "waiting for a checkpoint")
        monitor.health.set_hold("job", None if table.default else waiting)
        served = versions.default.pin.step if versions.default else 0
        is_pinned = self._version_policy.specific is not None
        state = ModelState(
            self._settings.path,
            served if table.default else None,
            sorted(table.by_step),
            {
                **{k: v.step for k, v in table.by_label.items() if k != LATEST},
                **table.steps_by_label,
            },
            0 if is_pinned else max(follower.latest_step - served, 0),
            self._logged.get("disk") or "; ".join(monitor.health.holds()),
            self._rollouts.state,
        )
        backlog = Backlog([] if versions.loading is None else [versions.loading], rejected)
        if self._shown == (shown := (state, backlog, follower.ranking)):
            return
        self._shown = shown
        self._context.show(state, backlog)
        monitor.describe(trouble=self._logged.get("disk", ""))
        if ranking := follower.ranking:
            better = "lower" if ranking.lower_is_better else "higher"
            monitor.describe(best_metric=ranking.metric, better=better)
        if table.default and not self._settings.namespace:
            monitor.metrics.served_step.set(served)
            monitor.describe(served_step=str(served))


def _as_candidates(choice: PinnedVersion | None) -> list[Candidate]:
    return [Candidate(choice.pin, choice.fingerprint)] if choice else []


def _clear_frames(error: BaseException | None) -> None:
    """Frees a traceback's frames, which are in a cycle and would keep the checkpoint open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
