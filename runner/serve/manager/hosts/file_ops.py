"""Finds the ops through which a request's text would name a file on the server."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from predictor.models.graphs.functions import CALLS, function_named
from predictor.models.graphs.graph import ModelGraph
from predictor.tensors.signature import Signature

_OPENS_A_PATH = re.compile(
    r"(Read|Write)File|MatchingFiles\w*|Save(Slices|V2|Dataset\w*)?|Restore(Slice|V2)?|LoadDataset"
    r"|MergeV2Checkpoints|InitializeTableFromTextFile\w*|LoadAndRemapMatrix|GenerateVocabRemapping"
    r"|CreateSummary(File|Db)Writer|Reader(Read|ReadUpTo)(V2)?|DatasetToTFRecord"
    r"|(Experimental)?(TFRecord|TextLine|FixedLengthRecord|CSV|LMDB|Sql|Snapshot\w*)Dataset(V\d)?"
)
_CARRY_TEXT = (tf.string, tf.variant, tf.resource)


def fed_file_op(graph: ModelGraph, subgraph: Signature) -> str | None:
    """The type of an op that opens a path made from a string feed, if there is one.

    It follows the data through calls. In a loop, a branch or a dataset's function, it takes every
    argument to be the caller's. It cannot see into Python code or custom ops.
    """
    fed = {spec.name for spec in subgraph.feeds.values()}
    tainted = {spec.name for spec in subgraph.feeds.values() if spec.dtype == tf.string}
    if not tainted:
        return None
    ops = set(graph.ancestors([spec.name for spec in subgraph.fetches.values()], fed))
    pending = [graph.graph.get_tensor_by_name(name) for name in tainted]
    seen = set(tainted)
    functions: set[tuple[str, frozenset[int] | None]] = set()
    while pending:
        for op in pending.pop().consumers():
            if op not in ops:
                continue
            given = frozenset(i for i, tensor in enumerate(op.inputs) if tensor.name in seen)
            for kind in _kinds(graph.graph, op.node_def, given, functions):
                if _OPENS_A_PATH.fullmatch(kind):
                    return kind
            outputs = [t for t in op.outputs if t.dtype in _CARRY_TEXT]
            # A resource that an op gets beside the text, such as a variable, may store the text.
            outputs += [t for t in op.inputs if t.dtype == tf.resource and _may_store(op.type)]
            pending += [tensor for tensor in outputs if tensor.name not in seen]
            seen.update(tensor.name for tensor in outputs)
    return None


def _may_store(kind: str) -> bool:
    return not kind.startswith("LookupTableFind")


def _kinds(graph: tf.Graph, node: Any, given: frozenset[int], seen: set) -> Iterator[str]:
    """The type of `node`, and of each op that its `given` inputs can reach inside its functions."""
    yield node.op
    for name in _functions_of(node):
        places = given if node.op in (*CALLS, name) else None
        if (name, places) not in seen and (definition := function_named(graph, name)):
            seen.add((name, places))
            arguments = definition.signature.input_arg
            # A handle is taken to be the caller's, since the function may store text behind it.
            sources = {
                argument.name
                for index, argument in enumerate(arguments)
                if places is None
                or index in places
                or argument.type == tf.resource.as_datatype_enum
            }
            for inner, inputs in _downstream(definition.node_def, sources):
                yield from _kinds(graph, inner, inputs, seen)


def _functions_of(node: Any) -> list[str]:
    names = [node.op]
    for attr in node.attr.values():
        names += [attr.func.name, *(function.name for function in attr.list.func)]
    return [name for name in names if name]


def _downstream(nodes: Iterable[Any], sources: Collection[str]) -> list[tuple[Any, frozenset[int]]]:
    """The nodes that `sources` reach, each with the inputs by which they do."""
    consumers: dict[str, list[Any]] = {}
    for node in nodes:
        for name in node.input:
            consumers.setdefault(name.partition(":")[0], []).append(node)
    reached, pending = {}, list(sources)
    while pending:
        for node in consumers.pop(pending.pop(), ()):
            pending.append(node.name)
            reached[node.name] = node
    names = {*sources, *reached}
    return [
        (node, frozenset(i for i, name in enumerate(node.input) if name.partition(":")[0] in names))
        for node in reached.values()
    ]
