"""What every protocol does with a request, apart from reading and writing it.

All of it runs on the event loop. Other threads only set its public fields, and read `calls`.
"""

import functools
import time
from collections.abc import Mapping, Sequence

from heartbeat.errors import excerpt, listed
from heartbeat.metrics import Metrics
from runner.serve.calls import PredictCall
from runner.serve.errors import Code, RequestError
from runner.serve.listing import STARTING, Listing
from runner.serve.questions import ModelAddress
from runner.serve.runs import Runs
from runner.serve.serving_metrics import ServingMetrics
from runner.serve.settings import ServeSettings
from runner.serve.versions import Status, Version


class Service:
    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self.settings = settings
        self.latency = functools.lru_cache(maxsize=4096)(
            lambda name, status: metrics.request_latency.labels(name, status.name)
        )
        self.serving_metrics = ServingMetrics(metrics)
        self.runs = Runs(settings)
        self.listings: Mapping[str, Listing] = {}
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
        self.latency("none", code).observe(0)

    def status(self, address: ModelAddress) -> Sequence[Status]:
        return self.listing(address).status(address)

    def resolve(self, address: ModelAddress) -> Version:
        return self.listing(address).resolve(address)

    def can_answer(self, address: ModelAddress) -> bool:
        try:
            return bool(self.resolve(address)) and not self.draining
        except RequestError:
            return False

    def listing(self, address: ModelAddress) -> Listing:
        listings = self.listings
        if listing := listings.get(address.name):
            return listing
        if not address.name:
            raise RequestError("the request names no model")
        if self.is_starting:
            raise RequestError(STARTING, Code.UNAVAILABLE)
        raise RequestError(
            f"unknown model '{excerpt(address.name, 60)}'; "
            f"this server has {listed(sorted(listings), 10) or 'none'}",
            Code.NOT_FOUND,
        )
