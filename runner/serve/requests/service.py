"""What every protocol does with a request, between parsing it and encoding its response.

All of it runs on the event loop. Other threads only set its public fields, and read `calls`.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence

from heartbeat.errors import excerpt, listed
from heartbeat.metrics import Metrics
from predictor.batching import OverloadedError
from predictor.generation.completion import Completion
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code, RequestError, status_of
from runner.serve.requests.execution import RequestExecutor, run_on_trial, signature_for
from runner.serve.requests.inference import InferenceRequest, ModelAddress
from runner.serve.requests.metrics import ServingMetrics
from runner.serve.requests.versions import Version, VersionRouter, VersionStatus
from runner.serve.rollout.trial import Rollout
from runner.serve.settings import ServeSettings

_OK = Code.OK

CallLabels = tuple[VersionRouter | None, str, str, str, Code]
"""A call's model, signature, API, entrypoint and status."""


class InferenceService:
    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self.settings = settings
        self._latency = metrics.request_latency
        self.serving_metrics = ServingMetrics(metrics)
        self._ended: dict[CallLabels, list[tuple[float, float | None]]] = {}
        self.executor = RequestExecutor(settings)
        self.routers: Mapping[str, VersionRouter] = {}
        self.draining = False
        self.calls = 0
        """The number of calls that have been admitted and not yet answered."""

    def call(
        self, address: ModelAddress, api: str, entrypoint: str, began: float | None = None
    ) -> "PredictCall":
        return PredictCall(self, address, api, entrypoint, began or time.monotonic())

    def count_refusal(self, code: Code) -> None:
        """Counts a request that was refused before it reached a model."""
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
        raise RequestError(
            f"unknown model '{excerpt(address.name, 60)}'; "
            f"this server has {listed(sorted(routers), 10) or 'none'}",
            Code.NOT_FOUND,
        )


