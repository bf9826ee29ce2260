"""The flags that `decoder serve` has because TensorFlow Serving has them."""

import contextlib
import logging
import os

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, excerpt
from predictor.checkpoints.choose import Retries
from runner.cli.options import Definer

log = logging.getLogger(__name__)

_ONE_LOOP = "an event loop answers all requests; --processes gives it more cores"
_NO_XLA = "--xla or --engine=pjrt compiles a whole model"
_NO_LITE = "TFLite models are not served"
# Each is accepted, and what happens instead is said at the start.
_UNUSED_TEXTS = {
    "grpc_max_threads": _ONE_LOOP,
    "rest_api_num_threads": _ONE_LOOP,
    "num_unload_threads": "each model's own thread unloads it",
    "num_request_iterations_for_warmup": "each warm-up request runs once",
    "platform_config_file": "every model is run by the engine that --engine chooses",
    "tensorflow_session_config_file": "the tensorflow_*_parallelism flags set a session's threads",
    "thread_pool_factory_config_file": "each model of a config has threads of its own",
    "per_process_gpu_memory_fraction": "a GPU's memory is taken as it is needed",
    "mixed_precision": "a model runs in the types that it was saved with",
    "num_tflite_pools": _NO_LITE,
    "num_tflite_interpreters_per_pool": _NO_LITE,
}
_UNUSED_SWITCHES = {
    "enable_grpc_healthcheck_service": "gRPC's health service is always on",
    "enable_profiler": "there is no profiler service",
    "flush_filesystem_caches": "no file is cached once a version is loaded",
    "remove_unused_fields_from_bundle_metagraph": "only the graph and its signatures are kept",
    "xla_cpu_compilation_enabled": _NO_XLA,
    "xla_gpu_compilation_enabled": _NO_XLA,
    "skip_initialize_tpu": "a TPU is initialised only if --tpu names one",
}
_REFUSED = {
    "use_alts_credentials": "ALTS is not offered, and going on would leave gRPC unprotected; "
    "use --ssl_config_file or --tls_cert_file",
    "prefer_tflite_model": f"{_NO_LITE}; leave it out to serve the SavedModel",
}

USUAL_RETRIES = 5
USUAL_RETRY_MICROS = 60_000_000


def define_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text("batching_parameters_file", "", "BatchingParameters, in place of the flags.")
    define.switch(
        "enable_per_model_batching_parameters", False, "Read each version's batching_params.pbtxt."
    )
    define.text("monitoring_config_file", "", "A MonitoringConfig: where Prometheus scrapes.")
    define.text("ssl_config_file", "", "An SSLConfig: TLS for gRPC, and not for REST.")
    define.switch(
        "allow_version_labels_for_unavailable_models",
        False,
        "Let a new label name a version that is not loaded.",
    )
    define.texts("saved_model_tags", "", "Which graph of a SavedModel. By default that to serve.")
    define.switch(
        "enable_signature_method_name_check", False, "Hold requests to a signature's method_name."
    )
    define.text("grpc_socket_path", "", "Answer gRPC on this Unix socket too.")
    define.texts("grpc_channel_arguments", "", "KEY=VALUE options of the gRPC server.")
    define.switch("rest_api_enable_cors_support", False, "Let any web page call the REST API.")
    define.count("num_load_threads", 0, "The most versions that load at once. 0 is 4.")
    define.count("max_num_load_retries", None, "Further tries of a version that is unchanged.")
    define.count("load_retry_interval_micros", None, "Between them. Negative: none.", -(2**63))
    define.count("tensorflow_intra_op_parallelism", 0, "Threads within an op. 0 is automatic.")
    define.count("tensorflow_inter_op_parallelism", 0, "Ops at once. 0 is automatic.")
    define.count("tensorflow_session_parallelism", 0, "Both of those.")
    for name, instead in _UNUSED_TEXTS.items():
        define.text(name, "", f"Not used: {instead}.")
    for name, instead in _UNUSED_SWITCHES.items():
        define.switch(name, False, f"Not used: {instead}.")
    for name, reason in _REFUSED.items():
        define.switch(name, False, f"Refused: {reason}.")


def apply(flags: FlagValues) -> None:
    """Before TensorFlow is imported."""
    for name, reason in _REFUSED.items():
        if flags[name].value:
            raise BadInputError(f"--{name}: {reason}")
    for name, instead in (_UNUSED_TEXTS | _UNUSED_SWITCHES).items():
        if flags[name].present:
            log.info("--%s is not used: %s", name, instead)
    if flags.batching_parameters_file and not flags.enable_batching:
        log.warning("--batching_parameters_file is not used without --enable_batching")
    for kind in ("intra", "inter"):
        own = flags[f"tensorflow_{kind}_op_parallelism"].value
        if threads := own or flags.tensorflow_session_parallelism:
            os.environ[f"TF_NUM_{kind.upper()}OP_THREADS"] = str(threads)


def retries(flags: FlagValues) -> Retries | None:
    """If only one of the two is given, the other is TensorFlow Serving's."""
    most, micros = flags.max_num_load_retries, flags.load_retry_interval_micros
    if most is None and micros is None:
        return None
    seconds = (USUAL_RETRY_MICROS if micros is None else micros) / 1e6
    return Retries(0 if seconds < 0 else USUAL_RETRIES if most is None else most, max(seconds, 0))


def channel_arguments(flags: FlagValues) -> tuple[tuple[str, str | int], ...]:
    found = []
    for pair in flags.grpc_channel_arguments:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise BadInputError(f"--grpc_channel_arguments takes KEY=VALUE, not '{excerpt(pair)}'")
        with contextlib.suppress(ValueError):
            value = max(min(int(value), 2**31 - 1), -(2**31))
        found.append((key, value))
    return tuple(found)
