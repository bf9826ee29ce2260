"""Fetches a model from the Hugging Face hub, which nothing but --hub_model does."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from heartbeat.errors import BadInputError, excerpt

log = logging.getLogger(__name__)

_WEIGHTS = ["model.safetensors", "model*-of-*.safetensors"]
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*", "*.jinja"]
_SMALL_FILES += ["vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]


def fetch(name: str, with_weights: bool = True) -> str:
    """The folder, in the hub's own cache. It is of one commit, and holds no code and no pickle."""
    import huggingface_hub.utils

    from predictor.models import hugging_face

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()

    log.info("fetching %s", name)
    with _translated(name):
        folder = os.path.dirname(huggingface_hub.hf_hub_download(name, "config.json"))
    # Before gigabytes are fetched for nothing.
    hugging_face.architecture_at(folder)
    commit, patterns = os.path.basename(folder), _SMALL_FILES + _WEIGHTS * with_weights
    with _translated(name):
        return huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns)


@contextlib.contextmanager
def _translated(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its HTTP library's errors differ between its releases.
        raise BadInputError(f"cannot fetch --hub_model {name}: {excerpt(error)}") from error
