"""Everything that the job holds for one dataset."""

import contextlib
from collections.abc import Callable, Sequence

from predictor import files
from predictor.checkpoints.follow import Follower
from predictor.checkpoints.layouts import Checkpoint, Run
from runner.decode.queue import CheckpointQueue
from runner.decode.results import Results
from runner.decode.scorers import RANDOM_WEIGHTS, PublishedScore, Scorer, ScoringInstance
from runner.supervisor import Supervisor


class Dataset:
    """A dataset's scorer, results, queue and instances. Only the main thread uses it."""

    def __init__(
        self,
        scorer: Scorer,
        supervisor: Supervisor,
        is_read_here: bool,
        pinned: Sequence[Checkpoint],
    ) -> None:
        """`is_read_here` is false if another machine may be the one to read the checkpoints.

        `pinned` are the pins that were made while the scorer was being built.
        """
        task, settings = scorer.task, scorer.task.settings
        self.scorer = scorer
        self.score: Callable[..., PublishedScore] = scorer.score
        """Beam replaces this, to score on its workers."""
        self.label = task.label
        self.is_ranked = (
            bool(settings.best_metric) and task.is_of_the_loss == settings.ranks_by_loss
        )
        """Whether `--best_metric` is one of this dataset's metrics."""
        self._supervisor = supervisor
        self._instances: list[ScoringInstance] = []
        self._spare: list[ScoringInstance] = []
        self.results = Results(
            task.directory, scorer.params, scorer.engine, task.layout, settings.rescore
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.results.close)
            with files.reading(scorer.path):
                follower = Follower(scorer.path, task.layout)
                self.results.require_run(
                    follower.run,
                    [RANDOM_WEIGHTS] if settings.startup.random_weights else follower.scan(),
                )
            with files.reading(self.results.directory):
                scorer.begin(self.results)
                self.queue = CheckpointQueue(
                    scorer, self.results, supervisor.monitor, self.is_ranked, is_read_here, pinned
                )
            on_error.pop_all()

    @property
    def run(self) -> Run:
        return self.queue.follower.run

    @property
    def has_spare(self) -> bool:
        return bool(self._spare)

    @property
    def needs_instance(self) -> bool:
        """Whether an instance should be made ready although there is nothing to decode."""
        return not self._instances or any(instance.lost for instance in self._spare[:1])

    def take_instance(self) -> ScoringInstance:
        if not self._spare:
            self._instances.append(self.scorer.new_instance(self._supervisor))
            return self._instances[-1]
        return self._spare.pop(0)

    def return_instance(self, instance: ScoringInstance) -> None:
        self._spare = [d for d in self._instances if d is instance or d in self._spare]

    def close_extra_instances(self) -> None:
        """Frees the memory that decoding side by side took."""
        for instance in self._spare[1:]:
            self._spare.remove(instance)
            self._instances.remove(instance)
            instance.close()

    def close(self) -> None:
        for instance in self._spare:
            instance.close()
        self.queue.close()
        self.results.close()
