"""What every protocol does with a request, apart from reading and writing it.

All of it runs on the event loop. Other threads only set its public fields, and read `calls`.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence

from heartbeat.errors import excerpt, listed
from heartbeat.metrics import Metrics
from runner.serve.errors import Code, RequestError
from runner.serve.requests.calls import CallLabels, PredictCall
from runner.serve.requests.execution import RequestExecutor
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.listing import STARTING, VersionRouter
from runner.serve.requests.metrics import ServingMetrics
from runner.serve.requests.versions import Version, VersionStatus
from runner.serve.settings import ServeSettings


class InferenceService:
    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self.settings = settings
        self._latency = metrics.request_latency
        self.serving_metrics = ServingMetrics(metrics)
        self._ended: dict[CallLabels, list[tuple[float, float | None]]] = {}
        self.executor = RequestExecutor(settings)
        self.routers: Mapping[str, VersionRouter] = {}
        self.is_starting = bool(settings.model_config_file)
        """Whether it is too early to say that a model is unknown."""
        self.draining = False
        self.calls = 0
        """The calls of a model that have been let in and not yet answered."""

    def call(
        self, address: ModelAddress, api: str, entrypoint: str, began: float | None = None
    ) -> PredictCall:
        return PredictCall(self, address, api, entrypoint, began or time.monotonic())

    def count_refusal(self, code: Code) -> None:
        """Of a request that never became a call."""
        self._latency.labels("none", code.name).observe(0)

    def note_end(self, ending: CallLabels, seconds: float, run_seconds: float | None) -> None:
        """The calls that end in one pass of the loop are counted together, in the next."""
        if alike := self._ended.get(ending):
            return alike.append((seconds, run_seconds))
        if not self._ended:
            asyncio.get_running_loop().call_soon(self._count_ended)
        self._ended[ending] = [(seconds, run_seconds)]

    def _count_ended(self) -> None:
        ended, self._ended = self._ended, {}
        for (router, name, api, entrypoint, status), times in ended.items():
            prefix, model = (router.metric_prefix, router.name) if router else ("", "")
            seconds = [whole for whole, _ in times]
            self._latency.labels(prefix + name, status.name).observe_all(seconds)
            self.serving_metrics.note_requests(model, api, entrypoint, status, seconds)
            if runs := [run for _, run in times if run is not None]:
                self.serving_metrics.note_runs(model, api, runs)

    def status(self, address: ModelAddress) -> Sequence[VersionStatus]:
        return self.router(address).status(address)

    def resolve(self, address: ModelAddress) -> Version:
        return self.router(address).resolve(address)

    def can_answer(self, address: ModelAddress) -> bool:
        try:
            return bool(self.resolve(address)) and not self.draining
        except RequestError:
            return False

    def router(self, address: ModelAddress) -> VersionRouter:
        routers = self.routers
        if router := routers.get(address.name):
            return router
        if not address.name:
            raise RequestError("the request names no model")
        if self.is_starting:
            raise RequestError(STARTING, Code.UNAVAILABLE)
        raise RequestError(
            f"unknown model '{excerpt(address.name, 60)}'; "
            f"this server has {listed(sorted(routers), 10) or 'none'}",
            Code.NOT_FOUND,
        )
