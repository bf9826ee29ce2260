"""Finds a registered Lingvo model by name, and builds its params."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from absl import flags
from lingvo import datasets as lingvo_datasets
from lingvo import model_imports, model_registry
from lingvo.core import base_model_params, cluster_factory

from heartbeat.errors import BadInputError, UnscorableError, excerpt, listed
from predictor.checkpoints.layouts import Run
from predictor.models import ModelSpec, TrainedValue, params_text
from predictor.models.graphs import trained_params
from predictor.models.run_params import model_named_in, model_of_run, params_texts, text_of
from predictor.models.user_code import extend_import_path, model_code

log = logging.getLogger(__name__)

_MODEL_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")
# Lingvo's public functions import every built-in task, or print a line for each module they try.
_registry = model_registry._ModelRegistryHelper


def as_trained(spec: ModelSpec, run: Run) -> ModelSpec:
    """`spec`, with the values that the run was trained with, except where the user gives one."""
    text = next(params_texts(run), "")
    # A scorer of examples writes its override beside the params, and not into them.
    if (noted := params_text.entries(text).get("scorer.overrides", "none")) != "none":
        spec = dataclasses.replace(spec, params_override=f"{noted};{spec.params_override}")
    values = _trained_values(spec, text)
    if used := [each for each in values if trained_params.is_of_the_model(each.key)]:
        settings = "; ".join(f"{each.key}:{excerpt(each.trained, 80)}" for each in used)
        _tell_once(f"building the model as {run.log_dir} was trained, with {settings}")
    return dataclasses.replace(spec, trained=values)


def require_as_trained(spec: ModelSpec, run: Run) -> None:
    """Refuses if the run's params are no longer those that a model was built from `spec` with."""
    text = next(params_texts(run), "")
    now = params_text.entries(text)
    values = [each for each in _trained_values(spec, text) if each not in spec.trained]
    values += [each for each in spec.trained if now.get(each.key) == each.default]
    if values:
        raise UnscorableError(
            f"the model was built before {run.log_dir} was known to be trained with other values "
            f"of {listed(sorted({each.key for each in values}))}; start again to use the run's"
        )


def _trained_values(spec: ModelSpec, text: str) -> tuple[TrainedValue, ...]:
    if not any(map(trained_params.is_of_the_model, params_text.entries(text))):
        return ()
    model_class(spec)
    # Another model may differ from the run's on purpose, as a variant with a wider beam does.
    # What training changed then shows only against the run's own model, which is not imported.
    name = (model_named_in(text) or spec).name
    is_known = name in _registry.GetAllRegisteredClasses()
    found = _differences(name if is_known else spec.name, text)
    values = trained_params.without(found, overridden_keys(spec))
    doubtful = [each for each in values if trained_params.is_of_the_model(each.key)]
    if doubtful and not is_known:
        raise BadInputError(
            f"{spec.name} is not built as the run's {excerpt(name)} was trained: "
            f"{trained_params.describe(doubtful)}. "
            + trained_params.choice_between(doubtful, spec.params_override)
        )
    return values


def overridden_keys(spec: ModelSpec) -> set[str]:
    """The params that the user has set, here or by Lingvo's own flags."""
    path = flags.FLAGS["model_params_file_override"].value
    overrides = flags.FLAGS["model_params_override"].value, path and text_of(path)
    return params_text.keys_of("\n".join(filter(None, [spec.params_override, *overrides])))


@functools.lru_cache(maxsize=16)
def _differences(name: str, text: str) -> list[TrainedValue]:
    """Compares `text` with the params that the model's code gives to the job that wrote `text`."""
    spec, cluster = ModelSpec(name), _cluster_of(params_text.entries(text))
    is_a_trainers = cluster.job not in ("decoder", "evaler")
    try:
        default = _default_params(spec, "Train" if is_a_trainers else None, cluster)
    except BadInputError:
        # The training data need not be on this machine.
        default = _default_params(spec, None, cluster)
    trained = params_text.parse(text)
    if default.input is None:
        trained = {key: value for key, value in trained.items() if not key.startswith("input.")}
    return trained_params.differences(params_text.parse(default.ToText()), trained)


def _cluster_of(entries: Mapping[str, str]) -> Any:
    """A model's code may give other params to a trainer, or to a TPU."""
    cluster = decoder_cluster()
    for key, value in entries.items():
        if key.startswith("cluster."):
            trained_params.set_from_text(cluster, key.removeprefix("cluster."), value)
    if cluster.worker.tpus_per_replica:
        cluster.Set(xla_device="tpu", enable_asserts=False)
    return cluster


@functools.lru_cache(maxsize=16)
def _tell_once(message: str) -> None:
    log.info("%s", message)


def with_run_defaults(spec: ModelSpec, run: Run) -> ModelSpec:
    """`spec`, with the name that the run gives if it has none, and the run's params."""
    named = model_of_run(run)
    if named and spec.name in ("", named.name):
        spec = dataclasses.replace(spec, name=named.name, source_hint=named.source_hint)
    if not spec.name:
        raise BadInputError(
            f"no train/trainer_params.txt in {run.log_dir} names the model; pass --model, "
            "or --scorer if it is not Lingvo's"
        )
    return as_trained(spec, run)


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


def _default_params(spec: ModelSpec, dataset: str | None, cluster: Any) -> Any:
    """The params that the model's code gives."""
    cls = model_class(spec)
    dataset = dataset and dataset_name(spec, dataset)
    with (
        model_code(f"building the params of {spec.name}"),
        tf.Graph().as_default(),
        cluster_factory.Cluster(cluster),
    ):
        params = _registry.GetParamsFromModelParamsObject(cls(), dataset)
    params.cluster = cluster.Copy()
    return params


def model_params(spec: ModelSpec, dataset: str | None, cluster: Any = None) -> Any:
    """The model's params with `dataset` as input (or none), overrides applied, task checked."""
    params = _default_params(spec, dataset, cluster or decoder_cluster())
    trained_params.apply(spec.trained, params)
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
