"""Finds the Arrow files in a folder that `datasets` wrote with `save_to_disk`."""

import json
import os
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor import files

_STATE, _SPLITS = "state.json", "dataset_dict.json"


def files_in(folder: str) -> list[str]:
    """In their order. There are none if `folder` is not such a folder.

    Of several splits, the one beside `train` is taken.
    """
    try:
        if stored := _read(folder, _SPLITS):
            splits = stored["splits"]
            if len(held_out := [name for name in splits if name != "train"] or splits) != 1:
                raise BadInputError(
                    f"{folder} holds the splits {', '.join(splits)}; name the folder of one, as "
                    f"in {os.path.join(folder, splits[-1])}"
                )
            folder = os.path.join(folder, held_out[0])
        shards = (_read(folder, _STATE) or {}).get("_data_files", ())
        return [os.path.join(folder, each["filename"]) for each in shards]
    except BadInputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInputError(f"the dataset in {folder} is damaged: {excerpt(error)}") from error


def _read(folder: str, name: str) -> Any:
    with files.reading(path := os.path.join(folder, name)):
        is_there = folder and files.is_directory(folder) and files.exists(path)
        return json.loads(files.read_bytes(path)) if is_there else None
