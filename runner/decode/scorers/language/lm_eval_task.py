"""`--tasks`: lm-eval builds a task's requests and computes its metrics, and our engine answers."""

import contextlib
import functools
import hashlib
import json
import logging
import numbers
import random
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import lm_eval.api.task
import numpy as np
from lm_eval import defaults, evaluator, evaluator_utils
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from heartbeat.errors import (
    BadInputError,
    DecoderError,
    MissingTokenizerError,
    UnscorableError,
    excerpt,
)
from heartbeat.monitor import Monitor
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.models import params_text
from predictor.models.language import SteppedModel
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.decode.scorers.language.base import EngineScorer, SharedEngine
from runner.decode.scorers.language.lm_eval_model import EngineModel

log = logging.getLogger(__name__)

_SOURCE_CHARACTERS = 1000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# These say where the data is. The data itself is recorded.
_PLACES = ("dataset_path", "dataset_kwargs", "metadata")

# It would draw a bar into the log for each task of each checkpoint, and has no setting for that.
lm_eval.api.task.tqdm = functools.partial(tqdm, disable=True)


class LmEvalScorer(EngineScorer):
    """One task, group or tag of lm-eval's."""

    def __init__(
        self,
        task: ScoringTask,
        model: SteppedModel,
        monitor: Monitor,
        stop: threading.Event,
        others: Sequence[Scorer] = (),
    ) -> None:
        super().__init__(task, model, monitor, stop, others)
        asked = self._asked
        with _as_the_tasks_fault(asked.task), _seeded():
            self._loaded = _manager(asked.include_path).load([asked.task])
            self._tasks: Mapping[str, Any] = self._loaded["tasks"]
            digest = hashlib.sha256()
            for name, each in self._tasks.items():
                self._prepare(name, each)
                digest.update(_described(each).encode(errors="replace"))
                self.expected_examples += len({i.doc_id for i in each.instances})
        first = next(iter(self._tasks.values()))
        log.info(
            "%s: read %s examples with lm-eval, %d-shot. The first request ends %r",
            task.label,
            f"{self.expected_examples:,.0f}",
            first.get_config("num_fewshot"),
            str(first.instances[0].args[0])[-300:],
        )
        self.params = params_text.written(
            {
                "scorer": "lm-eval",
                "scorer.task": digest.hexdigest()[:16],
                "scorer.apply_chat_template": bool(asked.apply_chat_template),
                "scorer.tokenizer": self._model.tokenizer_at(None).files.fingerprint
                if asked.prompts.tokenizer
                else "the checkpoint's own",
                "scorer.dtype": self._model.dtype,
                "scorer.max_tokens": asked.max_tokens or "the task's",
                "scorer.seed": asked.seed,
            }
        )

    def _prepare(self, name: str, task: Any) -> None:
        """Sets the task up as lm-eval's command would, and builds its requests."""
        if getattr(task, "UNSAFE_CODE", False):
            raise BadInputError(
                f"the task {name} would execute the model's output, which is never done here; "
                "judge it in a sandbox of your own with --metrics MODULE:FUNCTION"
            )
        shots, asked = task.get_config("num_fewshot"), self._asked
        # A task that is written for no examples keeps to that.
        if shots != 0:
            given = asked.num_fewshot
            task.set_config(key="num_fewshot", value=(shots or 0) if given is None else given)
        task.set_fewshot_seed(seed=defaults.DEFAULT_OTHER_SEED)
        task.build_all_requests(limit=evaluator_utils.get_sample_size(task, asked.limit))

    def measure(self, instance: SharedEngine, request: ScoringRequest) -> tuple[Result, Any]:
        tokenizer, asked = self._model.tokenizer_at(request.copy.path), self._asked
        if not tokenizer.prefers_text:
            raise MissingTokenizerError(
                f"{request.copy.name} has no tokenizer yet; --tokenizer can name one"
            )
        in_an_example = sum(len(t.instances) for t in self._tasks.values()) / self.expected_examples

        def evaluate(generator: Generator) -> Any:
            def completed(requests: Iterable[Request]) -> Iterator[Completion]:
                calls = ((f"the task {asked.task}", [each]) for each in requests)
                with contextlib.closing(self._completed(generator, calls)) as found:
                    for number, (completion,) in enumerate(found, 1):
                        request.on_progress(min(number / in_an_example, self.expected_examples))
                        yield completion

            for each in self._tasks.values():
                each.set_fewshot_seed(seed=defaults.DEFAULT_OTHER_SEED)
            try:
                return evaluator.evaluate(
                    lm=EngineModel(tokenizer, generator.context, completed, asked),
                    task_dict=self._loaded,
                    limit=asked.limit,
                    bootstrap_iters=0,
                    apply_chat_template=bool(asked.apply_chat_template),
                    fewshot_as_multiturn=True,
                )
            except BadInputError as error:
                raise UnscorableError(str(error)) from error

        found, seconds = self._timed(instance, request, evaluate)
        # The metrics of the one task, or of the outermost group, have plain names.
        inner = {name for names in found["group_subtasks"].values() for name in names}
        outer = found["results"].keys() - inner
        values = {
            ("" if outer == {name} else f"{name}/") + _metric_name(*key.split(",", 1)): float(value)
            for name, results in found["results"].items()
            for key, value in results.items()
            if "," in key and "_stderr," not in key and isinstance(value, numbers.Real)
        }
        outputs: dict[Any, dict[str, Any]] = {}
        for name, samples in found["samples"].items():
            for sample in samples:
                key = f"{name}/{sample['doc_id']}" if len(self._tasks) > 1 else sample["doc_id"]
                outputs[key] = _output(self._tasks[name], sample) | outputs.get(key, {})
        return self._result(request, values, list(outputs.items()), seconds), {}


