"""One model, as requests find it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from heartbeat.errors import excerpt, listed
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.versions import Version, VersionStatus, VersionTable
from runner.serve.settings import ServeSettings

if TYPE_CHECKING:
    from runner.serve.api.tf_serving.request_log import RequestLog

STARTING = "no checkpoint is loaded for this; see /readyz"


class VersionRouter:
    """The event loop reads it. Other threads only replace its public fields."""

    def __init__(self, settings: ServeSettings) -> None:
        self.name = settings.model_name
        self.alias = settings.alias
        self.metric_prefix = settings.metric_prefix
        self.table = VersionTable()
        self.why_no_completions: str | None = STARTING
        """Why OpenAI's routes are not offered."""
        self.request_log: RequestLog | None = None
        targets = () if settings.is_one_of_many else settings.targets
        self._labels = [target for target in targets if isinstance(target, str)]

    def status(self, address: ModelAddress) -> Sequence[VersionStatus]:
        statuses = [each for each in self.table.statuses if address.step in (None, each.step)]
        if address.step is not None and not statuses:
            raise self._no_such_step(address.step)
        return statuses

    def resolve(self, address: ModelAddress) -> Version:
        table, step, label = self.table, address.step, address.label
        if step is None and label:
            step = table.steps_by_label.get(label)
        if step is not None:
            version = table.by_step.get(step)
            if version is None and table.by_step:
                raise self._no_such_step(step)
        elif label:
            if label not in self._labels:
                known = listed([*self._labels, *table.steps_by_label], 20) or "none"
                raise RequestError(
                    f"unknown version label '{excerpt(label, 60)}'; the labels are: {known}"
                )
            version = table.by_label.get(label)
        else:
            version = table.default
        if version is None:
            raise RequestError(STARTING, Code.UNAVAILABLE)
        return version

    def _no_such_step(self, step: int) -> RequestError:
        loaded = ", ".join(map(str, sorted(self.table.by_step))) or "none"
        return RequestError(f"version {step} is not loaded; loaded: {loaded}", Code.NOT_FOUND)
