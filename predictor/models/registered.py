"""Finds a registered Lingvo model by name, and builds its params."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from absl import flags
from lingvo import datasets as lingvo_datasets
from lingvo import model_imports, model_registry
from lingvo.core import base_model_params, cluster_factory

from heartbeat.errors import BadInputError, DecoderError, excerpt
from predictor import files
from predictor.checkpoints.layouts import Run
from predictor.errors import lost_errors
from predictor.models import ModelSpec, params_text

log = logging.getLogger(__name__)

_MODEL_LINE = re.compile(r"^model : '(?P<name>[^'@\n]+)(?:@(?P<source>.*?)(?::\d+)?)?'$", re.M)
_OF_THE_MODEL = re.compile(r"(task|task_params\.\w+)\.(?!input\.|eval\.).*")
_MODEL_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
# Lingvo's public functions import every built-in task, or print a line for each module they try.
_registry = model_registry._ModelRegistryHelper


def model_of_run(run: Run) -> ModelSpec | None:
    """The model that a run's own files name, or None if there are no such files yet."""
    candidates = [
        os.path.join(run.train_dir, "trainer_params.txt"),
        os.path.join(run.log_dir, "control", "params.txt"),
        # These cover the checkpoints that a decoder keeps in a directory of its own.
        os.path.join(run.log_dir, "params.txt"),
        os.path.join(os.path.dirname(run.log_dir), "params.txt"),
    ]
    for text in filter(None, map(_text_of, candidates)):
        if match := _MODEL_LINE.search("\n".join(line.strip() for line in text.splitlines())):
            return ModelSpec(match["name"], source_hint=match["source"] or "")
    return None


def _text_of(path: str) -> str | None:
    with files.reading(path):
        if files.exists(path) and not files.is_directory(path):
            return files.read_bytes(path).decode("utf-8-sig", errors="replace")
    return None


def max_steps_of_run(run: Run) -> float:
    """As a Lingvo trainer noted it. Infinite for any other run."""
    text = _text_of(os.path.join(run.train_dir, "trainer_params.txt")) or ""
    match = re.search(r"^train\.max_steps : ([0-9]+)\s*$", text, re.M)
    return int(match[1]) if match else math.inf


def warn_of_drift(spec: ModelSpec, run: Run) -> None:
    """Says which of the model's params are not those that the run was trained with."""
    places = [run.train_dir]
    if os.path.basename(run.train_dir) == "best":  # RUN/decoder_DATASET/best
        places.append(os.path.join(os.path.dirname(os.path.dirname(run.log_dir)), "train"))
    paths = (os.path.join(place, "trainer_params.txt") for place in places)
    if not (text := next(filter(None, map(_text_of, paths)), None)):
        return
    given = [each.strip() for each in re.split(r"[;\n]", spec.params_override) if each.strip()]
    # The params are built without a dataset, and so have no input to override.
    of_the_model = ";".join(each for each in given if _OF_THE_MODEL.fullmatch(each))
    built = model_params(dataclasses.replace(spec, params_override=of_the_model), None)
    trained, now = params_text.parse(text), params_text.parse(built.ToText())
    keys = [key for key in params_text.changed(trained, now) if _OF_THE_MODEL.fullmatch(key)]
    if keys:
        others = [each for each in given if each.partition(":")[0].strip() not in keys]
        # Lingvo can set neither a class nor a function from text.
        settable = [
            f"{key}:{trained[key]}"
            for key in keys
            if not trained[key].startswith(("type/", "<", "callable/"))
        ]
        advice = f". To match it, pass {params_text.override_flag([*others, *settable])}"
        _warn_once(
            f"the model is not built as {run.log_dir} was trained: "
            + params_text.describe(keys, trained, now)
            + (advice if settable else "")
        )


@functools.lru_cache(maxsize=16)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def with_run_defaults(spec: ModelSpec, run: Run) -> ModelSpec:
    """`spec`, with the name that the run gives if it has none. It warns of any drift."""
    named = model_of_run(run)
    if named and spec.name in ("", named.name):
        spec = dataclasses.replace(spec, name=named.name, source_hint=named.source_hint)
    if not spec.name:
        raise BadInputError(
            f"no train/trainer_params.txt in {run.log_dir} names the model; pass --model, "
            "or --scorer if it is not Lingvo's"
        )
    warn_of_drift(spec, run)
    return spec


