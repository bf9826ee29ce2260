"""The engine and the shapes that a GShard model's `DecodeIds` is compiled for."""

import functools
from collections.abc import Mapping, Sequence

from heartbeat.errors import CompileError
from predictor.engines.choose import choose
from predictor.engines.device import Step, Weights
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.models.gshard import batches
from predictor.models.gshard.task import GShardTask, prompt_shapes
from predictor.xla import cpu_layout
from predictor.xla.lower import Shapes, shapes_of
from predictor.xla.pure import Computation
from predictor.xla.split import require_compilable

# With this many rows, a CPU spends its time on arithmetic and not on fetching the weights.
_CPU_ROWS = 128
# A longer window sorts into batches better, and loses more to a kill.
_BATCHES_IN_A_WINDOW = 16


class SearchShapes:
    """Thread-safe.

    `lengths` counts the prompts of each length. If it is only a sample, pass `more_to_come`, and
    other widths are compiled as they are needed. Without it there is one width, for `limit` tokens.
    """

    def __init__(
        self,
        task: GShardTask,
        limit: int,
        engine: EngineSettings,
        session: SessionSettings,
        batch_size: int | None = None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> None:
        self.engine = choose(engine, session, partitions=task.partitions)
        self._by_length = not task.rows_interact
        fixed = lengths is None or task.rows_interact
        self.batch_size = batch_size or task.batch_size
        if lengths and not (fixed or batch_size) and self.engine.platform == "cpu":
            self.batch_size = batches.batch_size_for(
                sum(lengths.values()), task.batch_size, _CPU_ROWS // task.beams
            )

        ladder = batches.ladder(limit, task.beams)
        if lengths is None or fixed:
            self._widths = first = ladder[-1:]
        elif more_to_come:
            first = [width for width in ladder if width >= max(lengths, default=1)][:1]
            self._widths = [width for width in ladder if width >= first[0]]
        else:
            self._widths = first = batches.widths_for(lengths, limit, task.beams, self.batch_size)
        all_shapes = [prompt_shapes(self.batch_size, width) for width in reversed(first)]

        if engine.name == "auto":
            try:
                require_compilable(task.computation(all_shapes[0], sharded=False))
            except CompileError:
                self.engine = choose(engine, session, partitions=task.partitions, compiles=False)
        self.task = task
        self.window = self.batch_size * _BATCHES_IN_A_WINDOW
        self.first = all_shapes
        """What is compiled at the start. Any others are compiled when they first come."""
        self.computation = functools.cache(self._computation)
        self.weights = Weights(self.computation(all_shapes[0]).slots, task.random_value)

    def pack(self, prompts: Sequence[Sequence[int]]) -> list[tuple[Sequence[int], Step]]:
        """The indices of the prompts in each batch, and what to run for it."""
        packed: list[tuple[Sequence[int], Step]] = []
        for group in batches.group([len(p) for p in prompts], self.batch_size, self._by_length):
            feeds = batches.pack([prompts[i] for i in group], self.batch_size, self._widths)
            packed.append((group, (self.computation(shapes_of(feeds)), feeds)))
        return packed

    def _computation(self, shapes: Shapes) -> Computation:
        sharded = self.engine.partitions > 1
        plain = self.task.computation(shapes, sharded)
        return cpu_layout.for_cpu(plain) if self.engine.compiles_for_cpu and not sharded else plain
