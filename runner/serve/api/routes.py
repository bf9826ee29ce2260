"""The paths of TensorFlow Serving's REST API and of KServe's."""

import dataclasses
import functools
import re
import urllib.parse

from heartbeat.errors import excerpt
from runner.serve.api.http import BodyParser
from runner.serve.api.kserve import infer, protocol
from runner.serve.api.tf_serving import classify, predict
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import InferenceRequest, ModelAddress, ResponseEncoder

_V1 = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<step>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>:predict|:classify|:regress|/metadata)?",
    re.IGNORECASE,
)
_V2 = re.compile(
    r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/infer|/ready)?/?"
)
_V2_SERVER = {"/v2": "server", "/v2/health/live": "live", "/v2/health/ready": "ready"}
_READERS: dict[str, tuple[str, BodyParser[tuple[InferenceRequest, ResponseEncoder]]]] = {
    ":predict": ("predict", predict.read),
    ":classify": ("classify", functools.partial(classify.read, "classify")),
    ":regress": ("regress", functools.partial(classify.read, "regress")),
    "/infer": ("predict", infer.read),
}
_QUERIES = {"": "status", "/metadata": "metadata"}


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    name: str
    """The route's name, which for an inference is the API label in TensorFlow Serving's metrics."""
    address: ModelAddress = ModelAddress("")  # noqa: RUF009
    reader: BodyParser[tuple[InferenceRequest, ResponseEncoder]] | None = None
    """The parser of the body. Only routes that run a model have one."""

    @property
    def is_open(self) -> bool:
        """Whether the route works without the API's token. Pages check the token themselves."""
        return self.name in ("page", "live", "ready")


@functools.lru_cache(maxsize=1024)
def route(method: str, path: bytes) -> Route:
    """The route of a request. Raises RequestError for an unknown path under an API's prefix."""
    text = path.decode(errors="replace")
    if text == "/v2" or text.startswith("/v2/"):
        return _of_v2(method, text)
    if not text.lower().startswith("/v1/"):
        return Route("page")
    match = _V1.fullmatch(text)
    action = (match["action"] or "").lower() if match else ""
    if not match or method != ("POST" if action in _READERS else "GET"):
        raise RequestError(
            f"malformed request: {method} {excerpt(text, 100)}; use POST /v1/models/NAME:predict, "
            ":classify or :regress, or GET /v1/models/NAME[/metadata]"
        )
    step = int(match["step"]) if match["step"] else None
    name, label = (urllib.parse.unquote(match[key] or "") for key in ("name", "label"))
    api, reader = _READERS.get(action) or (_QUERIES[action], None)
    return Route(api, ModelAddress(name, step, label), reader)


def _of_v2(method: str, text: str) -> Route:
    if method == "GET" and (name := _V2_SERVER.get(text.rstrip("/"))):
        return Route(name)
    match = _V2.fullmatch(text)
    if not match or method != ("POST" if match["action"] == "/infer" else "GET"):
        raise RequestError(
            f"there is no {method} {excerpt(text, 100)}; "
            "use POST /v2/models/NAME/infer, or GET /v2/models/NAME[/ready]",
            Code.NOT_FOUND,
        )
    address = protocol.address_of(
        *(urllib.parse.unquote(match[k] or "") for k in ("name", "version"))
    )
    if match["action"] == "/infer":
        api, reader = _READERS["/infer"]
        return Route(api, address, reader)
    return Route("model ready" if match["action"] else "model", address)
