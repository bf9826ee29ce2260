"""The functions inside a graph, which is where a SavedModel keeps everything."""

import copy
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from predictor import tf_private

CALLS = ("PartitionedCall", "StatefulPartitionedCall")

_lock = threading.Lock()
_libraries: "weakref.WeakKeyDictionary[tf.Graph, dict[str, Any]]" = weakref.WeakKeyDictionary()
_flattened: "weakref.WeakKeyDictionary[tf.Graph, dict[str, list[str]]]" = (
    weakref.WeakKeyDictionary()
)


def function_named(graph: tf.Graph, name: str) -> Any:
    """The FunctionDef of that name, or None."""
    # Asking the graph's own function objects would register them with the whole process, where
    # two models' functions may have one name.
    if graph not in _libraries:
        library = graph.as_graph_def().library
        _libraries[graph] = {each.signature.name: copy.deepcopy(each) for each in library.function}
    return _libraries[graph].get(name)


def with_function_bodies(graph: tf.Graph, ops: Iterable[tf.Operation]) -> Iterator[Any]:
    """The NodeDefs of `ops` and of all that they call. A constant comes as its op, uncopied."""
    pending = [op if op.type == "Const" else op.node_def for op in ops]
    seen = set()
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, tf.Operation):
            continue
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name, *(function.name for function in attr.list.func)]
        for name in names:
            if name and name not in seen:
                seen.add(name)
                if definition := function_named(graph, name):
                    pending.extend(definition.node_def)


def flat_outputs(graph: tf.Graph, call: tf.Operation, data_only: bool = False) -> list[str]:
    """Adds a flat copy of `call` to the graph, once, and returns the names of its outputs.

    The copy reads the same variables, and its ops are named "<call>/<op>". With `data_only`, an op
    depends on nothing but the tensors that it uses, which is right only if nothing has effects.
    """
    scope = f"{call.name}_data/" if data_only else f"{call.name}/"
    with _lock, graph.as_default():
        known = _flattened.setdefault(graph, {})
        if scope not in known:
            flat = tf1.GraphDef(versions=graph.graph_def_versions)
            inputs = {}
            for index, tensor in enumerate(call.inputs):
                node = flat.node.add(name=f"flat_input_{index}", op="Placeholder")
                node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
                inputs[f"{node.name}:0"] = tensor
            outputs = _inline(graph, call.node_def, list(inputs), "", flat)
            if data_only:
                outputs = _keep_only_data_edges(flat, outputs)
            with tf.device(call.device):
                imported = tf.import_graph_def(flat, inputs, outputs, name=scope)
            known[scope] = [tensor.name for tensor in imported or ()]
        return known[scope]


def _keep_only_data_edges(flat: tf1.GraphDef, outputs: Sequence[str]) -> list[str]:
    bundles = {node.name: list(node.input) for node in flat.node if node.op == "IdentityN"}

    def source(tensor: str) -> str:
        name, _, index = tensor.partition(":")
        return source(bundles[name][int(index or 0)]) if name in bundles else tensor

    for node in flat.node:
        node.input[:] = [source(name) for name in node.input if not name.startswith("^")]
    return [source(name) for name in outputs]


def _inline(
    graph: tf.Graph, call: tf1.NodeDef, inputs: Sequence[str], scope: str, flat: tf1.GraphDef
) -> list[str]:
    """Adds the body of `call` to `flat`, and returns the names of its outputs there."""
    function = function_named(graph, call.attr["f"].func.name)
    body, tensor_names = tf_private.function_def_to_graph_def(function)
    arguments = dict(zip((arg.name for arg in function.signature.input_arg), inputs, strict=True))

    def scoped(name: str) -> str:
        op = name.removeprefix("^").partition(":")[0]
        if name.startswith("^"):
            return "^" + (arguments[op].partition(":")[0] if op in arguments else scope + op)
        return arguments.get(op, scope + name)

    for node in body.node:
        if node.name in arguments:
            continue
        copy = flat.node.add()
        copy.CopyFrom(node)
        copy.name = scope + node.name
        copy.input[:] = map(scoped, node.input)
        copy.attr.pop("_class", None)
        if node.op in CALLS:
            data = [name for name in copy.input if not name.startswith("^")]
            copy.input[:] = _inline(graph, node, data, copy.name + "/", flat)
            copy.ClearField("attr")
            copy.op = "IdentityN" if copy.input else "NoOp"
            if copy.input:
                copy.attr["T"].CopyFrom(node.attr["Tout"])
    return [scoped(tensor_names[function.ret[arg.name]]) for arg in function.signature.output_arg]
