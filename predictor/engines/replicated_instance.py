"""A graph in a session on each of several devices, answering as one.

Each replica is a graph and a session of its own, so no tensor is renamed and no key can collide.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError
from predictor.engines.calls import Call
from predictor.engines.instance import GraphInstance
from predictor.engines.replicas import Replicas
from predictor.engines.session_instance import SessionInstance
from predictor.models.graphs.graph import ModelGraph, all_nodes, import_graph


def placed(graph: ModelGraph, device: str) -> ModelGraph:
    graph_def = graph.graph.as_graph_def()
    for node in all_nodes(graph_def):
        node.ClearField("device")
    return dataclasses.replace(graph, graph=import_graph(graph_def, device))


class ReplicatedInstance(GraphInstance):
    def __init__(self, replicas: Sequence[SessionInstance], report_oom: bool = False) -> None:
        super().__init__(replicas[0].graph, report_oom)
        self.replicas = Replicas(replicas)

    def restore(self, prefix: str | None) -> None:
        if prefix is None and self.graph.weights:
            raise BadInputError("replicas need a checkpoint: each would draw other random weights")
        self.replicas.each(lambda replica: replica.restore(prefix))
        self.checkpoint = prefix

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        with self.replicas.least_busy() as replica:
            return replica.call(call, values, run_metadata)

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        self.replicas.each(lambda replica: replica.warm(call, values))

    def close(self) -> None:
        self.replicas.each(lambda replica: replica.close())
