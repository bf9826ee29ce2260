"""The HTTP side of a Monitor: /metrics, /healthz, /readyz, and any pages that a job adds."""

import base64
import dataclasses
import hmac
import http.server
import logging
import socket
import socketserver
import threading
import urllib.parse
from collections.abc import Callable, Mapping

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from heartbeat.errors import BadInputError, excerpt, printable
from heartbeat.monitor import Monitor
from heartbeat.origins import OriginPolicy

log = logging.getLogger(__name__)

_CLIENT_TIMEOUT_SECONDS = 10
_CLIENTS_AT_MOST = 32
# A supervisor's probes carry no token, and these say nothing but up or down without one.
_OPEN_PATHS = ("/healthz", "/readyz")
_ASK_A_BROWSER = 'Basic realm="decoder", charset="UTF-8"'
_REFUSAL = b"a token is needed: as a bearer token, or as the password with any user name\n"


@dataclasses.dataclass(frozen=True)
class Reply:
    body: bytes
    status: int = 200
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)


Page = Callable[[Mapping[str, str]], Reply]
"""Answers a GET, given its query parameters."""


def is_authorized(authorization: str | None, token: str | None) -> bool:
    """Whether an Authorization header carries `token`. Without a token, everyone is let in."""
    if token is None:
        return True
    scheme, _, offered = (authorization or "").strip().partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        offered.strip().encode(errors="replace"), token.encode()
    )


def _as_bearer(authorization: str | None) -> str | None:
    """Takes the password of Basic authentication, which a browser can ask for, as the token."""
    scheme, _, offered = (authorization or "").strip().partition(" ")
    if scheme.lower() != "basic":
        return authorization
    try:
        return "Bearer " + base64.b64decode(offered).decode().partition(":")[2]
    except ValueError:
        return None


class Endpoints:
    """Answers monitoring requests, for any HTTP server. Thread-safe.

    They only read, so a password that a browser remembers is accepted here and nowhere else.
    """

    def __init__(
        self, monitor: Monitor, token: str | None = None, pages: Mapping[str, Page] | None = None
    ) -> None:
        self._token = token
        self._pages: dict[str, Page] = {
            "/metrics": lambda _: Reply(
                generate_latest(monitor.registry), 200, CONTENT_TYPE_LATEST
            ),
            "/healthz": lambda _: _verdict(monitor.health.faults()),
            "/readyz": lambda _: _verdict(monitor.health.holds()),
            **(pages or {}),
        }

    def get(self, target: str, authorization: str | None) -> Reply:
        """The reply to a GET of `target`, a path with an optional query."""
        path, _, query = target.partition("?")
        authorized = is_authorized(_as_bearer(authorization), self._token)
        if not authorized and path not in _OPEN_PATHS:
            # A sign-in box would hold an open page's refresh, which must see the refusal instead.
            challenge = "Bearer" if path == "/metrics" or query == "refresh" else _ASK_A_BROWSER
            return Reply(_REFUSAL, 401, headers={"WWW-Authenticate": challenge})
        if path not in self._pages:
            return Reply(b"not found\n", 404)
        try:
            reply = self._pages[path](dict(urllib.parse.parse_qsl(query)))
        except Exception as error:
            # An open page asks every two seconds, which must not flood the job's log.
            log.debug("%s failed", path, exc_info=True)
            text = f"{path} failed: {type(error).__name__}: {excerpt(error)}\n"
            reply = Reply(text.encode(errors="replace"), 500)
        return reply if authorized or reply.status == 200 else Reply(b"not ok\n", reply.status)


def _verdict(reasons: list[str]) -> Reply:
    return Reply(printable("\n".join(reasons or ["ok"]) + "\n").encode(), 503 if reasons else 200)


class EndpointServer(socketserver.ThreadingTCPServer):
    """Serves `endpoints` from a thread of its own, until closed.

    It is no HTTPServer, since that looks its own name up, for as long as DNS takes.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _CLIENTS_AT_MOST

    def __init__(
        self, endpoints: Endpoints, host: str, port: int, origin_policy: OriginPolicy | None = None
    ) -> None:
        self.endpoints = endpoints
        self.origin_policy = origin_policy or OriginPolicy.for_port(host)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._clients = threading.BoundedSemaphore(_CLIENTS_AT_MOST)
        try:
            super().__init__((host, port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise BadInputError(f"cannot listen on {host}:{port}: {error}") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"
        threading.Thread(
            target=self.serve_forever, args=(0.1,), name="endpoints", daemon=True
        ).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: object, client_address: object) -> bool:
        return self._clients.acquire(blocking=False)

    def process_request_thread(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._clients.release()

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a monitoring client went away", exc_info=True)


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    server: EndpointServer
    timeout = _CLIENT_TIMEOUT_SECONDS

    def do_GET(self) -> None:
        headers = {
            name.lower().encode("latin-1"): value.encode("latin-1")
            for name, value in self.headers.items()
        }
        if refusal := self.server.origin_policy.refusal(headers):
            reply = Reply(f"{refusal}\n".encode(), 403)
        else:
            reply = self.server.endpoints.get(self.path, self.headers.get("Authorization"))
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A scrape every few seconds is not news."""
