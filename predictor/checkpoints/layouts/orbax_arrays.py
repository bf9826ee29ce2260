"""Reads the arrays of an Orbax step with TensorStore, in which Orbax keeps them, and no JAX."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError, excerpt
from predictor.checkpoints.layouts.weight_files import read_object

DATABASE_FILE = "manifest.ocdbt"
TREE_FILE = "_METADATA"
OPTIMIZER_NAMES = ("opt", "opt_state", "optimizer", "optimizer_state")

_SECONDS = 3600.0


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """One leaf of a tree. Its files are first opened for its shape or its type."""

    item: "Item"
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._opened.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._opened.dtype.numpy_dtype

    def read(self, box: Sequence[range], may_be_zeros: bool = False) -> np.ndarray:
        """The part within a range for each axis, which is decoded a chunk at a time.

        Old versions of Orbax left out chunks of zeros. A missing chunk is taken for one of those
        only in their steps, and only with `may_be_zeros`. Otherwise it is a BadCheckpointError.
        """
        array = self._open(True) if may_be_zeros and not self.item.has_every_chunk else self._opened
        found = np.empty([len(each) for each in box], self.dtype)
        cuts = [
            itertools.pairwise([own.start, *range((own.start // n + 1) * n, own.stop, n), own.stop])
            for own, n in zip(box, array.chunk_layout.read_chunk.shape, strict=True)
        ]
        with self._as_damage():
            for piece in itertools.product(*cuts):
                source = tuple(slice(*each) for each in piece)
                starts = (each.start for each in box)
                target = (slice(a - at, b - at) for (a, b), at in zip(piece, starts, strict=True))
                found[tuple(target)] = done(array[source].read())
        return found

    @functools.cached_property
    def _opened(self) -> Any:
        return self._open(False)

    def _open(self, may_lack_chunks: bool) -> Any:
        with self._as_damage():
            return open_array(self.item.store, self.item.driver, self.name, may_lack_chunks)

    @contextlib.contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except BadInputError:
            raise
        except ValueError as error:
            raise BadCheckpointError(
                f"{self.item.step_name} is damaged: {excerpt(self.name, 120)} cannot be read: "
                f"{excerpt(error)}"
            ) from error


@dataclasses.dataclass(frozen=True)
class Item:
    """One of the trees of a local step, such as a trainer's state."""

    step_name: str
    directory: str
    driver: str
    has_every_chunk: bool

    @functools.cached_property
    def store(self) -> Any:
        """Raises FileNotFoundError if the item is gone, which is not damage."""
        return open_store(self.directory, DATABASE_FILE in os.listdir(self.directory))


def trees_of(step: str) -> Iterator[dict[str, StoredArray]]:
    """The arrays of each item but an optimizer's, by the keys that lead to them, joined by slashes.

    A step may also be one item itself.
    """
    names = os.listdir(step)
    for name in [""] if TREE_FILE in names else sorted(set(names) - set(OPTIMIZER_NAMES)):
        if os.path.isfile(os.path.join(step, name, TREE_FILE)):
            yield _arrays_of(step, name)


def _arrays_of(step: str, name: str) -> dict[str, StoredArray]:
    step_name, directory = os.path.basename(step), os.path.join(step, name)
    metadata = read_object(os.path.join(directory, TREE_FILE)) or {}
    try:
        leaves = [
            [str(each["key"]) for each in leaf["key_metadata"]]
            for leaf in metadata["tree_metadata"].values()
            if not leaf["value_metadata"].get("skip_deserialize")
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise BadCheckpointError(
            f"{step_name} is damaged: {os.path.join(name, TREE_FILE)} does not describe a tree"
        ) from error
    driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
    has_every_chunk = bool(metadata.get("store_array_data_equal_to_fill_value"))
    item = Item(step_name, directory, driver, has_every_chunk)
    return {"/".join(keys): StoredArray(item, ".".join(keys)) for keys in leaves}


def done(future: Any) -> Any:
    return future.result(timeout=_SECONDS)


def open_store(directory: str, is_a_database: bool) -> Any:
    base = {"driver": "file", "path": os.path.normpath(directory) + "/"}
    return done(
        _tensorstore().KvStore.open({"driver": "ocdbt", "base": base} if is_a_database else base)
    )


def open_array(store: Any, driver: str, name: str, may_lack_chunks: bool) -> Any:
    spec = {
        "driver": driver,
        # Orbax refuses an array whose chunks are missing, as those of zeros otherwise would be.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": may_lack_chunks,
    }
    return done(_tensorstore().open(spec, kvstore=store / f"{name}/", open=True))


def _tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError as error:
        raise BadInputError("reading Orbax steps needs: pip install tensorstore") from error
    return tensorstore
