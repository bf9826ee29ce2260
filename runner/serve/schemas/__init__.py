"""Protocol buffers that no installed package brings, or brings only with TensorFlow.

`make protos` generates the `_pb2` modules from the `.proto` files. A message's package is not sent
on the wire, so ours have packages of their own and cannot clash with a client library's.
"""
