"""Averages Orbax's steps with TensorStore, in which it keeps its arrays. JAX is not needed."""

import functools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.checkpoints.layouts.orbax_arrays import (
    DATABASE_FILE,
    OPTIMIZER_NAMES,
    TREE_FILE,
    done,
    open_array,
    open_store,
)
from predictor.checkpoints.layouts.weight_files import read_object
from runner.average.mean import Mean

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}


def average_orbax_steps(sources: Sequence[str], target: str, mean: Mean) -> None:
    def databases(directory: str, names: list[str]) -> list[str]:
        """They only ever grow, so each is written afresh."""
        own = [name for name in names if name in ("d", DATABASE_FILE) or name.startswith("ocdbt.")]
        return own if DATABASE_FILE in names else []

    shutil.copytree(sources[-1], target, ignore=databases, copy_function=shutil.copyfile)
    for item in _items(sources[-1]):
        _average_item(sources, target, item, mean)


class _Tree:
    """The arrays of one item of a step."""

    def __init__(self, step: str, item: str) -> None:
        self.step_name, directory = os.path.basename(step), os.path.join(step, item)
        self.is_a_database = os.path.exists(os.path.join(directory, DATABASE_FILE))
        self.store = open_store(directory, self.is_a_database)
        self.keys = [key.decode() for key in done(self.store.list())]
        leaves = (key.rpartition("/") for key in self.keys)
        self.descriptions = {name: leaf for name, _, leaf in leaves if leaf in _DRIVERS}
        """The name of the file that describes each array."""
        path = os.path.join(directory, TREE_FILE)
        metadata = os.path.exists(path) and read_object(path)
        # Old writers left out the chunks of zeros, so only this makes a missing chunk damage.
        self._has_every_chunk = metadata is None or bool(
            metadata and metadata.get("store_array_data_equal_to_fill_value")
        )

    def open(self, name: str) -> Any:
        return open_array(
            self.store, _DRIVERS[self.descriptions[name]], name, not self._has_every_chunk
        )

    def read(self, name: str) -> Any:
        try:
            return done(self.open(name).read())
        except ValueError as error:
            raise BadInputError(
                f"{self.step_name} is damaged: {name} cannot be read: {excerpt(error)}"
            ) from error


def _average_item(sources: Sequence[str], target: str, item: str, mean: Mean) -> None:
    trees = [_Tree(source, item) for source in sources]
    newest, averaged = trees[-1], set()
    for tree in trees:
        if lost := sorted(tree.descriptions.keys() - newest.descriptions.keys()):
            raise BadInputError(
                f"{tree.step_name} has {listed(lost, 3)}, which {newest.step_name} lacks"
            )
    new = open_store(os.path.join(target, item), newest.is_a_database)

    def copy(key: str) -> None:
        done(new.write(key, done(newest.store.read(key)).value))

    for name, description in newest.descriptions.items():
        read = functools.partial(_read, trees, name)
        is_state = _is_of_the_optimizer(f"{item}/{name}")
        if mean.takes(name, newest.open(name).dtype.name, is_state, read):
            copy(f"{name}/{description}")
            done(open_array(new, _DRIVERS[description], name, True).write(mean.of(name, read)))
            averaged.add(name)
        else:
            newest.read(name)  # A damaged array must not be copied unnoticed.
    for key in newest.keys if newest.is_a_database else ():
        # An array's name may hold slashes, and so may a chunk's.
        if not any(key[: slash.start()] in averaged for slash in re.finditer("/", key)):
            copy(key)


def _is_of_the_optimizer(path: str) -> bool:
    """A module among the `params` may have such a name too, as that of an OPT model does."""
    first = next(
        (part for part in re.split("[./]", path) if part in (*OPTIMIZER_NAMES, "params")), None
    )
    return first in OPTIMIZER_NAMES


def _items(step: str) -> Iterator[str]:
    """The folders that hold a tree of arrays."""
    for directory, inner, names in os.walk(step):
        if DATABASE_FILE in names or TREE_FILE in names:
            inner.clear()
            yield os.path.relpath(directory, step)


def _read(trees: Sequence[_Tree], name: str, index: int) -> Any:
    return trees[index].read(name)
