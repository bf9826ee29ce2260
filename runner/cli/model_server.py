"""tensorflow_model_server --model_name NAME --model_base_path DIR | --model_config_file FILE

This is `decoder serve` with TensorFlow Serving's defaults. It listens on every address, once its
models are loaded. A port of 0 is off, as REST and batching are until asked for.
"""

import dataclasses
from collections.abc import Sequence

from absl.flags import FlagValues

from heartbeat.errors import BadInputError
from runner.cli import serve, serving_options
from runner.serve.settings import ServeSettings

_DEFAULTS = {
    "host": "0.0.0.0",
    "rest_api_port": 0,
    "enable_batching": False,
    "file_system_poll_wait_seconds": 1,
    "max_num_load_retries": serving_options.USUAL_RETRIES,
    "load_retry_interval_micros": serving_options.USUAL_RETRY_MICROS,
    "max_request_bytes": 2**31 - 1,
    "max_tensor_elements": 2**29,
    "saved_model_tags": "serve",
    "version_labels": "",
}


def define_flags(flags: FlagValues) -> None:
    serve.define_flags(flags)
    for name, value in _DEFAULTS.items():
        flags.set_default(name, value)
    flags["port"].help = "gRPC. 0 is off."
    flags["rest_api_port"].help = "REST. 0 is off."
    flags["file_system_poll_wait_seconds"].help = "Between looks for versions. 0 looks once."


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    return serve.serve(flags, server_settings(flags))


def server_settings(flags: FlagValues) -> ServeSettings:
    if not any(flags[name].value for name in ("model_base_path", "model_config_file", "ckpt_dir")):
        raise BadInputError("pass --model_base_path or --model_config_file; see --help")
    if flags.rest_api_port in (0, flags.port):
        flags["rest_api_port"].value = -1
    flags["port"].value = flags.port or -1
    settings = serve.serve_settings(flags)
    wire = dataclasses.replace(settings.wire, opens_late=True)
    return dataclasses.replace(settings, wire=wire)
