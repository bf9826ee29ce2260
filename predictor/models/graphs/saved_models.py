"""A SavedModel as a graph for a Session, with its signatures as subgraphs."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from heartbeat.errors import BadCheckpointError, BadInputError, excerpt
from predictor import files, lingvo_ops, tf_private
from predictor.checkpoints.layouts.saved_model import GRAPH_FILES
from predictor.checkpoints.restore import Weight, opened
from predictor.models.graphs.functions import CALLS
from predictor.models.graphs.graph import (
    VARIABLE_OPS,
    ModelGraph,
    Setup,
    all_nodes,
    import_graph,
    restored_weights,
    subgraph_of,
)

VariablePolicy = tf.saved_model.experimental.VariablePolicy

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


def variables_of(directory: str) -> str:
    return os.path.join(directory, "variables", "variables")


def policy_of(policy: Any) -> Any:
    try:
        return VariablePolicy.from_obj(policy)
    except ValueError as error:
        known = ", ".join(each.name.lower() for each in VariablePolicy if each.value)
        raise BadInputError(f"variable_policy is None or one of {known}, not {policy!r}") from error


def load(
    directory: str,
    device_type: str = "gpu",
    clear_device_placement: bool = False,
    variable_policy: Any = None,
    tags: Collection[str] = (),
) -> ModelGraph:
    """Variables go to the devices that they were saved with only if `variable_policy` says so."""
    keep_devices = policy_of(variable_policy) != VariablePolicy.NONE
    if keep_devices and clear_device_placement:
        raise BadInputError("clear_device_placement would undo variable_policy; pass only one")
    meta = _meta_graph(directory, device_type, tags)
    # The ops that read and assign a variable carry its device too.
    saved_devices = {node.device for node in meta.graph_def.node if node.op in VARIABLE_OPS} - {""}
    for node in all_nodes(meta.graph_def):
        if clear_device_placement or (node.device in saved_devices and not keep_devices):
            node.ClearField("device")
    _restore_into_the_variables_in_use(meta)
    _register_lingvo_ops_if_used(meta.graph_def)
    # TensorFlow prefers a GPU unasked, and asking would fail without soft placement.
    graph = import_graph(meta.graph_def, "/device:CPU:0" if device_type == "cpu" else "")

    subgraphs = {}
    for name, signature in sorted(meta.signature_def.items()):
        if not name.startswith("__saved_model_"):
            feeds, fetches = dict(_tensors(signature.inputs)), dict(_tensors(signature.outputs))
            subgraphs[name] = dataclasses.replace(
                subgraph_of(graph, name, feeds, fetches),
                method=signature.method_name,
                defaults=dict(getattr(signature, "defaults", {})),
            )
    if not subgraphs:
        raise BadInputError(f"{directory} has no signatures; save it with signatures=...")
    default = "serving_default"
    if default not in subgraphs:
        default = "default" if "default" in subgraphs else next(iter(subgraphs))

    setup = Setup(
        restore=meta.saver_def.restore_op_name,
        prefix_feed=meta.saver_def.filename_tensor_name,
        after_restore=_init_ops(meta),
        assets=dict(_assets(meta, directory)),
    )
    model = ModelGraph(graph, subgraphs, default, setup, {}, directory=directory)
    if not setup.restore:
        return model
    prefix = variables_of(directory)
    weights = restored_weights(graph, setup.restore) or _own_weights(directory)
    return dataclasses.replace(model, weights=weights, checkpoint=prefix)


def _register_lingvo_ops_if_used(graph_def: Any) -> None:
    """An op that TensorFlow does not know may be Lingvo's. If not, importing the graph names it."""
    functions = {function.signature.name for function in graph_def.library.function}
    kinds = {node.op for node in all_nodes(graph_def)} - functions
    if not all(map(tf_private.is_registered, kinds)) and lingvo_ops.is_installed():
        import lingvo.core.ops  # noqa: F401


