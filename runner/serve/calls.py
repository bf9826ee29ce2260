"""One call of a model, from its arrival to its metrics. It runs on the event loop."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from heartbeat.errors import excerpt
from predictor.batching import OverloadedError
from predictor.language.completion import Completion
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve import trials
from runner.serve.errors import Code, RequestError, status_of
from runner.serve.listing import Listing
from runner.serve.questions import ModelAddress, Question
from runner.serve.rollout import Rollout
from runner.serve.runs import signature_for
from runner.serve.versions import Version

if TYPE_CHECKING:
    from runner.serve.service import Service

_OK = Code.OK

Ending = tuple[Listing | None, str, str, str, Code]
"""A call's model, signature, API, entrypoint and status."""


class PredictCall:
    """Use it in a `with` block, which times it and lets go of its version."""

    __slots__ = (
        *("_address", "_api", "_entrypoint", "_listing", "_service", "_side", "_version"),
        *("_run_seconds", "began", "completions", "name", "step"),
    )

    def __init__(
        self, service: "Service", address: ModelAddress, api: str, entrypoint: str, began: float
    ) -> None:
        self.began = began
        self._service = service
        self._address = address
        self._api = api
        self._entrypoint = entrypoint
        self.step = 0
        self.name = "none"
        """Of the signature or route, for the metrics."""
        self.completions: Sequence[Completion] = ()
        """A language model's answers. A rollout compares only those of one size."""
        self._run_seconds: float | None = None
        self._version: Version | None = None
        self._listing: Listing | None = None
        self._side: tuple[Rollout, bool] | None = None
        """The rollout that is told of its end, and whether the candidate answered."""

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
            self._version.holders.leave()
        self._service.calls -= 1
        self.count(status := status_of(error) if error else _OK)
        if self._side and status is not Code.CANCELLED:
            self._tell_rollout(*self._side, error)

    def _tell_rollout(
        self, rollout: Rollout, is_candidate: bool, error: BaseException | None
    ) -> None:
        if error is None:
            size = (
                len(self.completions),
                sum(len(each.request.prompt) - (each.reused or 0) for each in self.completions),
                sum(len(each.tokens) for each in self.completions),
            )
            rollout.note_alone(is_candidate, size, time.monotonic() - self.began)
        # Only the old version's own rate of refusals can show that a refusal is the candidate's.
        elif status_of(error) is not Code.INVALID_ARGUMENT or rollout.settings.canary < 1:
            rollout.note_alone(is_candidate, (), None, excerpt(error))

    def count(self, status: Code) -> None:
        listing = self._listing or self._service.listings.get(self._address.name)
        ending = listing, self.name, self._api, self._entrypoint, status
        self._service.note_end(ending, time.monotonic() - self.began, self._run_seconds)

    def require_room(self) -> None:
        """Refuses a request before any work is spent on reading it."""
        address = self._address
        if address.step is None and not address.label:
            listing = self._service.listings.get(address.name)
            if listing and (version := listing.table.default) and version.answers.is_full:
                raise OverloadedError("the queue is full")

    async def ask(self, question: Question, deadline: float | None) -> Tensors:
        listing, version = self._hold()
        signature, feeds = self._bind(version, question)
        began, runs = time.monotonic(), self._service.runs
        if listing.table.rollout and (rollout := self._rollout(listing, version)):
            self.step, outputs = await trials.tried(
                rollout, version, signature, feeds, question, deadline, runs
            )
        else:
            outputs = await runs.run(version, signature, feeds, question, deadline)
        self._note(listing, question, feeds, outputs, began)
        return outputs

    async def ask_each(
        self, questions: Sequence[Question], deadline: float | None
    ) -> list[Tensors]:
        """One version answers them all, so they take no part in a rollout."""
        listing, version = self._hold()
        answers, began = [], time.monotonic()
        for question, bound in [(each, self._bind(version, each)) for each in questions]:
            answers.append(await self._service.runs.run(version, *bound, question, deadline))
            self._note(listing, question, bound[1], answers[-1], began)
        return answers

    def hold_for_completions(self, address: ModelAddress) -> Version:
        """A stream is never copied, so in a rollout it goes to one version."""
        self._address = address
        listing, version = self._hold()
        if rollout := self._rollout(listing, version):
            is_canary = rollout.takes_one() and rollout.candidate.holders.enter()
            self._side = rollout, is_canary
            if is_canary:
                version.holders.leave()
                self._version = version = rollout.candidate
                self.step = version.step
        return version

    def _hold(self) -> tuple[Listing, Version]:
        # A version is closed only after it has left the table, so the next look finds another.
        while True:
            listing = self._service.listing(self._address)
            if (version := listing.resolve(self._address)).holders.enter():
                self._listing, self._version, self.step = listing, version, version.step
                return listing, version

    def _bind(self, version: Version, question: Question) -> tuple[Signature, Tensors]:
        signature = signature_for(version, question, settings := self._service.settings)
        self.name = signature.name
        return signature, question.feeds(signature, settings)

    def _rollout(self, listing: Listing, version: Version) -> Rollout | None:
        rollout = listing.table.rollout
        if rollout and self._address.step is None and not self._address.label:
            return rollout if rollout.is_open and rollout.candidate is not version else None
        return None

    def _note(
        self, listing: Listing, question: Question, feeds: Tensors, outputs: Tensors, began: float
    ) -> None:
        metrics, self._run_seconds = self._service.serving_metrics, time.monotonic() - began
        if question.method != "predict":
            metrics.note_examples(listing.name, len(feeds["inputs"]))
        if (log := listing.request_log) and log.wants_one():
            is_taken = log.add(listing.name, self.step, question, feeds, outputs)
            metrics.note_logged(listing.name, Code.OK if is_taken else Code.RESOURCE_EXHAUSTED)
