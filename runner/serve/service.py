"""What both protocols do with a request, apart from reading and writing it.

All of it runs on the event loop. Other threads only set its public fields, and read `calls`.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heartbeat.errors import DeadlineError, excerpt, listed
from heartbeat.metrics import Metrics
from predictor.batching import OverloadedError
from predictor.batching.function import ExpiredInQueueError
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from runner.serve.errors import Code, RequestError, code_of
from runner.serve.signatures import fetches_of
from runner.serve.versions import Status, Table, Version

# gRPC reports the lack of a deadline as one that is centuries away.
_LONGEST_WAIT_SECONDS = 1e6
NO_SIGNATURES = "this model has no signatures; use /v1/completions or /v1/chat/completions"
STARTING = "no checkpoint is loaded for this; see /readyz"


class ModelAddress(NamedTuple):
    name: str
    step: int | None = None
    label: str = ""


class Service:
    def __init__(
        self, model_name: str, labels: Sequence[str], metrics: Metrics, alias: str = ""
    ) -> None:
        self.model_name = model_name
        self.alias = alias
        self.no_completions: str | None = STARTING
        """Why OpenAI's routes are not offered."""
        self._labels = labels
        self.latency = functools.lru_cache(maxsize=1024)(metrics.request_latency.labels)
        self.table = Table()
        self.draining = False
        self.calls = 0
        """The predict requests that have been let in and not yet answered."""

    def call(self) -> "PredictCall":
        return PredictCall(self)

    def require_room(self) -> None:
        """Refuses a request before any work is spent on reading it."""
        if (version := self.table.default) and version.answers.is_full:
            raise OverloadedError("the queue is full")

    def count_refusal(self, code: Code) -> None:
        """Of a request that never became a call."""
        self.latency("none", code.name).observe(0)

    def status(self, spec: ModelAddress) -> Sequence[Status]:
        self._check_name(spec)
        statuses = [each for each in self.table.statuses if spec.step in (None, each.step)]
        if spec.step is not None and not statuses:
            raise self._no_such_step(spec.step)
        return statuses

    def metadata(self, spec: ModelAddress) -> tuple[int, Mapping[str, Signature]]:
        version = self.resolve(spec)
        return version.step, version.signatures

    def resolve(self, spec: ModelAddress) -> Version:
        self._check_name(spec)
        table = self.table
        if spec.step is not None:
            version = table.by_step.get(spec.step)
            if version is None and table.by_step:
                raise self._no_such_step(spec.step)
        elif spec.label:
            if spec.label not in self._labels:
                raise RequestError(
                    f"unknown version label '{excerpt(spec.label, 60)}'; "
                    f"the labels are: {listed(self._labels) or 'none'}"
                )
            version = table.by_label.get(spec.label)
        else:
            version = table.default
        if version is None:
            raise RequestError(STARTING, Code.UNAVAILABLE)
        return version

    def _check_name(self, spec: ModelAddress) -> None:
        if not spec.name:
            raise RequestError("the request names no model")
        if spec.name != self.model_name:
            raise RequestError(
                f"unknown model '{excerpt(spec.name, 60)}'; this server has '{self.model_name}'",
                Code.NOT_FOUND,
            )

    def _no_such_step(self, step: int) -> RequestError:
        loaded = ", ".join(map(str, sorted(self.table.by_step))) or "none"
        return RequestError(f"version {step} is not loaded; loaded: {loaded}", Code.NOT_FOUND)


class PredictCall:
    """One predict request: `open`, then `run`, inside a `with` block that times it."""

    __slots__ = ("_gone", "_service", "_signature", "_version", "_waiter", "began", "name", "step")

    def __init__(self, service: Service) -> None:
        self._service = service
        self._version: Version | None = None
        self._signature: Signature | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._gone = False
        self.began = time.monotonic()
        self.step = 0
        self.name = "none"
        """Of the signature or route, for the metrics."""

    def __enter__(self) -> "PredictCall":
        # Counted first, so that a drain either sees this call or is seen by it.
        self._service.calls += 1
        if self._service.draining:
            error = RequestError("the server is shutting down", Code.UNAVAILABLE)
            self.__exit__(RequestError, error, None)
            raise error
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._version:
            self._version.holders.leave()
        self._service.calls -= 1
        if error is None:
            status = "OK"
        else:
            status = (code_of(error) if isinstance(error, Exception) else Code.CANCELLED).name
        self._service.latency(self.name, status).observe(time.monotonic() - self.began)

    def hold(self, spec: ModelAddress) -> Version:
        """Takes hold of the version that will answer."""
        version = self._service.resolve(spec)
        # A version is closed only after it has left the table, so the next look finds another.
        while not version.holders.enter():
            version = self._service.resolve(spec)
        self._version, self.step = version, version.step
        return version

    def open(self, spec: ModelAddress, signature_name: str, if_unknown: Code) -> Signature:
        """Holds a version, and returns its signature."""
        version = self.hold(spec)
        if not version.signatures:
            raise RequestError(NO_SIGNATURES, if_unknown)
        self._signature = version.signatures.get(signature_name or DEFAULT_SIGNATURE)
        if self._signature is None:
            raise RequestError(
                f"unknown signature '{excerpt(signature_name or DEFAULT_SIGNATURE, 60)}'; "
                f"set signature_name to one of: {listed(sorted(version.signatures), 20)}",
                if_unknown,
            )
        self.name = self._signature.name
        return self._signature

    async def run(
        self, feeds: Tensors, output_filter: Sequence[str], deadline: float | None
    ) -> Tensors:
        """The outputs. If the task is cancelled or time runs out, queued work is withdrawn."""
        assert self._version and self._signature
        fetches = fetches_of(self._signature, output_filter)
        timeout = None if deadline is None else deadline - time.monotonic()
        if timeout is not None and timeout > _LONGEST_WAIT_SECONDS:
            timeout = None
        future = self._version.answers.submit(self._signature, feeds, fetches, timeout)
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        future.add_done_callback(self._wake_from_thread)
        timer = None if timeout is None else loop.call_later(timeout, self._wake)
        try:
            await self._waiter
        finally:
            if timer:
                timer.cancel()
            withdrawn = future.cancel()
        if self._gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        if withdrawn:
            raise ExpiredInQueueError("the deadline passed in the queue")
        if not future.done():
            raise DeadlineError("the deadline passed while the model was running")
        return future.result()

    def abandon(self) -> None:
        self._gone = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _wake_from_thread(self, future: object) -> None:
        assert self._waiter
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            self._waiter.get_loop().call_soon_threadsafe(self._wake)
