"""OpenAI's routes, which models answer each, and what a caller is told about the others."""

from collections.abc import Collection
from typing import NamedTuple

from heartbeat.errors import listed
from predictor.models.base import Capability
from runner.serve.api.openai import models
from runner.serve.errors import Code, ParameterError, RequestError
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.versions import STARTING, VersionRouter

ANY_MODEL = Capability.SAMPLE | Capability.EMBED | Capability.CLASSIFY | Capability.TRANSCRIBE
ANY_MODEL |= Capability.TRANSLATE
_MODELS_DESCRIBED = 3
_WRITING = ("completions", "chat", "responses")


class OpenAiRoute(NamedTuple):
    method: str
    name: str
    """Its label in the metrics."""
    needs: Capability
    """A model answers it if it has any of these."""


ROUTES = {
    b"/v1/completions": OpenAiRoute(
        "POST", "completions", Capability.SAMPLE | Capability.TRANSLATE
    ),
    b"/v1/chat/completions": OpenAiRoute("POST", "chat", Capability.SAMPLE),
    b"/v1/responses": OpenAiRoute("POST", "responses", Capability.SAMPLE),
    b"/v1/embeddings": OpenAiRoute("POST", "embeddings", Capability.EMBED),
    b"/v1/rerank": OpenAiRoute("POST", "rerank", Capability.RANK),
    b"/v1/audio/transcriptions": OpenAiRoute("POST", "transcriptions", Capability.TRANSCRIBE),
    b"/v1/audio/translations": OpenAiRoute("POST", "translations", Capability.TRANSCRIBE),
    b"/tokenize": OpenAiRoute("POST", "tokenize", ANY_MODEL),
    b"/detokenize": OpenAiRoute("POST", "detokenize", ANY_MODEL),
    b"/v1/models": OpenAiRoute("GET", "models", ANY_MODEL),
}


def offering(routers: Collection[VersionRouter], needs: Capability) -> list[VersionRouter]:
    return [each for each in routers if each.capabilities & needs]


def require_offered(path: bytes, routers: Collection[VersionRouter]) -> None:
    if offering(routers, ROUTES[path].needs):
        return
    if not routers or any(each.why_no_completions == STARTING for each in routers):
        raise RequestError(f"{path.decode()} is not offered: {STARTING}", Code.UNAVAILABLE)
    raise RequestError(_refusal(path, routers))


def address_for(path: bytes, model: str, routers: Collection[VersionRouter]) -> ModelAddress:
    """The model that a request to `path` names, which must be able to answer it."""
    offered = offering(routers, ROUTES[path].needs)
    try:
        return models.address_of(model, offered)
    except ParameterError:
        names = {model, model.rpartition("@")[0]} - {""}
        if named := [each for each in routers if names & {each.name, each.alias}]:
            require_offered(path, named)
        raise


def what_is_offered(routers: Collection[VersionRouter]) -> str:
    return "; ".join(map(_offer_of, list(routers)[:_MODELS_DESCRIBED]))


def _refusal(path: bytes, routers: Collection[VersionRouter]) -> str:
    reasons = [each.why_no_completions for each in routers if each.why_no_completions]
    why = [reasons[0]] if reasons and ROUTES[path].name in _WRITING else []
    return f"{path.decode()} is not offered: {'; '.join([*why, what_is_offered(routers)])}"


def _offer_of(router: VersionRouter) -> str:
    paths = [
        path.decode()
        for path, route in ROUTES.items()
        if route.method == "POST" and router.capabilities & route.needs
    ]
    if Capability.PREDICT in router.capabilities:
        paths.append(f"/v1/models/{router.name}:predict")
    offer = f"answers {listed(paths, len(paths))}" if paths else "is not loaded"
    return f"'{models.name_of(router)}' {offer}"
