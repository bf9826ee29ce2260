"""Rearranges a decode loop for XLA's CPU backend, which does not do so itself.

Its matrix kernels want the right-hand operand laid out as [batch, contracted, free]. Given any
other order, it transposes every weight and the whole attention cache again at each step of the
loop, and that takes longer than the arithmetic. Three rewrites avoid it, and change no value:

- A weight is put in that order once, before the loop.
- A cache that the loop updates a slice at a time is kept in that order.
- A product with one-hot rows, which is how a TPU likes its embeddings, becomes a look-up.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from predictor.xla.pure import Computation

# What may stand between a weight and its product. Each has one output and no state.
_MOVABLE = frozenset(
    [
        "Cast",
        "ConcatV2",
        "Const",
        "ExpandDims",
        "Identity",
        "Mul",
        "Pack",
        "Reshape",
        "Squeeze",
        "StopGradient",
        "Transpose",
    ]
)
_OUTPUT_NAMES = {"Transpose": "y", "Maximum": "z", "Minimum": "z", "Sub": "z", "Mul": "z"}


def for_cpu(computation: Computation) -> Computation:
    graph_def = tf1.GraphDef()
    graph_def.CopyFrom(computation.graph_def)
    functions = {function.signature.name: function for function in graph_def.library.function}
    graph = _Nodes(graph_def.node, in_function=False)
    used = {_place(name) for node in graph_def.node for name in node.input}
    used.update(map(_place, computation.fetches))
    _look_up_embeddings(graph)
    for node in [node for node in graph_def.node if node.op in ("While", "StatelessWhile")]:
        # Copies, since another loop may share the originals.
        body, condition = (
            _copy(functions[node.attr[name].func.name], graph_def) for name in ("body", "cond")
        )
        loop = _WhileLoop(graph, node, body, condition)
        _look_up_embeddings(loop.nodes)
        loop.reorder_caches({index for name, index in used if name == node.name})
        loop.reorder_weights()
        for name, function in (("body", body), ("cond", condition)):
            digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
            node.attr[name].func.name = function.signature.name = f"cpu_{digest[:24]}"
    return dataclasses.replace(computation, graph_def=graph_def)


def _copy(function: Any, graph_def: Any) -> Any:
    copy = graph_def.library.function.add()
    copy.CopyFrom(function)
    return copy


def _place(tensor: str) -> tuple[str, int]:
    name, *rest = tensor.split(":")
    return name, int(rest[-1]) if rest else 0


class _Nodes:
    """The nodes of a graph or of a function, which spell their tensors' names differently."""

    def __init__(self, nodes: Any, in_function: bool) -> None:
        self._nodes = nodes
        self._in_function = in_function
        self._by_name = {node.name: node for node in nodes}

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._nodes))

    def maker(self, tensor: str) -> Any:
        """The node that gives `tensor`. None for a function's argument."""
        return self._by_name.get(tensor.partition(":")[0])

    def origin(self, tensor: str) -> str:
        while (node := self.maker(tensor)) and node.op == "Identity":
            tensor = node.input[0]
        return tensor

    def new(self, op: str) -> Any:
        node = self._nodes.add(name=f"cpu_layout_{len(self._nodes)}", op=op)
        self._by_name[node.name] = node
        return node

    def add(self, op: str, inputs: Sequence[str], **types: int) -> str:
        node = self.new(op)
        node.input.extend(inputs)
        for name, dtype in types.items():
            node.attr[name].type = dtype
        return (
            f"{node.name}:{_OUTPUT_NAMES.get(op, 'output')}:0" if self._in_function else node.name
        )

    def constant(self, value: Any, dtype: int = tf.int32.as_datatype_enum) -> str:
        tensor = self.add("Const", [], dtype=dtype)
        self.maker(tensor).attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
        return tensor

    def transpose(self, tensor: str, order: Sequence[int], dtype: int) -> str:
        return self.add("Transpose", [tensor, self.constant(order)], T=dtype)

    def gather(self, tensor: str, indices: str, dtype: int, index_type: int) -> str:
        inputs, axis = [tensor, indices, self.constant(0)], tf.int32.as_datatype_enum
        return self.add("GatherV2", inputs, Tparams=dtype, Tindices=index_type, Taxis=axis)


@dataclasses.dataclass(frozen=True)
class _MatMul:
    """An Einsum of two tensors, seen with one of them on the right."""

    node: Any
    left: str
    right: str
    left_axes: str
    right_axes: str
    result_axes: str

    @property
    def order(self) -> list[int]:
        """The right-hand operand's axes as [batch, contracted, free]."""
        shared = [axis for axis in self.left_axes if axis in self.right_axes]
        shared.sort(key=lambda axis: axis not in self.result_axes)
        free = [axis for axis in self.right_axes if axis not in shared]
        return [self.right_axes.index(axis) for axis in (*shared, *free)]

    def use(self, reordered: str) -> None:
        axes = "".join(self.right_axes[index] for index in self.order)
        self.node.input[:2] = [self.left, reordered]
        self.node.attr["equation"].s = f"{self.left_axes},{axes}->{self.result_axes}".encode()


def _products(nodes: _Nodes) -> Iterator[_MatMul]:
    """Each product both ways round, unless the first way was taken up."""
    for node in nodes:
        if node.op != "Einsum" or node.attr["N"].i != 2:
            continue
        operands, _, result = node.attr["equation"].s.decode().partition("->")
        axes, inputs = operands.split(","), list(node.input[:2])
        if all(letters.isalpha() and len(set(letters)) == len(letters) for letters in axes):
            for left, right in ((0, 1), (1, 0)):
                if list(node.input[:2]) == inputs:
                    yield _MatMul(
                        node, inputs[left], inputs[right], axes[left], axes[right], result
                    )


