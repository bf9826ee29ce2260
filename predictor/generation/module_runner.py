"""Places the weights and compiles the programs of a model that the generation engine cannot run."""

import functools
import hashlib
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from predictor.backends.base import Array, Backend
from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.generation.placement import Placement
from predictor.layers.architecture import Architecture
from predictor.layers.module import ForwardContext, Module


class ModuleRunner:
    """Thread-safe. It keeps every program, so its callers must use few shapes."""

    _shared: ClassVar["weakref.WeakValueDictionary[Any, ModuleRunner]"] = (
        weakref.WeakValueDictionary()
    )
    _sharing = threading.Lock()

    @classmethod
    def of(cls, model: Architecture, backend: Backend, runtime: Runtime) -> "ModuleRunner":
        """Equal models get the same runner, and so are compiled once."""
        with cls._sharing:
            key = model, backend, tuple(runtime.devices)
            return cls._shared.setdefault(key, cls(model, backend, runtime))

    def __init__(self, model: Architecture, backend: Backend, runtime: Runtime) -> None:
        self.placement = Placement(model, backend, runtime.devices)
        self._runtime = runtime
        self._compiling = threading.Lock()
        self._compiled: dict[Hashable, Any] = {}

    def put(self, weights: Iterable[tuple[str, np.ndarray]]) -> dict[str, Array]:
        """The weights on the devices, as `placement.end_specs()` describes them."""
        with translated():
            return self.placement.put(weights).ends

    def program(
        self,
        function: Callable[..., Any],
        module: Module,
        weights: Mapping[str, Any],
        *arguments: Any,
        donated: tuple[int, ...] = (),
        is_step: bool = False,
        **constants: Hashable,
    ) -> Callable[..., Any]:
        """Compiles `function(module, *arguments, **constants)`, unless that has been done.

        The module is bound to `weights`. Those and the arguments may be arrays or their specs.
        The program is called with the weights and the arguments, inside `translated()`, and
        returns before the device is done. It uses up the arguments whose indices are `donated`.
        `is_step` says that it has only a few tokens, which changes how it is best compiled.
        """
        place = self.placement
        specs = jax.tree.map(lambda each: place.spec(each.shape, each.dtype), arguments)
        name = function.__module__, function.__qualname__
        key = name, module, repr(jax.tree.map(lambda s: (s.shape, s.dtype), specs)), donated
        key += (is_step, *sorted(constants.items()))  # type: ignore[assignment]

        def run(weights: Mapping[str, Array], *arguments: Any) -> Any:
            bound = module.bind(weights, ForwardContext(place.backend, mesh=place.mesh))
            return function(bound, *arguments, **constants)

        def lower() -> Any:
            used_up = [index + 1 for index in donated]
            jitted = jax.jit(run, donate_argnums=used_up, out_shardings=place.sharding())
            return jitted.trace(dict(weights), *specs).lower()

        with self._compiling:
            if key not in self._compiled:
                code = map(_code_beside, (Backend, Module, type(place.model), function))
                options = place.backend.compiler_options(is_mostly_prompts=not is_step)
                identity = repr((*code, place.backend, key, sorted(weights)))
                self._compiled[key] = self._runtime.compile_jax(identity, lower, options)
            return self._compiled[key]


@functools.cache
def _code_beside(thing: Any) -> str:
    """A digest of the folder in which `thing` is defined, so that new code is compiled anew."""
    paths = sorted(Path(inspect.getfile(thing)).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
