"""Every use of TensorFlow's private interface, but those of a TPU program."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.client.timeline import Timeline
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph_def

__all__ = ["Timeline", "function_def_to_graph_def"]


class _Callable(tf1.Session._Callable):
    """TensorFlow's own prints a traceback if it is freed after its module, as Python exits."""

    _exiting = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        if not self._exiting():
            super().__del__()


def make_callable(session: tf1.Session, options: Any) -> Any:
    made = session._make_callable_from_options(options)
    made.__class__ = _Callable
    return made


def unwrapped(session: tf1.Session, made: Any) -> Callable:
    """A callable without its Python wrapper, which handles RunMetadata at a tenth of a call's cost.

    It takes a list of feeds and None, and works for as long as `made` is kept.
    """
    return functools.partial(
        pywrap_tf_session.TF_SessionRunCallable, session._session, made._handle
    )


def is_registered(kind: str) -> bool:
    return op_def_registry.get(kind) is not None


def is_stateful(kind: str) -> bool:
    # A function that is called by its own name is not registered, and is judged by its body.
    definition = op_def_registry.get(kind)
    return definition is not None and definition.is_stateful


def hlo_of(function: Callable, specs: Sequence[tf.TensorSpec], library: Sequence = ()) -> bytes:
    """`function` as a serialized HloModuleProto. Nothing of the size of `specs` is allocated.

    `library` has the FunctionDefs that `function` imports.
    """
    # The caller may be inside a graph, or have eager execution turned off.
    with tf.Graph().as_default(), context.eager_mode():
        for definition in library:
            if not context.context().has_function(definition.signature.name):
                context.context().add_function_def(definition)
        compiled = tf.function(function, jit_compile=True, autograph=False)
        return compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")


@functools.cache
def has_xla_kernel(op_type: str) -> bool:
    _register_xla_kernels()
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return any(kernel.device_type == "XLA_CPU_JIT" for kernel in found)


@functools.cache
def _register_xla_kernels() -> None:
    """They are registered when first used."""
    hlo_of(lambda value: -value, [tf.TensorSpec([])])
