"""A language model on an engine: the shapes that it runs in, and prompts in, beams out."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from heartbeat.errors import CompileError
from predictor.engines.choose import choose
from predictor.engines.device import Arrays, Device, Step, Weights
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.language import batches
from predictor.language.batches import Beam
from predictor.language.prompts import Prompt
from predictor.models.gshard import GShardModel, prompt_shapes
from predictor.xla import cpu_layout
from predictor.xla.lower import Shapes, shapes_of
from predictor.xla.pure import Computation
from predictor.xla.split import require_compilable

# With this many rows, a CPU spends its time on arithmetic and not on fetching the weights.
_CPU_ROWS = 128


class Generator:
    """Chooses the engine and the shapes. Thread-safe.

    `lengths` counts the prompts of each length. If it is only a sample, pass `more_to_come`, and
    other widths are compiled as they are needed. Without it there is one width, for `limit` tokens.
    """

    def __init__(
        self,
        model: GShardModel,
        limit: int,
        engine: EngineSettings,
        session: SessionSettings,
        batch_size: int | None = None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> None:
        self.engine = choose(engine, session, partitions=model.partitions)
        self._by_length = not model.rows_interact
        fixed = lengths is None or model.rows_interact
        self.batch_size = batch_size or model.batch_size
        if lengths and not (fixed or batch_size) and self.engine.platform == "cpu":
            self.batch_size = batches.batch_size_for(
                sum(lengths.values()), model.batch_size, _CPU_ROWS // model.beams
            )

        ladder = batches.ladder(limit, model.beams)
        if lengths is None or fixed:
            self._widths = first = ladder[-1:]
        elif more_to_come:
            first = [width for width in ladder if width >= max(lengths, default=1)][:1]
            self._widths = [width for width in ladder if width >= first[0]]
        else:
            self._widths = first = batches.widths_for(lengths, limit, model.beams, self.batch_size)
        all_shapes = [prompt_shapes(self.batch_size, width) for width in reversed(first)]

        if engine.name == "auto":
            try:
                require_compilable(model.computation(all_shapes[0], sharded=False))
            except CompileError:
                self.engine = choose(engine, session, partitions=model.partitions, compiles=False)
        self.model = model
        self.first_shapes = all_shapes
        """What is compiled at the start. Any others are compiled when they first come."""
        self.computation = functools.cache(self._computation)
        self.weights = Weights(self.computation(all_shapes[0]).slots, model.random_value)

    def pack(self, prompts: Sequence[Prompt]) -> list[tuple[Sequence[int], Step]]:
        """The indices of the prompts in each batch, and what to run for it."""
        packed: list[tuple[Sequence[int], Step]] = []
        for group in batches.group([len(p.ids) for p in prompts], self.batch_size, self._by_length):
            feeds = batches.pack([prompts[i].ids for i in group], self.batch_size, self._widths)
            packed.append((group, (self.computation(shapes_of(feeds)), feeds)))
        return packed

    def _computation(self, shapes: Shapes) -> Computation:
        sharded = self.engine.partitions > 1
        plain = self.model.computation(shapes, sharded)
        return cpu_layout.for_cpu(plain) if self.engine.compiles_for_cpu and not sharded else plain


class LanguageInstance:
    """Thread-safe, but for `restore`."""

    def __init__(self, generator: Generator, device: Device) -> None:
        self.generator = generator
        self._executor = device.executor(generator.weights)

    def restore(self, prefix: str | None) -> None:
        self._executor.restore(prefix)

    def compile(self, timeout: float) -> None:
        for shapes in self.generator.first_shapes:
            self._executor.prepare(self.generator.computation(shapes), shapes, timeout)

    def close(self) -> None:
        self._executor.close()

    def prepare(self, prompts: Sequence[Prompt], timeout: float) -> None:
        """Compiles any width that `prompts` are the first to need."""
        for _, (computation, feeds) in self.generator.pack(prompts):
            self._executor.prepare(computation, shapes_of(feeds), timeout)

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Beam]]:
        """Each prompt's beams, best first. There may be any number of prompts."""
        found: dict[int, list[Beam]] = {}
        for indices, step in self.generator.pack(prompts):
            found.update(_unpack(prompts, indices, self._executor.run(*step)))
        return [found[index] for index in range(len(prompts))]

    def stream(self, prompts: Sequence[Prompt]) -> Iterator[dict[int, list[Beam]]]:
        """For each batch as it ends, the beams of its prompts by their index."""
        packed = self.generator.pack(prompts)
        outputs = self._executor.stream([step for _, step in packed])
        for (indices, _), output in zip(packed, outputs, strict=True):
            yield _unpack(prompts, indices, output)


def _unpack(
    prompts: Sequence[Prompt], indices: Sequence[int], outputs: Arrays
) -> dict[int, list[Beam]]:
    beams = batches.unpack([prompts[index].ids for index in indices], outputs)
    return dict(zip(indices, beams, strict=True))
