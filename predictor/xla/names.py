"""Which tensor of a checkpoint each variable gets, read from the graph's own restore ops."""

from collections.abc import Iterator, Sequence
from typing import Any

from predictor.models.graphs.graph import ModelGraph


def checkpoint_names(graph: ModelGraph) -> dict[str, str]:
    """By the name of the variable's op. One that is restored from a slice is left out."""
    if not graph.setup.restore:
        return {}
    ops = graph.ancestors([graph.setup.restore])
    names = dict(_assignments([op.node_def for op in ops]))
    # TensorFlow 2 restores inside a function, to which it passes the variables.
    calls = [op for op in ops if op.type == "StatefulPartitionedCall"]
    library = graph.graph.as_graph_def().library.function if calls else ()
    functions = {function.signature.name: function for function in library}
    for call in calls:
        function = functions[call.get_attr("f").name]
        arguments = (argument.name for argument in function.signature.input_arg)
        passed = dict(zip(arguments, call.inputs, strict=True))
        for target, name in _assignments(function.node_def):
            if target in passed:
                names[passed[target].op.name] = name
    return names


def _assignments(nodes: Sequence[Any]) -> Iterator[tuple[str, str]]:
    by_name = {node.name: node for node in nodes}

    def origin(tensor: str) -> tuple[Any, int]:
        name, *rest = tensor.split(":")
        node = by_name.get(name)
        if node and node.op in ("Identity", "Cast"):
            return origin(node.input[0])
        return node, int(rest[-1]) if rest else 0

    for node in nodes:
        if node.op not in ("Assign", "AssignVariableOp"):
            continue
        source, index = origin(node.input[1])
        if not source or source.op != "RestoreV2":
            continue
        lists = [origin(tensor)[0] for tensor in source.input[1:3]]
        if all(constant and constant.op == "Const" for constant in lists):
            names, slices = (constant.attr["value"].tensor.string_val for constant in lists)
            # A constant leaves out the repeats of its last value.
            if not (slices and slices[min(index, len(slices) - 1)]):
                yield node.input[0].partition(":")[0], names[min(index, len(names) - 1)].decode()
