"""The HTTP routes that only the main process can answer: status, metadata, pages and OpenAI's."""

import asyncio
import urllib.parse

from prometheus_client import generate_latest

from heartbeat.endpoints import Endpoints
from heartbeat.health import Health
from runner.serve.api.http import (
    JSON,
    STEP,
    HttpExchange,
    authorization,
    error_body,
    refuse,
    require_token,
)
from runner.serve.api.kserve import metadata
from runner.serve.api.openai import response as openai_response
from runner.serve.api.openai.routes import OpenAiApi
from runner.serve.api.routes import Route, route
from runner.serve.api.tf_serving import status
from runner.serve.errors import Code, ReportedError, RequestError, message_of
from runner.serve.requests.service import InferenceService
from runner.serve.transport.http.bodies import BodyReader

_PROBES = ("/healthz", "/readyz")


class MainProcessRoutes:
    def __init__(
        self, service: InferenceService, endpoints: Endpoints, health: Health, bodies: BodyReader
    ) -> None:
        self._service = service
        self._endpoints = endpoints
        self._health = health
        self._settings = service.settings.wire
        self._metrics_path = (self._settings.metrics_path or "").encode()
        self._openai = OpenAiApi(service, bodies.read)

    async def answer(self, exchange: HttpExchange) -> None:
        is_metrics = exchange.path == self._metrics_path
        is_openai = not is_metrics and self._openai.takes(exchange.method, exchange.path)
        try:
            found = self._route(exchange, is_openai)
            if is_openai:
                await self._openai.answer(found.name, exchange)
            elif found.name == "page":
                await self._answer_page(exchange)
            else:
                self._answer_query(found, exchange)
        except ReportedError:
            pass
        except Exception as error:
            body = openai_response.error_body(error) if is_openai else error_body(message_of(error))
            refuse(exchange, error, body)

    def _route(self, exchange: HttpExchange, is_openai: bool) -> Route:
        found = None
        try:
            try:
                if is_openai:
                    found = Route(self._openai.route(exchange.method, exchange.path))
                elif exchange.method == "GET" and exchange.path == self._metrics_path:
                    # As in TensorFlow Serving, this path may lie under the API's prefix.
                    found = Route("page")
                else:
                    found = route(exchange.method, exchange.path)
                return found
            finally:
                # A caller without the token learns only that, and not whether the route exists.
                if not (found and found.is_open):
                    require_token(exchange, self._settings.token)
        except RequestError as error:
            self._service.count_refusal(error.code)
            raise

    def _answer_query(self, found: Route, exchange: HttpExchange) -> None:
        service, address = self._service, found.address
        if found.name == "status":
            return exchange.reply(200, JSON, status.status(service.status(address)))
        if found.name == "metadata":
            version = service.resolve(address)
            body = status.metadata(address.name, version.step, version.signatures)
            return exchange.reply(200, JSON + STEP % version.step, body)
        metadata.answer(found.name, address, service, self._health, exchange)

    async def _answer_page(self, exchange: HttpExchange) -> None:
        path = urllib.parse.unquote(exchange.path.decode(errors="replace"))
        has_theirs = path == self._settings.metrics_path
        path = "/metrics" if has_theirs else path
        if exchange.method not in ("GET", "HEAD"):
            raise RequestError("the APIs are under /v1/models/ and /v2/models/", Code.NOT_FOUND)
        if self._settings.metrics_path is None and path not in _PROBES:
            raise RequestError("--monitoring_config_file turns monitoring off", Code.NOT_FOUND)
        arguments = f"{path}?{exchange.query.decode(errors='replace')}", authorization(exchange)
        if path in _PROBES:
            reply = self._endpoints.get(*arguments)
        else:
            # A page may read files, which must not hold up requests.
            reply = await asyncio.to_thread(self._endpoints.get, *arguments)
        headers = {
            "content-type": reply.content_type,
            "x-content-type-options": "nosniff",
            **reply.headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        body = reply.body
        if has_theirs and reply.status == 200:
            body += await asyncio.to_thread(generate_latest, self._service.serving_metrics)
        exchange.reply(reply.status, lines.encode(), body)
