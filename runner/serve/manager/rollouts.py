"""Begins and ends a model's rollouts, for its loader."""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from heartbeat.errors import BadCheckpointError
from heartbeat.metrics import Metrics
from predictor.checkpoints.choose import LATEST
from predictor.checkpoints.follow import Candidate, Follower
from predictor.checkpoints.history import went_back
from predictor.checkpoints.layouts import Checkpoint, same_fingerprint
from runner.serve.manager.loaded_versions import LoadedVersions, PinnedVersion
from runner.serve.rollout.history import RolloutHistory
from runner.serve.rollout.trial import Rollout
from runner.serve.settings import ServeSettings

log = logging.getLogger(__name__)


class RolloutController:
    """Decides when a new version takes the traffic: at once, unless --canary or --shadow is on.

    Not thread-safe.
    """

    def __init__(
        self,
        settings: ServeSettings,
        versions: LoadedVersions,
        metrics: Metrics,
        follower: Follower,
    ) -> None:
        self._follower = follower
        self._settings = settings
        self._name = settings.model_name
        self._versions = versions
        self._metrics = metrics
        is_on = settings.rollout.is_on
        self._history = RolloutHistory(settings.path, settings.output_dir) if is_on else None
        self._last: tuple[str, str, str] | None = None
        self.passed_over: dict[int, str] = {}
        """The rolled-back steps that were skipped in the last choice, each with its reason."""

    @property
    def state(self) -> tuple[str, str, str] | None:
        if not (trial := self._versions.trial):
            return self._last
        return "on trial", "", f"step {trial[0].pin.step}: {trial[1].describe()}"

    @property
    def incumbent(self) -> tuple[int, str] | None:
        """The step and fingerprint that had the traffic before a restart or the loss of a device.

        That version is loaded first, so that a newer one has its trial. None once a version
        answers.
        """
        default = self._versions.default
        if (default and default.version) or isinstance(self._settings.policy.follow, int):
            return None
        return self._history.serving if self._history else None

    def note_serving(self, choice: PinnedVersion) -> None:
        if self._history:
            self._history.note_serving(choice.pin.step, choice.fingerprint)

    def eligible(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """The candidates that were not rolled back. One whose trial has had requests comes first.

        Otherwise a trainer that saves often would never let a trial end.
        """
        self.passed_over = {}
        is_latest = self._settings.policy.follow == LATEST
        if is_latest and (trial := self._versions.trial) and trial[1].counts.requests:
            candidates = list(candidates)
            if trial[0].pin.step in [each.checkpoint.step for each in candidates[1:]]:
                yield Candidate(trial[0].pin, trial[0].fingerprint)
        for candidate in candidates:
            if reason := self.reason_against(candidate.checkpoint):
                self.passed_over[candidate.checkpoint.step] = f"rolled back: {reason}"
            else:
                yield candidate

    def reason_against(self, checkpoint: Checkpoint) -> str | None:
        """Why the checkpoint was rolled back, if it was and has not changed since."""
        if self._history and (stored := self._history.by_step.get(checkpoint.step)):
            with contextlib.suppress(BadCheckpointError):
                if same_fingerprint(self._follower.identify(checkpoint), stored[0]):
                    return stored[1]
        return None

    def would_try(self, checkpoint: Checkpoint) -> bool:
        before = self._versions.default
        if not (self._settings.rollout.is_on and before and before.version):
            return False
        # Going back to a version that was saved earlier is an operator's own rollback.
        return (
            self._settings.policy.follow != LATEST
            or checkpoint.step >= before.pin.step
            or went_back(self._follower.layout, before.pin, checkpoint)
        )

    def holds_back(self, choice: PinnedVersion) -> bool:
        """Whether `choice` must pass a trial before it takes the traffic. Starts that trial."""
        versions, rollout = self._versions, self._settings.rollout
        if versions.trial and versions.trial[0] is choice:
            return True
        versions.trial = None
        if not (choice.version and choice is not versions.default and self.would_try(choice.pin)):
            return False
        if not rollout.canary and all(s.has_effects for s in choice.version.signatures.values()):
            log.warning(
                "model '%s' has no request that --shadow may copy; use --canary", self._name
            )
            return False

        def count(outcome: str) -> None:
            self._metrics.rollout_requests.labels(self._name, outcome).inc()

        versions.trial = choice, Rollout(choice.version, rollout, count)
        log.info("step %d of model '%s' is on trial", choice.pin.step, self._name)
        return True

    def concluded(self) -> PinnedVersion | None:
        """Ends a trial that has its verdict, and returns the candidate if it has passed."""
        if not ((trial := self._versions.trial) and (verdict := trial[1].current_verdict())):
            return None
        assert self._history
        choice, step = trial[0], trial[0].pin.step
        state = "rolled back" if verdict.cause else "promoted"
        self._last = state, verdict.cause, f"step {step}: {verdict.reason} ({trial[1].describe()})"
        self._metrics.rollouts.labels(self._name, state, verdict.cause).inc()
        level = logging.WARNING if verdict.cause else logging.INFO
        log.log(level, "step %d of model '%s' is %s: %s", step, self._name, state, verdict.reason)
        if not verdict.cause:
            return choice
        self._history.add(step, choice.fingerprint, verdict.reason)
        self.passed_over[step] = f"rolled back: {verdict.reason}"
        self._versions.trial = None
        return None
