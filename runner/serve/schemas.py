"""Message classes for the protocols that no installed package brings, or only with TensorFlow."""

import types
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def messages(package: str, **schemas: str) -> Any:
    """A class for each schema, whose fields are written as in proto3 and parted by semicolons.

    They live in a pool of their own, so they cannot clash with a client library's.
    """
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3")
    for name, schema in schemas.items():
        message = file.message_type.add(name=name)
        for line in filter(str.strip, schema.split(";")):
            *repeated, kind, field_name, _, number = line.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            if kind in schemas:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return types.SimpleNamespace(**{name: classes[f"{package}.{name}"] for name in schemas})
