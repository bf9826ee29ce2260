"""Fetches a model from the Hugging Face hub, which nothing but --hub_model does."""

import logging
import sys

from heartbeat.errors import BadInputError, excerpt

log = logging.getLogger(__name__)

_WEIGHTS = ["model.safetensors", "model*-of-*.safetensors"]
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*", "chat_template.jinja"]


def fetch(name: str, with_weights: bool = True) -> str:
    """The folder, in the hub's own cache. It holds no code and no pickle."""
    import huggingface_hub.utils

    from predictor.models import llama

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()

    def download(patterns: list[str]) -> str:
        try:
            return huggingface_hub.snapshot_download(name, allow_patterns=patterns)
        except Exception as error:  # Its HTTP library's errors differ between its releases.
            raise BadInputError(f"cannot fetch --hub_model {name}: {excerpt(error)}") from error

    log.info("fetching %s", name)
    folder = download(_SMALL_FILES)
    # Before gigabytes are fetched for nothing.
    llama.architecture_at(folder)
    return download(_SMALL_FILES + _WEIGHTS) if with_weights else folder
