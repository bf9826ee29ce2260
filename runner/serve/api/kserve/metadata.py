"""KServe's routes that describe the server and its models, and report their health."""

import functools
from collections.abc import Mapping
from typing import Any

import orjson

from heartbeat.health import Health
from heartbeat.metrics import package_version
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.api.http import JSON, HttpExchange
from runner.serve.api.kserve.protocol import DATATYPES
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.service import InferenceService


def answer(
    route: str,
    address: ModelAddress,
    service: InferenceService,
    health: Health,
    exchange: HttpExchange,
) -> None:
    reply: dict[str, Any]
    if route == "server":
        reply = server_metadata()
    elif route == "model":
        reply = model_metadata(service, address)
    elif route == "model ready":
        reply = {"name": address.name, "ready": service.can_answer(address)}
    elif route == "live":
        reply = {"live": not health.faults()}
    else:
        reply = {"ready": not health.holds()}
    # The protocol reports a server that is not live, or not ready, with a 4xx status.
    status = 200 if reply.get("ready", reply.get("live", True)) else 400
    exchange.reply(status, JSON, orjson.dumps(reply))


@functools.cache
def server_metadata() -> dict[str, Any]:
    version = package_version("tpu-decoder")
    return {"name": "tpu-decoder", "version": version, "extensions": ["binary_tensor_data"]}


def model_metadata(service: InferenceService, address: ModelAddress) -> dict[str, Any]:
    """Describes the default signature, since the protocol knows only one for each model."""

    def described(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
        return [
            {
                "name": key,
                "datatype": DATATYPES.get(spec.numpy_dtype, spec.dtype.name.upper()),
                "shape": [-1]
                if spec.shape is None
                else [-1 if n is None else n for n in spec.shape],
            }
            for key, spec in sorted(specs.items())
        ]

    signatures = service.resolve(address).signatures
    signature = signatures.get(DEFAULT_SIGNATURE) or Signature("", {}, {})
    return {
        "name": address.name,
        "versions": [str(step) for step in sorted(service.router(address).table.by_step)],
        "platform": "tensorflow_savedmodel",
        "inputs": described(signature.feeds),
        "outputs": described(signature.fetches),
    }
