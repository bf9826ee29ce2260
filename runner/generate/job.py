"""The `generate` job: prompts from files, through an engine, into rows.

The job takes a window of prompts at a time, which the generator sorts into batches by length, and
commits the window's rows in the input's order. A lost device or a kill costs at most one window.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.monitor import Monitor
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.find import locate
from predictor.checkpoints.finite import FiniteCheck
from predictor.checkpoints.layouts.bundle import fingerprint
from predictor.engines.choose import worker_of
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.language import generator as language
from predictor.language.batches import Beam
from predictor.language.prompts import Prompt, PromptSettings, Tokenizer
from predictor.models import ModelSpec, registered
from predictor.models.gshard import GShardModel
from runner.generate.formats import RowFormat
from runner.rows import checkpoint, lines
from runner.rows.loop import Answered, Progress, work_through
from runner.rows.read_ahead import ReadAhead
from runner.rows.writer import Rows, is_stream
from runner.startup import StartupSettings
from runner.supervisor import Supervised, Supervisor

log = logging.getLogger(__name__)

# A longer window sorts better, and loses more to a kill.
_BATCHES_IN_A_WINDOW = 16
_READ_AHEAD = 2048
_LONGEST_LINE = 1 << 20
# The first prompts choose the first shape, but a silent pipe must not keep the job from starting.
_FIRST_PROMPT_SECONDS = 1.0

_Record = tuple[lines.Line, Prompt]


@dataclasses.dataclass(frozen=True)
class GenerateSettings:
    model: ModelSpec
    ckpt_dir: str
    inputs: Sequence[str]
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    format: RowFormat = dataclasses.field(default_factory=RowFormat)
    batch_size: int | None = None
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)
    policy: Policy = dataclasses.field(default_factory=Policy)


def generate(
    settings: GenerateSettings,
    rows: Rows,
    monitor: Monitor,
    stop: threading.Event,
    progress: Progress = lambda done, total: None,
) -> None:
    """Continues every prompt that `rows` does not have yet, and finishes `rows`."""
    spec, prefix = settings.model, None
    with contextlib.ExitStack() as stack:
        if settings.startup.random_weights:
            log.warning("the weights are random, so the continuations mean nothing")
        else:
            worker = worker_of(settings.engine, settings.session)
            held = checkpoint.held(settings.ckpt_dir, rows, worker, settings.policy, spec.task)
            prefix = stack.enter_context(held)
        if settings.ckpt_dir:
            spec = registered.with_run_defaults(spec, locate(settings.ckpt_dir))
        monitor.describe(model=spec.name)
        _Generation(settings, GShardModel(spec), prefix, rows, monitor, stop, progress).run()


class _CheckedInstance(language.LanguageInstance):
    """A search on weights that are not finite still gives ids, which would pass for an answer."""

    def restore(self, prefix: str | None) -> None:
        if prefix is not None:
            with contextlib.closing(FiniteCheck(self.generator.engine.session.timeout)) as check:
                check(prefix, self.generator.weights.wanted)
        super().restore(prefix)


class _Generation:
    def __init__(
        self,
        settings: GenerateSettings,
        model: GShardModel,
        prefix: str | None,
        rows: Rows,
        monitor: Monitor,
        stop: threading.Event,
        progress: Progress,
    ) -> None:
        self._settings = settings
        self._model = model
        self._prefix = prefix
        self._rows = rows
        self._monitor = monitor
        self._stop = stop
        self._tokenizer = model.tokenizer(settings.prompts)
        self._piped = any(path == lines.STDIN or is_stream(path) for path in settings.inputs)
        self._total: int | None = None
        self._progress = lambda done: progress(done, self._total)

    def run(self) -> None:
        job = {
            "model": self._model.identity,
            "checkpoint": self._prefix and fingerprint(self._prefix),
            "tokenising": self._tokenizer.identity,
            "output format": dataclasses.astuple(self._settings.format),
        }
        work_through(
            *(self._rows, job, self._lines(), _key, self._with_prompts, _READ_AHEAD, self._answer),
            *(self._monitor, self._stop, self._progress),
        )

    def _lines(self) -> Iterator[lines.Line]:
        return lines.read_lines(self._settings.inputs, _LONGEST_LINE)

    def _with_prompts(self, all_lines: Iterable[lines.Line]) -> Iterator[_Record]:
        return ((line, _prompt(line, self._tokenizer)) for line in all_lines)

    def _answer(self, ahead: ReadAhead[_Record]) -> Generator[Answered, None, None]:
        settings, piped = self._settings, self._piped
        # Files are read twice: a bad line then costs no compile, and the shapes fit the prompts.
        lengths = None if piped else self._lengths(self._with_prompts(self._lines()))
        self._total = None if lengths is None else lengths.total()
        is_silent = piped and ahead.stays_silent(_FIRST_PROMPT_SECONDS)
        waiting = [] if is_silent else ahead.take(_READ_AHEAD, patient=not piped)
        if not (waiting or is_silent):
            return
        generator = language.Generator(
            self._model,
            self._tokenizer.limit,
            settings.engine,
            settings.session,
            settings.batch_size,
            lengths or self._lengths(waiting),
            more_to_come=piped and not ahead.ended,
        )
        supervisor = Supervisor(generator.engine, settings.startup, self._monitor, self._stop)
        instance = Supervised(supervisor, lambda each: _CheckedInstance(generator, each.device))
        with contextlib.closing(supervisor), contextlib.closing(instance):
            keep_ready = functools.partial(instance.keep_ready, self._prefix)
            keep_ready()
            self._monitor.health.set_hold("job", None)
            size = generator.batch_size * _BATCHES_IN_A_WINDOW
            while waiting := waiting or ahead.take(size, not piped, keep_ready):
                if not piped and len(waiting) < size and not ahead.ended:
                    waiting += ahead.take(size - len(waiting))
                window, waiting = waiting[:size], waiting[size:]
                self._progress(self._rows.done)
                found = instance.run(self._prefix, functools.partial(self._continue, window))
                text = b"".join(
                    settings.format.rows(line, prompt, found[index], self._tokenizer)
                    for index, (line, prompt) in enumerate(window)
                )
                yield Answered([_key(line) for line, _ in window], [text])

    def _continue(
        self, window: Sequence[_Record], instance: language.LanguageInstance
    ) -> dict[int, list[Beam]]:
        monitor, startup = self._monitor, self._settings.startup
        prompts = [prompt for _, prompt in window]
        with monitor.watchdog.guard("compile", startup.compile_limit):
            instance.prepare(prompts, startup.compile_timeout)
        found: dict[int, list[Beam]] = {}
        batches = instance.stream(prompts)
        while len(found) < len(prompts):
            with monitor.phase("generate", limit=startup.stall_limit):
                found |= next(batches)
            self._progress(self._rows.done + len(found))
        with monitor.watchdog.guard("the end of the loop", startup.stall_limit):
            next(batches, None)
        return found

    def _lengths(self, records: Iterable[_Record]) -> collections.Counter[int]:
        lengths: collections.Counter[int] = collections.Counter()
        for _, prompt in records:
            if self._stop.is_set():
                raise StoppedError("stopped")
            lengths[len(prompt.ids)] += 1
        return lengths


def _prompt(line: lines.Line, tokenizer: Tokenizer) -> Prompt:
    try:
        if line.problem:
            raise BadInputError(line.problem)
        return tokenizer.from_text(line.text)
    except BadInputError as error:
        raise BadInputError(f"{line.place}: {error}") from error


def _key(line: lines.Line) -> bytes:
    return line.text.strip().encode()
