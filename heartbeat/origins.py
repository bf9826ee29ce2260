"""Keeps other web sites from using an HTTP port through a visitor's browser.

A page can send a request to any address that the browser reaches, loopback included. The browser
then says where the request comes from, in `Sec-Fetch-Site` or `Origin`. A page can also point its
own DNS name at our address, which is called DNS rebinding. The browser then takes us for the page's
own site, and only the name in `Host` shows otherwise.
"""

import dataclasses
import fnmatch
import functools
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from heartbeat.errors import BadInputError, excerpt

# Public DNS cannot give these names to a web site. Containers know their host by the last two.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)(?:%[^]]+)?\]|(?P<name>[^:]+?)\.?)(?::[0-9]*)?")
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclasses.dataclass(frozen=True)
class OriginPolicy:
    """Decides by a request's headers alone. The default suits a port on loopback."""

    hosts: tuple[str, ...] = _LOCAL_NAMES
    """Patterns for the names that `Host` may hold. An IP address is always allowed."""
    origins: frozenset[bytes] = frozenset()
    """The other sites whose pages may send requests."""
    checks_only_browsers: bool = False
    """Whether a program that is not a browser may use any name in `Host`."""

    @classmethod
    def for_port(
        cls,
        address: str,
        allowed_hosts: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        has_token: bool = False,
    ) -> "OriginPolicy":
        """The policy of a port that listens on `address`. Raises BadInputError.

        Beyond loopback, clients know the server by names that it cannot guess, such as that of a
        Kubernetes service. Unless those names are listed, only browsers are held to the known ones.
        With a token even browsers are not, since a page under another name has no token to send.
        """
        hosts = [name.lower() for name in allowed_hosts]
        origins = [origin.lower().removesuffix("/") for origin in allowed_origins]
        for flag, given, form, example in (
            ("hosts", hosts, _HOST_PATTERN, "names without a port, such as a.example or *.example"),
            ("origins", origins, _ORIGIN, "origins, such as https://a.example:8443"),
        ):
            if wrong := [each for each in given if not (each.isascii() and form.fullmatch(each))]:
                raise BadInputError(f"--allowed_{flag} takes {example}, not '{excerpt(wrong[0])}'")
        has_unknown_names = not (hosts or is_loopback(address))
        if has_unknown_names and has_token:
            hosts = ["*"]
        return cls(
            (*_LOCAL_NAMES, address.lower(), socket.gethostname().lower(), *hosts),
            frozenset(origin.encode() for origin in origins),
            has_unknown_names,
        )

    def refusal(self, headers: Mapping[bytes, bytes], allows_any_site: bool = False) -> str | None:
        """Why a request is refused, or None. The names of `headers` are in lower case."""
        host = headers.get(b"host", b"")
        if not _is_allowed(host, self.hosts) and (
            not self.checks_only_browsers or _is_from_a_browser(headers)
        ):
            return f"the Host '{_quoted(host)}' is not allowed; add its name to --allowed_hosts"
        if b"origin" not in headers and b"sec-fetch-site" not in headers:
            return None
        origin = headers.get(b"origin", b"").lower()
        if allows_any_site or origin in self.origins or not _is_cross_site(headers):
            return None
        site = f"'{_quoted(origin)}'" if origin else "another site"
        return f"a page from {site} may not call this server; add its origin to --allowed_origins"


@functools.lru_cache(maxsize=64)
def _is_allowed(host: bytes, patterns: tuple[str, ...]) -> bool:
    # Every browser sends a Host, and some health checkers send none.
    if not (host := host.strip()):
        return True
    if not (match := _HOST.fullmatch(host.decode("latin-1").lower())):
        return False
    name = match["address"] or match["name"]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    return True


def _is_from_a_browser(headers: Mapping[bytes, bytes]) -> bool:
    # Over plain HTTP a browser sends no Sec-Fetch-Site, and a GET of its own site has no Origin.
    has_agent = headers.get(b"user-agent", b"").startswith(b"Mozilla/")
    return has_agent or b"origin" in headers or b"sec-fetch-site" in headers


def _is_cross_site(headers: Mapping[bytes, bytes]) -> bool:
    """Another port of this machine is another site. Following a link to our page is allowed."""
    if site := headers.get(b"sec-fetch-site"):
        # A form that is posted also opens a document, but a link sends no Origin.
        is_a_link = headers.get(b"sec-fetch-dest") == b"document" and b"origin" not in headers
        return site not in (b"same-origin", b"none") and not is_a_link
    authority = headers.get(b"origin", b"").lower().partition(b"://")[2]
    return not authority or authority != headers.get(b"host", b"").lower()


def _quoted(value: bytes) -> str:
    return excerpt(value.decode(errors="replace"), 100)
