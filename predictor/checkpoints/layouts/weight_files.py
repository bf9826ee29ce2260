"""Which of a Hugging Face folder's files hold the weights that `from_pretrained` would read."""

import collections
import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from heartbeat.errors import UnfinishedCheckpointError, WrongCheckpointError, excerpt
from predictor import files

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
INDEX_SUFFIX = ".index.json"
PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In transformers' order. The first that is there is read, and the others are ignored."""

_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.\w+)")


class WeightFiles(NamedTuple):
    names: list[str]
    """Where two of these hold one tensor, the later one's counts. Empty if there are none."""
    index_file: str | None = None


def weight_files(folder_name: str, paths: Mapping[str, str]) -> WeightFiles:
    """Chooses among `paths`, which has each of a folder's files by its name within the folder.

    Raises UnfinishedCheckpointError if a file that is called for is missing, WrongCheckpointError
    if the choice is not valid, and file errors.
    """
    config = read_object(paths[CONFIG_FILE]) if CONFIG_FILE in paths else None
    chosen = (config or {}).get("transformers_weights")
    if chosen is None:
        chosen = next((name for name in PREFERRED if name in paths), None)
    elif not str(chosen).endswith((".safetensors", ".safetensors" + INDEX_SUFFIX)):
        raise WrongCheckpointError(
            f"transformers_weights in {folder_name} is '{excerpt(chosen)}', which is neither a "
            "safetensors file nor an index of such files"
        )
    if chosen is None:
        return WeightFiles(_shards_without_an_index(folder_name, paths))
    chosen = _required(folder_name, paths, chosen, CONFIG_FILE)
    if not chosen.endswith(INDEX_SUFFIX):
        return WeightFiles([chosen])
    homes = (read_object(paths[chosen]) or {}).get("weight_map")
    if not (homes and isinstance(homes, dict)):
        raise UnfinishedCheckpointError(
            f"{folder_name} is incomplete: {chosen} is cut short, or has no weight_map"
        )
    shards = sorted(set(map(str, homes.values())))
    return WeightFiles([_required(folder_name, paths, name, chosen) for name in shards], chosen)


def shard_series(names: Collection[str]) -> dict[tuple[str, int], list[str]]:
    """Files named like STEM-00001-of-00002.SUFFIX, by their stem and suffix, and their total."""
    series = collections.defaultdict(list)
    for match in filter(None, map(_SHARD.fullmatch, sorted(names))):
        series[match[1] + match[3], int(match[2])].append(match[0])
    return series


def read_object(path: str) -> dict[str, Any] | None:
    """None unless the file holds a whole JSON object. File errors pass through."""
    with files.open_to_read(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError):
            return None
    return content if isinstance(content, dict) else None


def _required(folder_name: str, paths: Mapping[str, str], name: str, named_by: str) -> str:
    inside = os.path.normpath(name)
    if "/" in inside and inside not in paths:
        raise WrongCheckpointError(
            f"{named_by} in {folder_name} names '{excerpt(name)}'; weights are read only from the "
            "folder itself"
        )
    if inside not in paths:
        raise UnfinishedCheckpointError(
            f"{folder_name} is incomplete: it lacks '{excerpt(name)}', which {named_by} names"
        )
    return inside


def _shards_without_an_index(folder_name: str, names: Collection[str]) -> list[str]:
    """They need no index as long as there is only one series of them."""
    stems = "model.safetensors", "model.safetensors.safetensors"
    found = [shards for (stem, _), shards in shard_series(names).items() if stem in stems]
    if len(found) > 1:
        raise UnfinishedCheckpointError(
            f"{folder_name} is incomplete: it has several series of shards, and no "
            f"{PREFERRED[1]} to say which one is the model"
        )
    return found[0] if found else []
