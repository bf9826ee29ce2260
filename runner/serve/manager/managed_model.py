"""One model's life in a server: waiting for its run, building it, following it, and closing it."""

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import TypeVar

from heartbeat.errors import (
    BadInputError,
    DeviceLostError,
    OutOfMemoryError,
    StoppedError,
    excerpt,
    listed,
)
from heartbeat.monitor import Backlog, ModelState, Monitor
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.checkpoints.choose import BEST
from predictor.checkpoints.find import locate
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.recognise import EXPECTED, describe_contents
from predictor.checkpoints.pin_store import PinStore, pin_store
from predictor.engines.choose import Engine, worker_of
from predictor.generation import signatures as generating
from predictor.models.base import Capability, ModelOptions
from predictor.models.language import LanguageModel, SteppedModel
from predictor.models.open import open_model
from predictor.models.signatures import SignatureModel
from predictor.models.source import layout_of_source
from predictor.tensors.signature import Signature
from runner.serve.config.models import MOST_VERSIONS, VersionPolicy
from runner.serve.manager.hosts.base import Servable
from runner.serve.manager.hosts.generation import GenerationHost
from runner.serve.manager.hosts.search import signatures_of
from runner.serve.manager.hosts.signatures import SignatureHost
from runner.serve.manager.loader import Loader, LoaderContext
from runner.serve.requests.signatures import pad_values
from runner.serve.requests.versions import VersionRouter, VersionTable
from runner.serve.settings import ModelSettings
from runner.startup import BUILDING
from runner.supervisor import Supervisor, waited_out

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 30.0
_CLOSING_SECONDS = 5.0
_POLL_SECONDS = 0.05
_MOST_ADAPTER_BYTES = 2 << 30