@contextlib.contextmanager
def model_code(doing: str) -> Iterator[None]:
    """Reports a failure of the user's model code as bad input, with the line that raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (DecoderError, *lost_errors())):
            raise
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = f" ({trace.tb_frame.f_code.co_filename}:{trace.tb_lineno})" if trace else ""
        cause = f"{type(error).__name__}: {excerpt(files.reason(error), 600)}"
        raise BadInputError(f"{doing} failed with {cause}{place}") from error


def model_class(spec: ModelSpec) -> Any:
    """Imports the model's module, and returns its registered class."""
    if not _MODEL_NAME.fullmatch(spec.name):
        raise BadInputError(f"'{excerpt(spec.name)}' is not a model name like module.Class")
    if not flags.FLAGS.is_parsed():
        # Lingvo reads its own flags while it builds a model.
        flags.FLAGS.mark_as_parsed()
    if spec.name not in _registry.GetAllRegisteredClasses():
        _import(spec)
    registered = _registry.GetAllRegisteredClasses()
    if spec.name in registered:
        return registered[spec.name]
    known = f"the known models are {', '.join(sorted(registered))}" if registered else ""
    module = spec.name.rpartition(".")[0]
    if any(name.startswith(module + ".") for name in registered):
        raise BadInputError(f"unknown model {spec.name}; {known}")
    advice = "pass the directory that holds it as --model_path"
    if spec.source_hint:
        root = spec.source_hint.rsplit("/", module.count(".") + 1)[0]
        advice = (
            f"the run says it came from {excerpt(spec.source_hint)}; "
            f"if you trust that code, pass --model_path={excerpt(root)}"
        )
    message = f"unknown model {spec.name}: no module {module} that registers it was found"
    raise BadInputError("; ".join(filter(None, [message, advice, known])))


def extend_import_path(spec: ModelSpec) -> None:
    for directory in map(os.path.abspath, reversed(spec.search_path)):
        if not os.path.isdir(directory):
            raise BadInputError(f"--model_path {directory} is not a directory")
        if directory not in sys.path:
            sys.path.insert(0, directory)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _import(spec: ModelSpec) -> None:
    extend_import_path(spec)
    with model_code(f"importing {spec.name}"), contextlib.redirect_stderr(io.StringIO()):
        model_imports.ImportParams(spec.name, require_success=False)


def dataset_names(spec: ModelSpec) -> list[str]:
    """The datasets that the model defines, as it spells them."""
    cls = model_class(spec)
    with model_code(f"listing the datasets of {spec.name}"):
        names = lingvo_datasets.GetDatasets(cls)

    def is_placeholder(name: str) -> bool:
        method = inspect.getattr_static(cls, name, None)
        return getattr(method, "__module__", None) == base_model_params.__name__

    if cls().GetAllDatasetParams() is not None:
        return names
    return [name for name in names if not is_placeholder(name) and not name.startswith("Task_")]


def dataset_name(spec: ModelSpec, dataset: str) -> str:
    """The model's own spelling of `dataset`."""
    names = dataset_names(spec)
    matches = [name for name in names if name.lower() == dataset.lower()]
    if not matches:
        valid = ", ".join(name.lower() for name in names) or "none"
        raise BadInputError(f"{spec.name} has no dataset '{excerpt(dataset)}'; it has: {valid}")
    return dataset if dataset in matches else matches[0]


def decoder_cluster(job: str = "/job:localhost", gpus: int = 0, log_dir: str = "") -> Any:
    """Cluster params like those that Lingvo gives its decoder. `job` may be empty: any job."""
    cluster = cluster_factory.Cluster.Params().Set(
        mode="sync", job="decoder", task=0, do_eval=True, logdir=log_dir
    )
    for role in (cluster.controller, cluster.worker, cluster.ps, cluster.evaler, cluster.decoder):
        role.Set(name=job, replicas=1)
    cluster.input.Set(name=job, replicas=0)
    cluster.decoder.gpus_per_replica = cluster.evaler.gpus_per_replica = gpus
    return cluster


def model_params(spec: ModelSpec, dataset: str | None, cluster: Any = None) -> Any:
    """The model's params with `dataset` as input (or none), overrides applied, task checked."""
    cls = model_class(spec)
    dataset = dataset and dataset_name(spec, dataset)
    cluster = cluster or decoder_cluster()
    with (
        model_code(f"building the params of {spec.name}"),
        tf.Graph().as_default(),
        cluster_factory.Cluster(cluster),
    ):
        params = _registry.GetParamsFromModelParamsObject(cls(), dataset)
    params.cluster = cluster.Copy()
    try:
        params.FromText(
            spec.params_override.replace(";", "\n"),
            type_overrides=_UNTYPED_PARAMS,
        )
    except (AttributeError, ValueError, SyntaxError, KeyError, AssertionError) as error:
        raise BadInputError(f"bad --model_params_override: {excerpt(error)}") from error
    _check_task(spec, params)
    return params


# Lingvo takes a setting's type from its default, which for these is None.
_UNTYPED_PARAMS = {
    "task.train.init_from_checkpoint_override": "str",
    "task.eval.load_checkpoint_from": "str",
    "task.eval.decoder_samples_per_summary": "int",
}


def _check_task(spec: ModelSpec, params: Any) -> None:
    if "task_params" not in params:
        if spec.task:
            raise BadInputError(f"{spec.name} has a single task; leave --model_task_name out")
        return
    tasks = sorted(name for name, _ in params.task_params.IterParams())
    if spec.task not in tasks:
        problem = f"has no task '{excerpt(spec.task)}'" if spec.task else "has several tasks"
        raise BadInputError(
            f"{spec.name} {problem}; set --model_task_name to one of: {', '.join(tasks)}"
        )


def task_params(spec: ModelSpec, params: Any) -> Any:
    return params.task_params.Get(spec.task) if spec.task else params.task
