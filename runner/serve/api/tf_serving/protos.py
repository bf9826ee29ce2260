"""Converts between TensorFlow Serving's protocol buffers and arrays.

`tf.make_ndarray` is not used: it allocates whatever a shape claims, and trusts the values to fit.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2
from tensorflow_serving.apis import get_model_metadata_pb2

from heartbeat.errors import excerpt
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from runner.serve.api.rpc import PIECE, array_of
from runner.serve.api.tf_serving.examples import ExamplesRequest, classes_of, with_context
from runner.serve.errors import Code, RequestError
from runner.serve.requests.signatures import (
    check_count,
    check_names,
    check_rank,
    check_strings,
    deduct_elements,
    deduct_feed,
)
from runner.serve.settings import Limits, ServeSettings

# The field that holds each type, and the NumPy type of that field's entries.
_FIELDS = {
    tf.float32: ("float_val", np.float32),
    tf.float64: ("double_val", np.float64),
    tf.int64: ("int64_val", np.int64),
    tf.uint32: ("uint32_val", np.uint32),
    tf.uint64: ("uint64_val", np.uint64),
    tf.bool: ("bool_val", np.bool_),
    tf.string: ("string_val", object),
    tf.complex64: ("scomplex_val", np.float32),
    tf.complex128: ("dcomplex_val", np.float64),
    tf.float16: ("half_val", np.uint16),
    tf.bfloat16: ("half_val", np.uint16),
    **{
        t: ("int_val", t.as_numpy_dtype) for t in (tf.int8, tf.int16, tf.int32, tf.uint8, tf.uint16)
    },
}
_BY_NUMBER = {t.as_datatype_enum: (np.dtype(t.as_numpy_dtype), *its) for t, its in _FIELDS.items()}
_BY_DTYPE = {dtype: (number, *its) for number, (dtype, *its) in _BY_NUMBER.items()}
_METHODS = {f"tensorflow/serving/{method}": method for method in ("classify", "regress")}


def is_carried(dtype: tf.DType) -> bool:
    return dtype in _FIELDS


class ProtoRequest(NamedTuple):
    signature_name: str
    tensors: Mapping[str, tuple[int, np.ndarray | RequestError]]
    """Each feed's DataType and values. An error in the values waits until the names are checked."""
    output_filter: Sequence[str]
    unknown_signature_code: Code = Code.FAILED_PRECONDITION
    method: str = "predict"

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        check_names(signature, self.tensors)
        feeds, limit = {}, settings.wire.limits.tensor_elements
        left = limit
        for name, (sent, value) in self.tensors.items():
            spec = signature.feeds[name]
            if sent != spec.dtype.as_datatype_enum:
                known = sent in types_pb2.DataType.values()
                given = types_pb2.DataType.Name(sent) if known else f"type {sent}"
                raise RequestError(f"feed '{name}' is {spec}, but was sent as {given}")
            if isinstance(value, RequestError):
                raise RequestError(str(value))
            left = deduct_feed(spec, value.shape, left, limit)
            feeds[name] = value
        return feeds

    def check(self, outputs: Tensors, signature: Signature) -> None:
        """A TensorProto holds whatever a served signature gives."""


def predict_request_of(request: Any, limits: Limits) -> ProtoRequest:
    """Parses a PredictRequest."""
    check_count(len(request.inputs), "feeds")
    check_count(len(request.output_filter), "outputs")
    tensors: dict[str, tuple[int, np.ndarray | RequestError]] = {}
    left, bytes_left, string_count = limits.tensor_elements, limits.request_bytes, 0
    for name, proto in request.inputs.items():
        try:
            shape = [dim.size for dim in proto.tensor_shape.dim[:64]]
            if proto.tensor_shape.unknown_rank or min(shape, default=0) < 0:
                raise RequestError(f"feed '{name}' must be sent with a fully known shape")
            check_rank(name, shape)
            left = deduct_elements(name, shape, left, limits.tensor_elements)
            if strings := proto.string_val:
                check_strings(string_count := string_count + math.prod(shape), limits)
                # The last value stands for all that are left out, and the model gets copies.
                bytes_left -= len(strings[-1]) * max(math.prod(shape) - len(strings), 0)
                if bytes_left < 0:
                    raise RequestError(
                        f"feed '{name}' expands to over {limits.request_bytes} bytes "
                        "(--max_request_bytes)"
                    )
            tensors[name] = proto.dtype, _array(name, proto, math.prod(shape)).reshape(shape)
        except RequestError as error:
            tensors[name] = proto.dtype, error
    return ProtoRequest(request.model_spec.signature_name, tensors, request.output_filter[:])