@functools.cache
def _manager(include_path: str) -> Any:
    """It reads thousands of files, so all datasets share one."""
    return TaskManager(include_path=include_path or None)


@contextlib.contextmanager
def _as_the_tasks_fault(name: str) -> Iterator[None]:
    try:
        yield
    except DecoderError:
        raise
    except Exception as error:  # A task's own code and its downloads can raise anything.
        cause = f"{type(error).__name__}: {excerpt(error, 600)}"
        raise BadInputError(f"lm-eval cannot load the task {name}: {cause}") from error


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle choices with the global generators. lm-eval's command seeds those."""
    before = random.getstate(), np.random.get_state()
    random.seed(defaults.DEFAULT_RANDOM_SEED)
    np.random.seed(defaults.DEFAULT_OTHER_SEED)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def _described(task: Any) -> str:
    """All that decides the task's scores: its config, its examples and its requests."""
    config = {key: value for key, value in task.dump_config().items() if key not in _PLACES}
    requests = [(each.doc, each.args) for each in task.instances]
    return _ADDRESS.sub("", json.dumps([config, requests], default=str))


def _metric_name(metric: str, filter: str) -> str:
    return metric if filter == "none" else f"{metric}/{filter}"


def _output(task: Any, sample: Mapping[str, Any]) -> dict[str, Any]:
    """One example, with its value for each metric that is a mean over examples."""
    target, replies = sample["target"], sample["filtered_resps"]
    output = {"source": str(sample["arguments"][0][0])[-_SOURCE_CHARACTERS:], "target": target}
    if task.OUTPUT_TYPE == "generate_until":
        output["answer"] = replies[0]
    elif task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        output["logprobs"] = logprobs = [logprob for logprob, _ in replies[: len(choices)]]
        output["answer"] = choices[np.argmax(logprobs)]
        if type(target) is int and 0 <= target < len(choices):
            output["target"] = choices[target]
    for metric in sample["metrics"]:
        value = sample[metric]
        if task.aggregation().get(metric, mean) is mean and isinstance(
            value, numbers.Real | np.bool_
        ):
            output[_metric_name(metric, sample["filter"])] = float(value)
        elif metric in ("perplexity", "word_perplexity"):
            logprob, count = value if isinstance(value, tuple) else (value, 1)
            output |= {"loss": -logprob / max(count, 1), "tokens": count}
    return output
