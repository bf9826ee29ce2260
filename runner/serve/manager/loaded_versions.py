"""The versions that a loader holds, and the table of them that requests see. No I/O."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping

from predictor.checkpoints.choose import Target
from predictor.checkpoints.layouts import Checkpoint
from runner.serve.errors import Code
from runner.serve.requests.versions import Version, VersionStatus, VersionTable
from runner.serve.rollout.trial import Rollout

_ENDED_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class PinnedVersion:
    pin: Checkpoint
    fingerprint: str
    version: Version | None
    """None after the device was lost."""


class LoadedVersions:
    """A version is in use while it is chosen, kept or on trial. Any other is being unloaded."""

    def __init__(self, follow: Target) -> None:
        self._follow = follow
        self.chosen: dict[Target, PinnedVersion] = {}
        self.kept: dict[int, PinnedVersion] = {}
        """The versions that a config's version policy keeps, besides the chosen ones."""
        self.trial: tuple[PinnedVersion, Rollout[Version]] | None = None
        self.loaded: dict[Version, Checkpoint] = {}
        self.loading: int | None = None
        self.ended: collections.deque[int] = collections.deque(maxlen=_ENDED_SHOWN)

    @property
    def default(self) -> PinnedVersion | None:
        return self.chosen.get(self._follow)

    @property
    def unloading(self) -> list[Version]:
        in_use = {choice.version for choice in self.choices()}
        return [version for version in self.loaded if version not in in_use]

    def choices(self) -> Iterator[PinnedVersion]:
        """Every version in use. If two share a step, the later one answers requests for it."""
        yield from self.trial[:1] if self.trial else ()
        yield from self.kept.values()
        yield from self.chosen.values()
        yield from filter(None, [self.default])

    def find(self, step: int, fingerprint: str) -> PinnedVersion | None:
        for choice in self.choices():
            if choice.version and (choice.pin.step, choice.fingerprint) == (step, fingerprint):
                return choice
        return None

    def drop_versions(self) -> None:
        """Forgets the loaded weights after the device is lost. The choices and their pins stay."""
        self.chosen = {t: dataclasses.replace(c, version=None) for t, c in self.chosen.items()}
        self.kept = {s: dataclasses.replace(c, version=None) for s, c in self.kept.items()}
        self.trial, self.loaded = None, {}

    def table(self, rejected: Mapping[int, str], labels: Mapping[str, int]) -> VersionTable:
        by_step = {each.version.step: each.version for each in self.choices() if each.version}
        statuses = [
            *(VersionStatus(step, "END") for step in self.ended),
            *(
                VersionStatus(step, "END", Code.FAILED_PRECONDITION, rejected[step])
                for step in sorted(rejected)[-_ENDED_SHOWN:]
            ),
            *(VersionStatus(version.step, "UNLOADING") for version in self.unloading),
            *([] if self.loading is None else [VersionStatus(self.loading, "LOADING")]),
            *(VersionStatus(step, "AVAILABLE") for step in by_step),
        ]
        last_word = {status.step: status for status in statuses}
        return VersionTable(
            self.default.version if self.default else None,
            by_step,
            {t: c.version for t, c in self.chosen.items() if isinstance(t, str) and c.version},
            [last_word[step] for step in sorted(last_word, reverse=True)],
            labels,
            self.trial[1] if self.trial else None,
        )
