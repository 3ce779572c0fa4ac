import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from tritonclient.grpc import model_config_pb2, service_pb2

from handrail import schemas
from handrail.schemas.messages import message_class, service_descriptor

REFUSED_METHODS = {"CudaSharedMemoryRegister", "TraceSetting", "LogSettings"}


def layout(message):
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.has_presence,
            field.containing_oneof and field.containing_oneof.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and layout(field.message_type),
        )
        for field in message.fields
    }


def methods(service):
    return {
        method.full_name: (
            (method.client_streaming, method.input_type.full_name, layout(method.input_type)),
            (method.server_streaming, method.output_type.full_name, layout(method.output_type)),
        )
        for method in service.methods
        if method.name not in REFUSED_METHODS
    }


def test_the_config_schema_agrees_with_tritonclients():
    assert layout(message_class("ModelConfig").DESCRIPTOR) == layout(model_config_pb2.ModelConfig.DESCRIPTOR)


def test_every_method_and_field_of_the_service_agrees_with_tritonclients():
    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert methods(service_descriptor(theirs.full_name)) == methods(theirs)


@pytest.mark.parametrize("step", [1, -1], ids=["handrail first", "tritonclient first"])
def test_tritonclient_imports_beside_handrail(step):
    imports = ["import handrail.protocols.grpc.service", "import tritonclient.grpc"]
    subprocess.run([sys.executable, "-c", "; ".join(imports[::step])], check=True)


def test_the_compiled_schemas_are_up_to_date(tmp_path):
    folder, fresh = Path(schemas.__file__).parent, tmp_path / "fresh"
    sources = ["model_config.proto", "inference.proto", "health.proto"]
    assert protoc.main(["protoc", f"-I{folder}", f"-o{fresh}", *sources]) == 0
    packaged = (folder / "descriptors.binpb").read_bytes()
    assert FileDescriptorSet.FromString(packaged) == FileDescriptorSet.FromString(fresh.read_bytes())