class ManagedModel:
    """One model, with a thread that builds it and follows its checkpoints.

    An error ends that thread if the model is required or the device is lost. Any other error marks
    the model as failed, and the thread tries again later.
    """

    def __init__(
        self,
        settings: ModelSettings,
        version_policy: VersionPolicy,
        monitor: Monitor,
        loads: threading.Semaphore,
        supervisor_of: Callable[[Engine], Supervisor],
    ) -> None:
        self.settings = settings
        self.version_policy = version_policy
        self.router = VersionRouter(settings)
        self.monitor = monitor
        self.monitor.health.set_hold("job", "starting")
        self.stop = stop = threading.Event()
        self.failure = ""
        """Why the model failed to start, or empty if it has not failed."""
        self.ended: futures.Future[None] = futures.Future()
        self._context = LoaderContext(settings, self.monitor, self.router, stop, loads, self._show)
        self._supervisor_of = supervisor_of
        self._loader: Loader | None = None
        self.layout: Layout | None = None
        self._waits = False
        self._pins = contextlib.ExitStack()
        self._showing = threading.Lock()
        self._is_shown = False
        self._state = ModelState(settings.path, trouble="starting"), Backlog()

    @property
    def has_scanned(self) -> bool:
        """Whether the checkpoints found at the start have all been loaded or rejected."""
        return self._waits or self.ended.done() or bool(self._loader and self._loader.has_scanned)

    def recognise(self, stop: threading.Event | None = None) -> Layout | None:
        """Finds the run's layout, or None while it is too early to tell. Raises BadInputError."""
        self.layout = self._retrying_storage(lambda: _layout_of(self.settings), stop)
        return self.layout

    def start(self, after_build: Callable[[], None]) -> None:
        self.ended = in_daemon_thread("loader", lambda: self._run(after_build))

    def set_shown(self, is_shown: bool) -> None:
        """Only a model that is in service is on the page and in the metrics."""
        with self._showing:
            was_shown, self._is_shown = self._is_shown, is_shown
            if was_shown and not is_shown:
                self.monitor.set_model(self.settings.model_name, None)
                self.monitor.set_backlog(self._queue, None)
                self.monitor.metrics.forget_batching(f"{self.settings.model_name}/")
        self._show(*self._state)

    def propose(self, version_policy: VersionPolicy | None) -> set[int]:
        """Loads a policy's versions beside the present ones, and returns the steps that loaded."""
        loader = self._loader
        return loader.propose(version_policy) if loader and loader.has_scanned else set()

    def adopt(self, version_policy: VersionPolicy) -> None:
        self.version_policy = version_policy
        if loader := self._loader:
            loader.adopt(version_policy)

    def drain(self) -> None:
        """Waits for the requests of a model that is out of service, for up to --drain_timeout."""
        self.stop.set()
        give_up_at = time.monotonic() + self.settings.drain_timeout
        while self._loader and not self._loader.is_idle() and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self.stop.set()
        futures.wait([self.ended], _CLOSING_SECONDS if self._loader else 0)
        self._unload()
        if request_log := self.router.request_log:
            request_log.close()

    def _unload(self) -> None:
        loader, self._loader = self._loader, None
        if loader:
            loader.close()
        self._pins.close()

    def _run(self, after_build: Callable[[], None]) -> None:
        while True:
            try:
                return self._follow(after_build)
            except (StoppedError, DeviceLostError):
                raise
            except Exception as error:
                if self.settings.is_required:
                    raise
                self._unload()
                if self.failure != (cause := excerpt(files.reason(error), 600)):
                    is_a_bug = not isinstance(
                        error, (BadInputError, OutOfMemoryError, *files.FILE_ERRORS)
                    )
                    log.error("%s%s", self.settings.log_prefix, cause, exc_info=is_a_bug)
                self.failure, self.layout, self.router.table = cause, None, VersionTable()
                self.router.why_no_completions, self.router.capabilities = None, Capability(0)
                self._wait_because(cause)
            if self.stop.wait(RETRY_SECONDS):
                return None

    def _follow(self, after_build: Callable[[], None]) -> None:
        settings, monitor = self.settings, self.monitor
        if not (layout := self.layout or self.recognise() or self._wait_for_run()):
            return
        run = self._retrying_storage(lambda: locate(settings.path, layout))
        pins = self._retrying_storage(
            lambda: self._pins.enter_context(self._pin_store(layout, run))
        )
        with BUILDING, monitor.phase("build", limit=settings.startup.compile_limit):
            servable = self._retrying_storage(lambda: _build(settings, layout, run, monitor))
        after_build()
        self.router.capabilities = servable.capabilities
        self.router.why_no_completions = servable.why_no_completions
        monitor.describe(model=servable.description, follow=str(settings.policy))
        supervisor, version_policy = self._supervisor_of(servable.engine), self.version_policy
        self._loader = loader = self._retrying_storage(
            lambda: Loader(self._context, servable, supervisor, layout, pins, version_policy)
        )
        self.failure = ""
        if self.version_policy is not version_policy:
            loader.adopt(self.version_policy)
        loader.follow()

    def _wait_for_run(self) -> Layout | None:
        """Waits until the run's layout can be told. Returns None if the model is stopped first."""
        path = self.settings.path
        contents = self._retrying_storage(
            lambda: describe_contents(os.path.join(path, "train"), path)
        )
        waiting = f"waiting for a checkpoint; {contents}; {EXPECTED}"
        log.info("%s%s", self.settings.log_prefix, waiting)
        self._wait_because(waiting)
        while not self.stop.wait(min(self.settings.poll_seconds, 5.0)):
            if layout := self.recognise():
                return layout
        return None

    def _wait_because(self, reason: str) -> None:
        self.monitor.health.set_hold("job", reason)
        self._show(ModelState(self.settings.path, trouble=reason), Backlog())
        self._waits = True

    def _pin_store(self, layout: Layout, run: Run) -> contextlib.AbstractContextManager[PinStore]:
        settings = self.settings
        output_dir = files.absolute(settings.output_dir or run.log_dir)
        is_exported = layout.export_kind and (run.only or not settings.ckpt_dir)
        if not is_exported:
            self.monitor.describe(ckpt_dir=settings.ckpt_dir, output_dir=output_dir)
        # Local exports need no pins: no trainer deletes them, and we may not write beside them.
        if is_exported and not files.in_bucket(run.log_dir):
            return contextlib.nullcontext(PinStore(None))
        return pin_store(output_dir, bool(worker_of(settings.engine, settings.session)), layout)

    @property
    def _queue(self) -> str:
        return self.settings.namespace or "serve"

    def _show(self, state: ModelState, backlog: Backlog) -> None:
        state = dataclasses.replace(state, prompts=self.monitor.facts().get("prompts", ""))
        with self._showing:
            self._state = state, backlog
            if self._is_shown:
                self.monitor.set_model(self.settings.model_name, state)
                self.monitor.set_backlog(self._queue, backlog)

    def _retrying_storage(self, start: Callable[[], T], stop: threading.Event | None = None) -> T:
        def reading() -> T:
            with files.reading(self.settings.path):
                return start()

        # Only a required model waits out a storage fault. Others would delay the whole config.
        patience = self.settings.startup.recovery_timeout if self.settings.is_required else 0
        return waited_out(reading, patience, self.monitor, stop or self.stop)