class PredictCall:
    """One call of a model. Its `with` block times it, and releases its version at the end."""

    __slots__ = (
        *("_address", "_api", "_entrypoint", "_router", "_service", "_side", "_version"),
        *("_run_seconds", "began", "completions", "name", "step"),
    )

    def __init__(
        self,
        service: InferenceService,
        address: ModelAddress,
        api: str,
        entrypoint: str,
        began: float,
    ) -> None:
        self.began = began
        self._service = service
        self._address = address
        self._api = api
        self._entrypoint = entrypoint
        self.step = 0
        self.name = "none"
        """The name of the signature or route, for the metrics."""
        self.completions: Sequence[Completion] = ()
        """A language model's answers. A rollout compares the times of calls of similar size."""
        self._run_seconds: float | None = None
        self._version: Version | None = None
        self._router: VersionRouter | None = None
        self._side: tuple[Rollout[Version], bool] | None = None
        """The rollout to report this call's end to, and whether its candidate answered."""

    def __enter__(self) -> "PredictCall":
        # Counted first, so that a drain either sees this call or is seen by it.
        self._service.calls += 1
        if self._service.draining:
            error = RequestError("the server is shutting down", Code.UNAVAILABLE)
            self.__exit__(RequestError, error, None)
            raise error
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._version:
            self._version.references.release()
        self._service.calls -= 1
        self.count(status := status_of(error) if error else _OK)
        if self._side and status is not Code.CANCELLED:
            self._tell_rollout(*self._side, error)

    def _tell_rollout(
        self, rollout: Rollout[Version], is_candidate: bool, error: BaseException | None
    ) -> None:
        if error is None:
            size = (
                len(self.completions),
                sum(len(each.request.prompt) - (each.reused or 0) for each in self.completions),
                sum(len(each.tokens) for each in self.completions),
            )
            rollout.note_alone(is_candidate, size, time.monotonic() - self.began)
        # With --canary=1 the old version gets no requests, so nothing can show that a refusal of
        # bad input is the candidate's fault.
        elif status_of(error) is not Code.INVALID_ARGUMENT or rollout.settings.canary < 1:
            rollout.note_alone(is_candidate, (), None, excerpt(error))

    def count(self, status: Code) -> None:
        router = self._router or self._service.routers.get(self._address.name)
        ending = router, self.name, self._api, self._entrypoint, status
        self._service.note_end(ending, time.monotonic() - self.began, self._run_seconds)

    def require_room(self) -> None:
        """Refuses a request before any work is spent on reading it."""
        address = self._address
        if address.step is None and not address.label:
            router = self._service.routers.get(address.name)
            if router and (version := router.table.default) and version.queue.is_full:
                raise OverloadedError("the queue is full")

    async def infer(self, request: InferenceRequest, deadline: float | None) -> Tensors:
        router, version = self._hold()
        signature, feeds = self._bind(version, request)
        began, executor = time.monotonic(), self._service.executor
        if router.table.rollout and (rollout := self._rollout(router, version)):
            self.step, outputs = await run_on_trial(
                rollout, version, signature, feeds, request, deadline, executor
            )
        else:
            outputs = await executor.run(version, signature, feeds, request, deadline)
        self._note(router, request, feeds, outputs, began)
        return outputs

    async def infer_each(
        self, requests: Sequence[InferenceRequest], deadline: float | None
    ) -> list[Tensors]:
        """Runs several requests on one version. They take no part in a rollout."""
        router, version = self._hold()
        answers, began = [], time.monotonic()
        for request, bound in [(each, self._bind(version, each)) for each in requests]:
            answers.append(await self._service.executor.run(version, *bound, request, deadline))
            self._note(router, request, bound[1], answers[-1], began)
        return answers

    async def infer_at(
        self, address: ModelAddress, request: InferenceRequest, deadline: float
    ) -> Tensors:
        """For a route whose body names the model. The metrics keep the name of the route."""
        self._address, name = address, self.name
        try:
            return await self.infer(request, deadline)
        finally:
            self.name = name

    def hold_for_tokens(self, address: ModelAddress) -> Version:
        """As for generation. No weights are used, so the call is no evidence in a rollout."""
        version, self._side = self.hold_for_completions(address), None
        return version

    def hold_for_completions(self, address: ModelAddress) -> Version:
        """Holds a version for generation. In a rollout, a stream runs on only one of the two."""
        self._address = address
        router, version = self._hold()
        if rollout := self._rollout(router, version):
            is_canary = rollout.routes_to_candidate() and rollout.candidate.references.acquire()
            self._side = rollout, is_canary
            if is_canary:
                version.references.release()
                self._version = version = rollout.candidate
                self.step = version.step
        return version

    def _hold(self) -> tuple[VersionRouter, Version]:
        # A version is closed only after it has left the table, so a second try finds another.
        while True:
            router = self._service.router(self._address)
            if (version := router.resolve(self._address)).references.acquire():
                self._router, self._version, self.step = router, version, version.step
                return router, version

    def _bind(self, version: Version, request: InferenceRequest) -> tuple[Signature, Tensors]:
        signature = signature_for(version, request, settings := self._service.settings)
        self.name = signature.name
        return signature, request.feeds(signature, settings)

    def _rollout(self, router: VersionRouter, version: Version) -> Rollout[Version] | None:
        rollout = router.table.rollout
        if rollout and self._address.step is None and not self._address.label:
            return rollout if rollout.is_open and rollout.candidate is not version else None
        return None

    def _note(
        self,
        router: VersionRouter,
        request: InferenceRequest,
        feeds: Tensors,
        outputs: Tensors,
        began: float,
    ) -> None:
        metrics, self._run_seconds = self._service.serving_metrics, time.monotonic() - began
        if request.method != "predict":
            metrics.note_examples(router.name, len(feeds["inputs"]))
        if (log := router.request_log) and log.should_log():
            is_taken = log.add(router.name, self.step, request, feeds, outputs)
            metrics.note_logged(router.name, Code.OK if is_taken else Code.RESOURCE_EXHAUSTED)