def examples_of(given: Any, limits: Limits) -> np.ndarray:
    """The serialized examples of an Input message."""
    context, listed = b"", given.example_list
    if given.HasField("example_list_with_context"):
        listed = given.example_list_with_context
        context = listed.context.SerializeToString()
    check_strings(len(listed.examples), limits)
    return with_context([each.SerializeToString() for each in listed.examples], context, limits)


def tasks_of(request: Any, limits: Limits) -> list[ExamplesRequest]:
    """Parses a MultiInferenceRequest into one request for each task."""
    check_count(len(request.tasks), "tasks")
    specs = [task.model_spec for task in request.tasks]
    if len({spec.name for spec in specs}) != 1:
        raise RequestError("the request needs tasks, and they must all name one model")
    if len({spec.signature_name or DEFAULT_SIGNATURE for spec in specs}) < len(specs):
        raise RequestError("two tasks name the same signature")
    examples, inferences = examples_of(request.input, limits), []
    for task in request.tasks:
        if task.method_name not in _METHODS:
            raise RequestError(
                f"a task's method_name is '{excerpt(task.method_name, 60)}'; "
                f"use {' or '.join(_METHODS)}",
                Code.UNIMPLEMENTED,
            )
        method = _METHODS[task.method_name]
        inferences.append(ExamplesRequest(method, task.model_spec.signature_name, examples))
    return inferences


def fill_result(result: Any, outputs: Tensors) -> None:
    """Writes checked outputs into an empty RegressionResult or ClassificationResult."""
    if "outputs" in outputs:
        for value in outputs["outputs"].ravel().tolist():
            result.regressions.add(value=value)
        return
    for classes in classes_of(outputs):
        add = result.classifications.add().classes.add
        for label, score in classes:
            add(label=label.decode(errors="replace"), score=score)


def _array(name: str, proto: Any, count: int) -> np.ndarray:
    if proto.dtype not in _BY_NUMBER:
        raise RequestError(f"feed '{name}' is of a type that no request can carry")
    dtype, field, stored = _BY_NUMBER[proto.dtype]
    if content := proto.tensor_content:
        if dtype.kind == "O":
            raise RequestError(f"feed '{name}' must send its strings in string_val")
        if len(content) != count * dtype.itemsize:
            raise RequestError(
                f"feed '{name}' has {len(content)} bytes, but its shape needs "
                f"{count * dtype.itemsize}"
            )
        if dtype.kind == "b":
            return np.frombuffer(content, np.uint8) != 0
        return np.frombuffer(content, dtype)

    values = getattr(proto, field)
    per_element = 2 if dtype.kind == "c" else 1
    # TensorFlow reads no values as zeros, but a client that means that has used the wrong field.
    if len(values) > count * per_element or len(values) % per_element or (count and not values):
        raise RequestError(
            f"feed '{name}' has {len(values)} values in {field}, but its shape needs "
            f"{count * per_element}"
        )
    if field in ("int_val", "half_val"):
        wide = array_of(values, np.int32)
        array = wide.astype(stored)
        if not np.array_equal(array, wide):
            raise RequestError(f"feed '{name}' holds a number beyond the range of {dtype.name}")
    else:
        array = array_of(values, stored)
    if array.dtype != dtype:
        array = array.view(dtype)
    if len(array) < count:
        array = np.concatenate([array, np.repeat(array[-1:], count - len(array))])
    return array


def fill(proto: Any, name: str, value: np.ndarray, as_content: bool) -> None:
    """Writes an output into an empty TensorProto."""
    if value.dtype not in _BY_DTYPE:
        raise RequestError(f"output '{name}' is {value.dtype.name}", Code.UNIMPLEMENTED)
    proto.dtype, field, stored = _BY_DTYPE[value.dtype]
    shape = proto.tensor_shape
    shape.SetInParent()
    for size in value.shape:
        shape.dim.add(size=size)
    if as_content and value.dtype != object:
        proto.tensor_content = value.tobytes()
        return
    flat = value.ravel()
    flat = flat if flat.dtype == stored else flat.view(stored)
    for start in range(0, len(flat), PIECE):
        getattr(proto, field).extend(flat[start : start + PIECE].tolist())


def signature_map(signatures: Mapping[str, Signature]) -> Any:
    result = get_model_metadata_pb2.SignatureDefMap()
    for name, signature in signatures.items():
        definition = result.signature_def[name]
        definition.method_name = signature.method
        for key, proto in signature.defaults.items():
            definition.defaults[key].CopyFrom(proto)
        for infos, specs in (
            (definition.inputs, signature.feeds),
            (definition.outputs, signature.fetches),
        ):
            for alias, spec in specs.items():
                infos[alias].name = spec.name
                infos[alias].dtype = spec.dtype.as_datatype_enum
                infos[alias].tensor_shape.CopyFrom(tf.TensorShape(spec.shape).as_proto())
    return result