def _meta_graph(directory: str, device_type: str, asked: Collection[str]) -> Any:
    saved = saved_model_pb2.SavedModel()
    binary, text = (os.path.join(directory, name) for name in GRAPH_FILES)
    try:
        if files.exists(binary):
            saved.ParseFromString(files.read_bytes(binary))
        else:
            text_format.Parse(files.read_bytes(text).decode("utf-8-sig"), saved)
    except (*files.FILE_ERRORS, message.Error, text_format.Error, UnicodeDecodeError) as error:
        cause = excerpt(files.reason(error))
        raise BadInputError(f"the SavedModel in {directory} is unreadable: {cause}") from error
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in saved.meta_graphs}
    # The default device type is "gpu" on any machine, so only "tpu" is a demand.
    usual = [{"serve", "tpu"}] if device_type == "tpu" else [{"serve"}, {"serve", "gpu"}]
    for tags in [asked] if asked else usual:
        if frozenset(tags) in by_tags:
            return by_tags[frozenset(tags)]
    if len(by_tags) == 1 and device_type != "tpu" and not asked:
        return saved.meta_graphs[0]
    wanted = ",".join(sorted(asked)) or f"for serving on {device_type}"
    found = "; ".join(",".join(sorted(tags)) for tags in by_tags) or "none"
    raise BadInputError(
        f"the SavedModel in {directory} has no graph tagged {wanted}; "
        f"its tags are: {excerpt(found)}"
    )


def _restore_into_the_variables_in_use(meta: Any) -> None:
    """`tf.saved_model.save` of a Keras 3 model restores into copies, which no signature reads.

    Each copy's initialiser reads its original, and so tells which that is.
    """
    nodes = {node.name: node for node in meta.graph_def.node}
    restore = nodes.get(meta.saver_def.restore_op_name.partition(":")[0])
    if restore is None or restore.op != "StatefulPartitionedCall":
        return
    path = meta.saver_def.filename_tensor_name.partition(":")[0]
    calls = (node for node in nodes.values() if node.op in CALLS and path not in node.input)
    in_use = {name for node in calls for name in node.input}
    for index, copy in enumerate(restore.input):
        read = nodes.get(f"{copy}/Initializer/ReadVariableOp")
        if read and copy not in in_use and read.input[0] not in restore.input:
            restore.input[index] = read.input[0]


def _tensors(infos: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Keys and tensor names. A sparse or ragged value has a key for each of its parts."""
    for key, info in infos.items():
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                yield f"{key}/{part}", getattr(info.coo_sparse, f"{part}_tensor_name")
        elif info.HasField("composite_tensor"):
            parts = enumerate(info.composite_tensor.components)
            yield from _tensors({f"{key}/{index}": part for index, part in parts})
        else:
            yield key, info.name


def _init_ops(meta: Any) -> tuple[str, ...]:
    if _INIT_SIGNATURE in meta.signature_def:
        return (meta.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name,)
    for collection in _INIT_COLLECTIONS:
        if collection in meta.collection_def:
            return tuple(meta.collection_def[collection].node_list.value)
    return ()


def _assets(meta: Any, directory: str) -> Iterator[tuple[str, str]]:
    assets = list(meta.asset_file_def)
    if not assets and "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        assets = [meta_graph_pb2.AssetFileDef.FromString(each.value) for each in packed]
    for asset in assets:
        yield asset.tensor_info.name, os.path.join(directory, "assets", asset.filename)


def _own_weights(directory: str) -> dict[str, Weight]:
    """TF 2 hides its restore ops in a function, so the model's own checkpoint is the pattern."""
    try:
        with opened(variables_of(directory), {}) as own:
            return {
                # Tables and the like have no fixed size.
                name: weight
                if name.endswith(_VARIABLE_SUFFIX)
                else Weight(tf.TensorShape(None), weight.dtype)
                for name, weight in own.stored.items()
            }
    except BadCheckpointError as error:
        raise BadInputError(f"the SavedModel in {directory} is incomplete: {error}") from error