def _options(settings: ModelSettings) -> ModelOptions:
    return ModelOptions(
        spec=settings.model,
        inference_graph=settings.inference_graph,
        output_dir=settings.output_dir,
        prompts=settings.prompts,
        language=settings.language,
        engine=settings.engine,
        session=settings.session,
    )


def _layout_of(settings: ModelSettings) -> Layout | None:
    """None while the run is too young to tell. Refuses settings that cannot go with the layout."""
    path = settings.path
    layout = layout_of_source(
        path,
        _options(settings),
        settings.policy,
        settings.checkpoint_pattern,
        is_saved_model=bool(settings.saved_model),
        is_base_path=bool(settings.base_path),
        is_run=bool(settings.ckpt_dir),
    )
    wants_scores = BEST in settings.targets or settings.policy.metric
    if wants_scores and layout and layout.export_kind and layout.locate(path).only:
        raise BadInputError(f"one {layout.export_kind} has no scores to be best by")
    return layout


def _build(settings: ModelSettings, layout: Layout, run: Run, monitor: Monitor) -> Servable:
    """Opens the model. This may take long, since its code is imported and its graph exported."""
    options = _options(settings)
    model = open_model(
        run, Capability.PREDICT | Capability.GENERATE | Capability.SAMPLE, options, layout
    )
    if isinstance(model, LanguageModel):
        return _build_language_model(model, settings, monitor)
    if isinstance(model, SignatureModel):
        _check_names(model.signatures, settings)
        monitor.describe(dtype=model.dtype)
        opener = functools.partial(SignatureHost, model, settings, monitor)
        return Servable(settings.alias, model.engine(), opener, capabilities=model.capabilities)

    from runner.serve.manager.hosts.graph import GraphContext, GraphHost
    from runner.serve.manager.hosts.served_graph import graphs_of

    if settings.is_required:
        settings.language.require_unused("this model is not a language model")
    graphs = graphs_of(model, settings)
    if graphs.model:
        _check_names(graphs.model.signatures, settings)
    host = functools.partial(GraphHost, GraphContext(graphs, settings, monitor))
    return Servable(graphs.description, graphs.engine, host, bool(graphs.model))


def _build_language_model(
    model: LanguageModel, settings: ModelSettings, monitor: Monitor
) -> Servable:
    plan, tokenizer = model.plan(settings.batch_size), model.tokenizer_at(None)
    signatures, description = generating.signatures_of(model.capabilities), settings.alias
    if model.search:
        signatures, description = signatures_of(model.search, tokenizer), model.name
    _check_names(signatures, settings)
    if model.capabilities & (Capability.SAMPLE | Capability.TRANSLATE):
        prompts = "chat" if tokenizer.template else "text"
        monitor.describe(prompts=prompts, dtype=model.dtype)
    host = functools.partial(GenerationHost, model, plan, signatures, settings, monitor)
    servable = Servable(
        description, plan.engine, host, True, model.why_no_sampling, model.capabilities
    )
    if not (isinstance(model, SteppedModel) and model.adapter_at and model.base_fingerprint):
        return servable
    kept = min(max(_MOST_ADAPTER_BYTES // max(model.checkpoint_bytes, 1), 1), MOST_VERSIONS)
    return dataclasses.replace(
        servable, base_fingerprint=model.base_fingerprint(), versions_kept=kept
    )


def _check_names(signatures: Mapping[str, Signature], settings: ModelSettings) -> None:
    """Refuses a misspelt name in a flag, which would otherwise only turn batching off unseen."""
    if not settings.is_required:
        return
    feeds = {name for signature in signatures.values() for name in signature.feeds}
    for flag, given, known in (
        ("pad_values", settings.pad_values, feeds),
        ("batch_safe", settings.batch_safe, set(signatures)),
    ):
        if unknown := sorted(set(given) - known):
            raise BadInputError(
                f"--{flag} names {listed(unknown)}; the model has {listed(sorted(known), 20)}"
            )
    for signature in signatures.values():
        pad_values(signature, settings.pad_values)
