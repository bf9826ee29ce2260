"""The inference graph of a training run or a registered model: found on disk, or else exported."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

from absl import flags

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints.layouts import Run
from predictor.models import ModelSpec
from predictor.models.graphs import registered
from predictor.models.graphs.inference_graphs import LoadInferenceGraph
from predictor.models.run_params import model_of_run
from predictor.models.user_code import model_code

log = logging.getLogger(__name__)

# The exporter works through process-wide flags.
_exporting = threading.Lock()


def stored_graph(run: Run, spec: ModelSpec, device_type: str) -> str | None:
    """The path of the graph that the run holds, unless `spec` asks for another model."""
    named = model_of_run(run)
    if spec.params_override or spec.name not in ("", named and named.name):
        return None
    stem = "_".join(filter(None, [spec.task, "inference", "tpu" if device_type == "tpu" else ""]))
    paths = (os.path.join(run.log_dir, "inference_graphs", stem + s) for s in (".pbtxt", ".pb"))
    return next(filter(files.exists, paths), None)


def graph_of_run(run: Run, spec: ModelSpec, device_type: str) -> Any:
    """The stored graph, or else an export."""
    if path := stored_graph(run, spec, device_type):
        log.info("using the inference graph %s", path)
        return LoadInferenceGraph(path)
    named = model_of_run(run)
    if not (spec.name or named):
        raise BadInputError(
            f"{run.log_dir} holds no model: it has no saved_model.pb, no inference_graphs/, "
            "and no train/trainer_params.txt that names one; pass --model"
        )
    return export(registered.with_run_defaults(spec, run), device_type)


def export(spec: ModelSpec, device_type: str = "cpu") -> Any:
    """Exports the InferenceGraph that Lingvo's `--mode=write_inference_graph` would write."""
    from lingvo.core import base_model
    from lingvo.core import inference_graph_exporter as exporter

    from predictor.models.graphs import translation

    # Tasks read shapes and tokenizers from their input's params. Lingvo takes those of Test.
    datasets = registered.dataset_names(spec)
    usual = [name for name in ("Test", "Dev", "Train") if name in datasets]
    params = registered.model_params(spec, next(iter(usual or datasets), None))
    task_params = registered.task_params(spec, params)
    task = task_params.cls
    absent = BadInputError(
        f"{spec.name} cannot be served: its task {task.__name__} has no Inference() method"
    )
    lacking = None, getattr(base_model.BaseTask, "Inference", None)
    if getattr(task, "Inference", None) in lacking and not translation.add_inference(task_params):
        raise absent
    on_tpu = device_type == "tpu"
    device_options = exporter.InferenceDeviceOptions(
        device="tpu" if on_tpu else "",
        retain_device_placement=False,
        var_options="ON_DEVICE" if on_tpu else None,
        gen_init_op=True,
        dtype_override=None,
        fprop_dtype_override=None,
    )
    log.info("exporting the inference graph of %s", spec.name)
    with _asserts_flag_kept(), model_code(f"exporting {task.__name__}.Inference()"):
        try:
            return exporter.InferenceGraphExporter.Export(
                params, model_task_name=spec.task or None, device_options=device_options
            )
        except NotImplementedError as error:
            raise BadInputError(f"{absent} that works: {error}") from error


@contextlib.contextmanager
def _asserts_flag_kept() -> Iterator[None]:
    """The exporter turns Lingvo's assertions off, and leaves them off for the whole process."""
    with _exporting:
        flag = flags.FLAGS["enable_asserts"]
        before = flag.value, flag.using_default_value
        try:
            yield
        finally:
            flag.value, flag.using_default_value = before
