"""Averages Keras's files. No model is built, so none of its code is needed."""

import contextlib
import functools
import os
import shutil
import zipfile
from collections.abc import Sequence
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from predictor.checkpoints.layouts.keras import WEIGHTS_MEMBER, open_weights
from runner.average.mean import Mean

_NOT_WEIGHTS = {"optimizer", "optimizer_weights", "metrics", "_compile_metrics", "_metrics"}


def average_keras_files(sources: Sequence[str], target: str, mean: Mean) -> None:
    if not target.endswith(".keras"):
        shutil.copyfile(sources[-1], target)
        _overwrite(sources, target, mean)
        return
    with zipfile.ZipFile(sources[-1]) as newest, zipfile.ZipFile(target, "w") as archive:
        for member in newest.infolist():
            if member.filename != WEIGHTS_MEMBER:
                archive.writestr(member, newest.read(member))
        weights = newest.extract(WEIGHTS_MEMBER, os.path.dirname(target))
        _overwrite(sources, weights, mean)
        archive.write(weights, WEIGHTS_MEMBER)
    os.remove(weights)


def _overwrite(sources: Sequence[str], path: str, mean: Mean) -> None:
    with contextlib.ExitStack() as stack, h5py.File(path, "r+") as weights:
        files = [stack.enter_context(open_weights(source)) for source in sources]
        names: list[str] = []
        weights.visit(names.append)
        for name in names:
            if isinstance(tensor := weights[name], h5py.Dataset):
                is_state = any(
                    p in _NOT_WEIGHTS or p.endswith("_optimizer") for p in name.split("/")
                )
                read = functools.partial(_read, files, name)
                if mean.takes(name, _dtype(tensor).name, is_state, read):
                    tensor[()] = mean.of(name, read).view(tensor.dtype)


def _dtype(tensor: Any) -> np.dtype:
    """HDF5 lacks bfloat16, which Keras stores as opaque bytes."""
    return np.dtype(ml_dtypes.bfloat16) if tensor.attrs.get("dtype") == "bfloat16" else tensor.dtype


def _read(files: Sequence[Any], name: str, index: int) -> np.ndarray:
    tensor = files[index][name]
    return np.asarray(tensor[()]).view(_dtype(tensor))
