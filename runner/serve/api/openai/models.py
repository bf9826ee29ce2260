"""GET /v1/models[/ID], and the names by which OpenAI's requests address a model or a version."""

from collections.abc import Sequence

import orjson

from heartbeat.errors import excerpt, listed
from runner.serve.api.tf_serving.status import status
from runner.serve.errors import Code, ParameterError
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.versions import VersionRouter


def list_models(offered: Sequence[VersionRouter], created: int) -> bytes:
    return orjson.dumps({"object": "list", "data": [_model(n, created) for n in names_of(offered)]})


def one_model(name: str, router: VersionRouter, address: ModelAddress, created: int) -> bytes:
    """TensorFlow Serving has the same path for a model's status, so the reply holds that too."""
    if address != ModelAddress(router.name):
        address = ModelAddress(router.name, router.resolve(address).step)
    return orjson.dumps(_model(name, created) | orjson.loads(status(router.status(address))))


def _model(name: str, created: int) -> dict[str, object]:
    return {"id": name, "object": "model", "created": created, "owned_by": "tpu-decoder"}


def name_of(router: VersionRouter) -> str:
    return router.alias if router.name == "default" else router.name


def names_of(offered: Sequence[VersionRouter]) -> list[str]:
    names = []
    for router in offered:
        name, table = name_of(router), router.table
        labels = [*(table.by_label if len(table.by_label) > 1 else ()), *table.steps_by_label]
        names += [name, *(f"{name}@{label}" for label in labels)]
    return names


def address_of(model: str, offered: Sequence[VersionRouter]) -> ModelAddress:
    """Reads a request's `model` field, which is NAME, NAME@LABEL or NAME@STEP."""
    known = {each.alias: each.name for each in offered if each.alias}
    known |= {each.name: each.name for each in offered}
    name, _, version = model.rpartition("@")
    if not model and len(offered) == 1:
        return ModelAddress(offered[0].name)
    if model in known:
        return ModelAddress(known[model])
    if name in known and version.isascii() and version.isdigit() and len(version) < 19:
        return ModelAddress(known[name], int(version))
    if name in known:
        return ModelAddress(known[name], None, version)
    message = f"there is no model '{excerpt(model, 80)}'; use {listed(names_of(offered))}"
    raise ParameterError("model", message, Code.NOT_FOUND)
