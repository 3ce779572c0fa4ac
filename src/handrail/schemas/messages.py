"""Message classes, built from compiled descriptors.

They live in a pool of their own: `tritonclient.grpc` defines the same names in protobuf's default pool,
where a second definition is an error at import. After an edit to a .proto file, run this in its folder:

    python -m grpc_tools.protoc -I. -odescriptors.binpb model_config.proto inference.proto health.proto
"""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message


def message_class(name: str) -> type[Message]:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"inference.{name}"))


def service_descriptor(full_name: str) -> ServiceDescriptor:
    service: ServiceDescriptor = _pool().FindServiceByName(full_name)
    return service


def to_plain(message: Message) -> dict[str, Any]:
    """Triton's JSON form: every scalar, list and map is present, and a sub-message only when it is set.

    protobuf's own printer will not do, as it writes 64-bit integers as strings.
    """
    return {
        field.name: _plain_value(getattr(message, field.name), field.enum_type)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _plain_value(value: Any, enum: Any = None) -> Any:
    if isinstance(value, Message):
        return to_plain(value)
    if isinstance(value, Mapping):
        return {str(key): _plain_value(value[key]) for key in sorted(value)}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain_value(item, enum) for item in value]
    # The text format also takes an enum as a number, and that may be one with no name.
    return enum.values_by_number[value].name if enum and value in enum.values_by_number else value


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    compiled = files("handrail.schemas").joinpath("descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool
