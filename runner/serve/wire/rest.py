"""The ASGI application: TensorFlow Serving's REST API, and the way to OpenAI's and the pages."""

import asyncio
import functools
import gzip
import io
import re
import time
import urllib.parse
import zlib

from heartbeat.endpoints import Endpoints, is_authorized
from heartbeat.errors import excerpt
from predictor.batching.function import ExpiredInQueueError, OverloadedError
from runner.serve.errors import Code, ReportedError, RequestError, code_of, message_of
from runner.serve.service import ModelAddress, PredictCall, Service
from runner.serve.settings import WireSettings
from runner.serve.wire import json_reply, json_request, openai_reply
from runner.serve.wire.admission import Admission
from runner.serve.wire.asgi import JSON, STEP_HEADER, Headers, Message, Receive, Send, reply_with
from runner.serve.wire.connection import RETRY_SECONDS, Caller
from runner.serve.wire.openai_api import OpenAiApi

_ROUTE = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<step>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>:predict|:classify|:regress|/metadata)?",
    re.IGNORECASE,
)
_PROMETHEUS_PATH = "/monitoring/prometheus/metrics"
# Bodies that are still arriving may hold this many times the limit of one.
_BODIES_IN_TRANSIT = 16
_MOST_WAITING = 4096

Reply = tuple[int, Headers, bytes]


class _TooLargeError(RequestError):
    """HTTP has a status for this that gRPC's codes lack."""


@functools.lru_cache(maxsize=64)
def route(method: str, path: bytes) -> tuple[ModelAddress, str]:
    """The model and the action that a path under /v1/ names."""
    text = path.decode(errors="replace")
    match = _ROUTE.fullmatch(text)
    action = (match["action"] or "").lower() if match else ""
    if not match or method != ("POST" if action.startswith(":") else "GET"):
        raise RequestError(
            f"malformed request: {method} {excerpt(text, 100)}; "
            "use POST /v1/models/NAME:predict, or GET /v1/models/NAME[/metadata]"
        )
    step = int(match["step"]) if match["step"] else None
    name, label = (urllib.parse.unquote(match[key] or "") for key in ("name", "label"))
    return ModelAddress(name, step, label), action


