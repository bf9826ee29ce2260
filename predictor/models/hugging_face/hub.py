"""Finds models by their names on the Hugging Face hub. Only one that a flag names is fetched."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.models import families
from predictor.text.tokenizer_files import read_json

log = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = ["model.safetensors", "model*-of-*.safetensors", "[0-9]*_Dense/model.safetensors"]
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*", "*.jinja"]
_SMALL_FILES += ["vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_SMALL_FILES += ["vocab.txt", "modules.json", "*sentence_*.json", "[0-9]*_*/config.json"]
_SMALL_FILES += ["source.spm", "target.spm", "*processor_config.json"]


def base_folder(given: str, with_weights: bool = True) -> str:
    """The folder of --base_model. A name that the hub's cache lacks is fetched into it."""
    if folder := on_this_machine(given, with_weights=with_weights):
        return folder
    if files.exists(files.absolute(given)) or not _NAME.fullmatch(given):
        raise BadInputError(f"--base_model {excerpt(given)} is not a folder with a config.json")
    return fetch(given, with_weights, "--base_model")


def on_this_machine(
    name: str, revision: str | None = None, with_weights: bool = True
) -> str | None:
    """The model's folder, if `name` is one or the hub's cache has it. No network is used."""
    if files.exists(os.path.join(folder := files.absolute(name), "config.json")):
        return folder
    if not _NAME.fullmatch(name):
        return None
    import huggingface_hub

    # The hub has more rules for a name, and refuses with a ValueError.
    with contextlib.suppress(ValueError):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str):
            names = files.names_in(folder := os.path.dirname(config))
            if not with_weights or any(each.endswith(".safetensors") for each in names):
                return folder
    return None


def fetch(name: str, with_weights: bool = True, flag: str = "--hub_model") -> str:
    """The folder, in the hub's own cache. It is of one commit, and holds no code and no pickle."""
    import huggingface_hub.utils

    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()

    log.info("fetching %s", name)
    with _translated(f"{flag} {name}"):
        folder = os.path.dirname(huggingface_hub.hf_hub_download(name, "config.json"))
        if with_weights:
            # Before gigabytes are fetched for nothing.
            families.from_config(read_json(os.path.join(folder, "config.json")))
    commit, patterns = os.path.basename(folder), _SMALL_FILES + _WEIGHTS * with_weights
    with _translated(f"{flag} {name}"):
        return huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns)


@contextlib.contextmanager
def _translated(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its HTTP library's errors differ between its releases.
        raise BadInputError(f"cannot fetch {what}: {excerpt(error)}") from error
