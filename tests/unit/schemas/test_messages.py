from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from tritonclient.grpc import model_config_pb2

from handrail import schemas
from handrail.schemas.messages import message_class


def layout(message):
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.has_presence,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and layout(field.message_type),
        )
        for field in message.fields
    }


def test_the_config_schema_agrees_with_tritonclients_and_loads_beside_it():
    assert layout(message_class("ModelConfig").DESCRIPTOR) == layout(model_config_pb2.ModelConfig.DESCRIPTOR)


def test_the_compiled_schema_is_up_to_date(tmp_path):
    folder, fresh = Path(schemas.__file__).parent, tmp_path / "fresh"
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={fresh}", "model_config.proto"]) == 0
    packaged = (folder / "model_config.binpb").read_bytes()
    assert FileDescriptorSet.FromString(packaged) == FileDescriptorSet.FromString(fresh.read_bytes())
