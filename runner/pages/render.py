"""Fills the templates. Every value is escaped, and only our own style and script may run."""

import base64
import functools
import hashlib
import importlib.resources
import math
from collections.abc import Sequence
from typing import Any

import jinja2

from heartbeat.metrics import package_version
from runner.report.curves import Entry


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, unit, size in ((0.9995e-3, "µs", 1e-6), (0.9995, "ms", 1e-3), (119.5, "s", 1.0)):
        if seconds < limit:
            return f"{seconds / size:.3g} {unit}"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    hours = minutes // 60
    return f"{hours} h {minutes % 60} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def number(value: float) -> str:
    if math.isfinite(value) and value == int(value) and abs(value) < 1e15:
        return f"{int(value):,}"
    return f"{value:.5g}"


def entry_label(entry: Entry) -> str:
    return f"{entry.step:,}{entry.suffix}" + " (abandoned)" * entry.is_abandoned


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(duration=duration, number=number, entry_label=entry_label)
    environment.globals["version"] = package_version("tpu-decoder")
    return environment


@functools.cache
def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "static" / name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def render(template: str, scripts: Sequence[str], **values: Any) -> bytes:
    """One whole HTML document, with the style sheet and `scripts` inside it."""
    style, script = _asset("style.css"), "\n".join(map(_asset, scripts))
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'"
    )
    page = _environment().get_template(template)
    text = page.render(style=style, script=script, policy=policy, **values)
    return text.encode(errors="backslashreplace")
