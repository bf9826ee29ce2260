"""python -m benchmarks.peers.triton_server SAVED_MODEL HTTP_PORT GRPC_PORT DELAY...

NVIDIA's Triton around a session callable, with dynamic batching. Each DELAY, in microseconds that
a batch may wait to fill, is a model named after it, so that the best can be picked.
"""

import sys

import tensorflow.compat.v1 as tf1
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def tensors(infos):
    return [
        Tensor(
            name=name,
            dtype=tf1.as_dtype(info.dtype).as_numpy_dtype,
            shape=tuple(dim.size for dim in info.tensor_shape.dim[1:]),
        )
        for name, info in infos
    ]


def main(saved_model, http_port, grpc_port, *delays):
    session = tf1.Session(graph=tf1.Graph())
    with session.graph.as_default():
        meta = tf1.saved_model.load(session, ["serve"], saved_model)
    signature = meta.signature_def["serving_default"]
    inputs, outputs = sorted(signature.inputs.items()), sorted(signature.outputs.items())
    call = session.make_callable([i.name for _, i in outputs], [i.name for _, i in inputs])

    @batch
    def infer(**feeds):
        results = call(*(feeds[name] for name, _ in inputs))
        return {name: result for (name, _), result in zip(outputs, results, strict=True)}

    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=int(http_port),
        grpc_address="127.0.0.1",
        grpc_port=int(grpc_port),
        allow_metrics=False,
    )
    with Triton(config=config) as triton:
        for delay in delays:
            batcher = DynamicBatcher(max_queue_delay_microseconds=int(delay))
            triton.bind(
                model_name=delay,
                infer_func=infer,
                inputs=tensors(inputs),
                outputs=tensors(outputs),
                config=ModelConfig(max_batch_size=64, batcher=batcher),
            )
        triton.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