def _look_up_embeddings(nodes: _Nodes) -> None:
    for product in _products(nodes):
        one_hot = nodes.maker(nodes.origin(product.left))
        rows, table = product.left_axes, product.right_axes
        if not (one_hot and one_hot.op == "OneHot" and one_hot.attr["axis"].i == -1):
            continue
        ids, depth, on, off = one_hot.input[:4]
        dtype, index_type = one_hot.attr["T"].type, one_hot.attr["TI"].type
        if not (
            len(table) == 2
            and (table[0], rows[:-1] + table[1]) == (rows[-1], product.result_axes)
            and table[1] not in rows
            and index_type == tf.int32.as_datatype_enum
            and (zero := nodes.maker(nodes.origin(off)))
            and zero.op == "Const"
            and tf.make_ndarray(zero.attr["value"].tensor) == 0
        ):
            continue
        last = nodes.add("Sub", [depth, nodes.constant(1)], T=index_type)
        valid = nodes.add("Maximum", [ids, nodes.constant(0)], T=index_type)
        valid = nodes.add("Minimum", [valid, last], T=index_type)
        # An id outside the table selects no row, and so gives zeros.
        outside = nodes.add("Sub", [ids, valid], T=index_type)
        scale = nodes.add("OneHot", [outside, nodes.constant(1), on, off], T=dtype, TI=index_type)
        found = nodes.gather(product.right, valid, dtype, index_type)
        product.node.op = "Identity"
        product.node.input[:2] = [nodes.add("Mul", [found, scale], T=dtype)]
        del product.node.attr["N"], product.node.attr["equation"]


class _WhileLoop:
    def __init__(self, graph: _Nodes, node: Any, body: Any, condition: Any) -> None:
        self.nodes = _Nodes(body.node_def, in_function=True)
        self._graph = graph
        self._node = node
        self._body = body
        self._condition = condition
        self._arguments = {arg.name: index for index, arg in enumerate(body.signature.input_arg)}

    def reorder_weights(self) -> None:
        for product in _products(self.nodes):
            if self._is_fixed(product.right) and not self._is_fixed(product.left):
                dtype = product.node.attr["T"].type
                weight = self._graph.transpose(self._move_out(product.right), product.order, dtype)
                product.use(self._carry(weight, dtype))

    def reorder_caches(self, used_outputs: set[int]) -> None:
        reads = [name for node in self._condition.node_def for name in node.input]
        for product in _products(self.nodes):
            update = self.nodes.maker(self.nodes.origin(product.right))
            if not (update and update.op == "XlaDynamicUpdateSlice"):
                continue
            argument = self.nodes.origin(update.input[0])
            index = self._arguments.get(argument)
            if (
                index is not None
                and index not in used_outputs
                and self._condition.signature.input_arg[index].name not in reads
                and self.nodes.maker(self._result(index)) is update
                and self._readers(argument) == 1
            ):
                product.use(self._reorder_cache(index, update, product.order))

    def _reorder_cache(self, index: int, update: Any, order: Sequence[int]) -> str:
        dtype, index_type = update.attr["T"].type, update.attr["Tindices"].type
        self._node.input[index] = self._graph.transpose(self._node.input[index], order, dtype)
        if shapes := self._node.attr["output_shapes"].list.shape:
            shapes[index].CopyFrom(tf.TensorShape(None).as_proto())
        cache, piece, start = update.input[:3]
        piece = self.nodes.transpose(piece, order, dtype)
        start = self.nodes.gather(
            start, self.nodes.constant(order), index_type, tf.int32.as_datatype_enum
        )
        updated = self.nodes.add(update.op, [cache, piece, start], T=dtype, Tindices=index_type)
        self._body.ret[self._body.signature.output_arg[index].name] = updated
        # Any other reader still gets the order that it knew.
        undo = [order.index(axis) for axis in range(len(order))]
        update.op = "Identity"
        update.input[:3] = [self.nodes.transpose(updated, undo, dtype)]
        del update.attr["Tindices"]
        return updated

    def _result(self, index: int) -> str:
        return self.nodes.origin(self._body.ret[self._body.signature.output_arg[index].name])

    def _readers(self, argument: str) -> int:
        inputs = [name for node in self.nodes if node.op != "Identity" for name in node.input]
        return [*map(self.nodes.origin, (*inputs, *self._body.ret.values()))].count(argument)

    def _is_fixed(self, tensor: str) -> bool:
        """Whether `tensor` is the same at every step."""
        if (node := self.nodes.maker(tensor)) is None:
            return tensor in self._arguments and self._result(self._arguments[tensor]) == tensor
        return node.op in _MOVABLE and all(self._is_fixed(n) for n in node.input if n[0] != "^")

    def _move_out(self, tensor: str) -> str:
        if (node := self.nodes.maker(tensor)) is None:
            return self._node.input[self._arguments[tensor]]
        inputs = [self._move_out(name) for name in node.input if name[0] != "^"]
        copy = self._graph.new(node.op)
        copy.input.extend(inputs)
        for name, attr in node.attr.items():
            copy.attr[name].CopyFrom(attr)
        return copy.name

    def _carry(self, tensor: str, dtype: int) -> str:
        """Passes a tensor of the graph through the loop, and returns its name in the body."""
        count = len(self._body.signature.input_arg)
        name = f"carried{count}_"
        self._node.input.insert(count, tensor)
        self._node.attr["T"].list.type.append(dtype)
        if shapes := self._node.attr["output_shapes"].list.shape:
            shapes.add(unknown_rank=True)
        for function in (self._body, self._condition):
            function.signature.input_arg.add(name=name, type=dtype)
        self._body.signature.output_arg.add(name=f"{name}out", type=dtype)
        self._body.ret[f"{name}out"] = name
        return name