class RestApi:
    def __init__(self, service: Service, endpoints: Endpoints, settings: WireSettings) -> None:
        self._admission = Admission(settings.limits.request_bytes, _MOST_WAITING)
        self._service = service
        self._openai = OpenAiApi(service, settings.limits)
        self._endpoints = endpoints
        self._token = settings.token
        self._limits = settings.limits
        self._bytes_in_transit = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        is_openai = self._openai.takes(scope["raw_path"])
        try:
            if is_openai:
                return await self._answer_openai(scope, receive, send)
            status, headers, body = await self._answer(scope, receive)
        except ReportedError:
            return None
        except Exception as error:
            code = code_of(error)
            status = 413 if isinstance(error, _TooLargeError) else code.http
            headers = [JSON]
            body = openai_reply.error(error) if is_openai else json_reply.error(message_of(error))
            if code == Code.UNAUTHENTICATED:
                headers.append((b"www-authenticate", b"Bearer"))
            elif code == Code.UNAVAILABLE:
                headers.append((b"retry-after", b"%d" % RETRY_SECONDS))
            if isinstance(error, OverloadedError):
                scope["state"]["caller"].ignore_for(RETRY_SECONDS)
        await reply_with(send, status, headers, body)

    def _require_token(self, headers: dict[bytes, bytes]) -> None:
        if self._token and not is_authorized(_authorization(headers), self._token):
            raise RequestError("a valid bearer token is needed", Code.UNAUTHENTICATED)

    async def _answer_openai(self, scope: Message, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            self._require_token(headers)
            name = self._openai.route(scope["method"], scope["raw_path"])
        except RequestError as error:
            self._service.count_refusal(error.code)
            raise
        if name == "models":
            return await reply_with(send, 200, [JSON], self._openai.models())
        with self._service.call() as call:
            call.name = name
            body = json_request.loads(await self._read(call, scope, headers, receive), self._limits)
            await self._openai.complete(call, body, scope["state"]["caller"], send)

    async def _answer(self, scope: Message, receive: Receive) -> Reply:
        headers = dict(scope["headers"])
        if not scope["raw_path"].startswith((b"/v1/", b"/V1/")):
            return await self._page(scope, _authorization(headers))
        try:
            self._require_token(headers)
            spec, action = route(scope["method"], scope["raw_path"])
            if action in (":classify", ":regress"):
                raise RequestError(f"{action[1:]} is not offered; use :predict", Code.UNIMPLEMENTED)
        except RequestError as error:
            self._service.count_refusal(error.code)
            raise
        if action == ":predict":
            with self._service.call() as call:
                return await self._predict(call, spec, scope, headers, receive)
        if action == "/metadata":
            step, signatures = self._service.metadata(spec)
            body = json_reply.metadata(spec.name, step, signatures)
            return 200, [JSON, (STEP_HEADER, b"%d" % step)], body
        return 200, [JSON], json_reply.status(self._service.status(spec))

    async def _read(
        self, call: PredictCall, scope: Message, headers: dict[bytes, bytes], receive: Receive
    ) -> bytes:
        """A request's body, once it is its turn to be parsed."""
        deadline = call.began + self._limits.rest_timeout
        caller = scope["state"]["caller"]
        if scope["state"]["is_shed"]:
            raise OverloadedError("too many large bodies are arriving at once")
        self._admission.require_room(
            min(int(headers.get(b"content-length", 0)), self._limits.request_bytes)
        )
        self._service.require_room()
        body = await self._body(caller, headers, receive)
        if not self._admission.may_go_now():
            await self._admission.turn(len(body))
            if caller.has_gone:
                raise RequestError("the caller has gone", Code.CANCELLED)
            if time.monotonic() > deadline:
                raise ExpiredInQueueError("the deadline passed before the request was read")
            self._service.require_room()
        return self._unzipped(body, headers)

    async def _predict(
        self,
        call: PredictCall,
        spec: ModelAddress,
        scope: Message,
        headers: dict[bytes, bytes],
        receive: Receive,
    ) -> Reply:
        deadline, caller = call.began + self._limits.rest_timeout, scope["state"]["caller"]
        request = json_request.parse(await self._read(call, scope, headers, receive), self._limits)
        signature = call.open(spec, request.get("signature_name", ""), Code.INVALID_ARGUMENT)
        feeds = json_request.feeds_of(request, signature, self._limits)
        count = len(request["instances"]) if "instances" in request else None
        # As Python objects it is many times the size of its arrays.
        del request
        if caller.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        caller.on_gone = call.abandon
        try:
            outputs = await call.run(feeds, (), deadline)
        finally:
            caller.on_gone = None
        if count is None:
            reply = json_reply.columns(outputs)
        else:
            reply = json_reply.predictions(outputs, signature, count)
        return 200, [JSON, (STEP_HEADER, b"%d" % call.step)], reply

    async def _body(self, caller: Caller, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        if headers.get(b"content-encoding", b"identity").lower() not in (b"identity", b"gzip"):
            raise RequestError("Content-Encoding must be gzip, or be left out")
        self._check_length(int(headers.get(b"content-length", 0)))
        if caller.is_sending_a_body:
            body = await self._receive_rest(receive)
        else:
            body = _chunk(await receive())
            self._check_length(len(body))
        return body

    def _unzipped(self, body: bytes, headers: dict[bytes, bytes]) -> bytes:
        if headers.get(b"content-encoding", b"").lower() == b"gzip":
            try:
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(self._limits.request_bytes + 1)
            except (OSError, EOFError, zlib.error) as error:
                raise RequestError(f"the body is not valid gzip: {excerpt(error)}") from None
            self._check_length(len(body))
        return body

    async def _receive_rest(self, receive: Receive) -> bytes:
        """A body that is still arriving, within limits on time and memory."""
        task = asyncio.current_task()
        assert task is not None
        # `asyncio.wait_for` would cost a task for each request.
        timer = asyncio.get_running_loop().call_later(self._limits.rest_timeout, task.cancel)
        chunks, size = [], 0
        try:
            while True:
                message = await receive()
                chunks.append(_chunk(message))
                size += len(chunks[-1])
                self._bytes_in_transit += len(chunks[-1])
                self._check_length(size)
                if not message["more_body"]:
                    return b"".join(chunks)
                if self._bytes_in_transit > _BODIES_IN_TRANSIT * self._limits.request_bytes:
                    raise RequestError("too many large bodies are arriving", Code.UNAVAILABLE)
        except asyncio.CancelledError:
            raise RequestError("the body did not arrive in time", Code.DEADLINE_EXCEEDED) from None
        finally:
            timer.cancel()
            self._bytes_in_transit -= size

    def _check_length(self, size: int) -> None:
        if size > self._limits.request_bytes:
            raise _TooLargeError(
                f"the body is over {self._limits.request_bytes} bytes (--max_request_bytes)"
            )

    async def _page(self, scope: Message, authorization: str) -> Reply:
        if scope["method"] not in ("GET", "HEAD"):
            raise RequestError("the API is under /v1/models/", Code.NOT_FOUND)
        path = "/metrics" if scope["path"] == _PROMETHEUS_PATH else scope["path"]
        target = f"{path}?{scope['query_string'].decode(errors='replace')}"
        if path in ("/healthz", "/readyz"):
            reply = self._endpoints.get(target, authorization)
        else:
            # A page may read files, which must not hold up requests.
            reply = await asyncio.to_thread(self._endpoints.get, target, authorization)
        headers = {
            "content-type": reply.content_type,
            "x-content-type-options": "nosniff",
            **reply.headers,
        }
        return reply.status, [(k.encode(), v.encode()) for k, v in headers.items()], reply.body


def _chunk(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise RequestError("the caller has gone", Code.CANCELLED)
    return message["body"]


def _authorization(headers: dict[bytes, bytes]) -> str:
    return headers.get(b"authorization", b"").decode(errors="replace")
