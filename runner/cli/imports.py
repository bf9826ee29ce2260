"""Imports TensorFlow quickly, by means that only a process's owner may use."""

import contextlib
import gc
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

# TensorFlow and Keras import these if they can, for converters, plots and estimator wrappers that
# no job uses. A model can still import them afterwards.
_UNUSED_EXTRAS = ("jax", "matplotlib", "pandas", "sklearn")
# Building a graph makes many lasting objects, which the default of 700 would keep rescanning.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000

ImportContext = Callable[[], contextlib.AbstractContextManager[None]]


class _TensorFlowFinder:
    """An import hook that runs TensorFlow's own `__init__` inside a context."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name == "tensorflow" and importlib.machinery.PathFinder.find_spec(name)
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            with self._context(), _quickly():
                execute(module)

        spec.loader.exec_module = exec_module
        return spec


def when_tensorflow_is_imported(context: ImportContext) -> None:
    """Whichever module first imports TensorFlow then does so quickly, and inside `context`.

    A job learns whether it needs TensorFlow only from its run, which may not be there yet.
    """
    others = [finder for finder in sys.meta_path if not isinstance(finder, _TensorFlowFinder)]
    sys.meta_path[:] = [_TensorFlowFinder(context), *others]


def tensorflow() -> ModuleType:
    when_tensorflow_is_imported(contextlib.nullcontext)
    return importlib.import_module("tensorflow")


@contextlib.contextmanager
def _quickly() -> Iterator[None]:
    # Lingvo's layers need this backend, whatever the user's Keras settings say.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Our sessions ask for this themselves, but eager code may be the first to use a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    hidden = [name for name in _UNUSED_EXTRAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        gc.enable()
