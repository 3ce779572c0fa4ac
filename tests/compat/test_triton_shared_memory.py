"""System shared memory, through tritonclient over HTTP and gRPC."""

import os
import queue
import uuid
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, serialize_byte_tensor, shared_memory

from handrail.core.errors import HandrailError
from handrail.protocols.kserve.regions import MAX_REGIONS, SharedRegions
from tests.support.servers import serve, write_files
from tests.support.triton_actors import DECOUPLED, actor

CONFIG = """
    input [{ name: "A" data_type: TYPE_INT32 dims: -1 }, { name: "B" data_type: TYPE_INT32 dims: -1 }]
    output [{ name: "SUM" data_type: TYPE_INT32 dims: -1 }, { name: "DIFF" data_type: TYPE_INT32 dims: -1 }]
"""
MODEL = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            a, b = (pb.get_input_tensor_by_name(requests[0], name).as_numpy() for name in "AB")
            return [pb.InferenceResponse([pb.Tensor("SUM", a + b), pb.Tensor("DIFF", a - b)])]
"""
RED, BLUE = ({"authorization": f"Bearer sk-{name}"} for name in ("red", "blue"))
COUNT = 2**15  # enough to be copied in a thread
SIZE, MAX_BODY_BYTES = 4 * COUNT, 2**20
A, B = numpy.arange(COUNT, dtype="int32"), numpy.full(COUNT, 3, "int32")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"add/config.pbtxt": CONFIG, "add/1/model.py": MODEL} | actor("talker", config=DECOUPLED)
    flags = ("--allow-client-shm=true", "--max-body-size", MAX_BODY_BYTES)
    repository = write_files(tmp_path_factory.mktemp("repository"), files)
    with serve(repository, *flags, env={"HANDRAIL_API_KEY": "sk-red sk-blue"}) as running:
        yield running


@pytest.fixture
def memory():
    key = f"/handrail-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("data", key, 2 * MAX_BODY_BYTES)
    path = Path("/dev/shm") / key[1:]
    yield SimpleNamespace(key=key, handle=handle, path=path)
    path.touch()  # a test may have unlinked it
    shared_memory.destroy_shared_memory_region(handle)


@pytest.fixture(params=["http", "grpc"])
def site(request, server, memory):
    """The region "data" starts 8 bytes into its object, and has A at its start."""
    module = getattr(tritonclient, request.param)
    address = server.grpc_address if request.param == "grpc" else server.url.removeprefix("http://")
    with closing(module.InferenceServerClient(address)) as client:
        shared_memory.set_shared_memory_region(memory.handle, [A], 8)
        client.register_system_shared_memory("data", memory.key, 2 * SIZE, 8, headers=RED)
        yield SimpleNamespace(module=module, client=client, add=partial(add, module, client))
        client.unregister_system_shared_memory(headers=RED)


def add(module, client, source=("data", SIZE), target=("data", SIZE, SIZE), headers=RED):
    """One input and one output are in shared memory, and the others travel as usual."""
    first, second = (module.InferInput(name, [COUNT], "INT32") for name in "AB")
    first.set_shared_memory(*source)
    second.set_data_from_numpy(B)
    outputs = [module.InferRequestedOutput(name) for name in ("SUM", "DIFF")]
    outputs[0].set_shared_memory(*target)
    return client.infer("add", [first, second], outputs=outputs, headers=dict(headers))  # it adds to them


def written_sum(memory):
    return shared_memory.get_contents_as_numpy(memory.handle, "int32", [COUNT], 8 + SIZE).copy()


def refuses(message):
    return pytest.raises(InferenceServerException, match=message)


def test_tensors_go_both_ways_and_both_ports_share_the_regions(server, site, memory):
    assert (site.add().as_numpy("DIFF") == A - B).all()
    assert (written_sum(memory) == A + B).all()
    status = server.client.get("/v2/systemsharedmemory/status", headers=RED).json()
    assert status == [{"name": "data", "key": memory.key, "offset": 8, "byte_size": 2 * SIZE}]
    assert memory.key in str(site.client.get_system_shared_memory_status("data", headers=RED))
    assert "system_shared_memory" in str(site.client.get_server_metadata(headers=RED))
    site.client.unregister_system_shared_memory("data", headers=RED)
    with refuses("Unable to find .*'data'"):
        site.add()


def test_offsets_and_sizes_are_checked(site, memory):
    register = partial(site.client.register_system_shared_memory, headers=RED)
    register("all", memory.key, 2 * MAX_BODY_BYTES)
    for call, message in (
        (partial(register, "data", memory.key, 8), "already in manager"),
        (partial(register, "more", memory.key, 2 * MAX_BODY_BYTES, 1), "has 2097152 bytes"),
        (partial(register, "more", f"{memory.key}-absent", 8), "No such file"),
        (partial(register, "more", f"/../shm{memory.key}", 8), "no other slash"),
        (partial(site.add, source=("data", SIZE, SIZE + 1)), f"at offset {SIZE + 1}"),
        (partial(site.add, target=("data", SIZE, SIZE + 1)), f"at offset {SIZE + 1}"),
        (partial(site.add, source=("data", SIZE, -1)), "shared_memory_offset"),
        (partial(site.add, source=("data", SIZE - 4)), str(SIZE - 4)),
        (partial(site.add, source=("all", MAX_BODY_BYTES + 1)), "--max-body-size"),
        (partial(site.add, target=("data", SIZE - 1, SIZE)), f"'SUM' has {SIZE} bytes"),
    ):
        with refuses(message):
            call()
    assert not written_sum(memory).any()


def test_a_client_may_unlink_or_shrink_its_object(site, memory):
    with memory.path.open("r+b") as file:
        memory.path.unlink()
        site.add()
        assert (written_sum(memory) == A + B).all()
        for size in (8 + SIZE, 8):  # without the output's place, and then the input's
            file.truncate(size)
            with refuses("has shrunk"):
                site.add()
            assert os.fstat(file.fileno()).st_size == size


def test_another_key_and_a_proxys_client_have_no_part_in_a_region(site, memory):
    for headers, in_use, in_registering in (
        (BLUE, "Unable to find", "another API key"),
        (RED | {"x-forwarded-for": "192.0.2.1"}, "loopback", "loopback"),
    ):
        assert "data" not in str(site.client.get_system_shared_memory_status(headers=headers))
        site.client.unregister_system_shared_memory(headers=headers)
        with refuses(in_use):
            site.add(headers=headers)
        with refuses(in_registering):
            site.client.register_system_shared_memory("mine", memory.key, 8, headers=headers)
    site.add()


@pytest.mark.parametrize("site", ["grpc"], indirect=True)
def test_a_stream_takes_text_and_never_overwrites_a_response(site, memory):
    text = b"[request.get_response_sender().send(say(n), FINAL * n) for n in (0, 1)] and None"
    action = serialize_byte_tensor(numpy.array([text], object))
    shared_memory.set_shared_memory_region(memory.handle, [action], 8)
    given = site.module.InferInput("ACT", [1], "BYTES").set_shared_memory("data", len(action.item()))
    wanted, answers = site.module.InferRequestedOutput("SEEN"), queue.Queue()
    wanted.set_shared_memory("data", 64, SIZE)
    site.client.start_stream(lambda result, error: answers.put(error or result), headers=RED)
    site.client.async_stream_infer("talker", [given], outputs=[wanted])
    first, second = answers.get(timeout=30), answers.get(timeout=30)
    assert first.get_output("SEEN").parameters["shared_memory_byte_size"].int64_param == 5
    assert "would overwrite" in str(second)
    assert shared_memory.get_contents_as_numpy(memory.handle, numpy.object_, [1], 8 + SIZE) == b"0"


def test_regions_are_local_plain_and_bounded_and_their_descriptors_are_closed(memory):
    regions, link = SharedRegions(is_allowed=True), memory.path.with_suffix(".link")
    for address in ("192.0.2.1", "::ffff:192.0.2.1", "unknown"):
        with pytest.raises(HandrailError, match="loopback"):
            regions.of_client(address, {}.get).register("data", memory.key, 0, 8)
    local = regions.of_client("::ffff:127.0.0.1", {}.get)
    with ExitStack() as cleanup:
        link.symlink_to(memory.path)
        cleanup.callback(link.unlink)
        with pytest.raises(HandrailError, match="symbolic links"):
            local.register("data", link.name, 0, 8)
        for prefix in ("sem.mp-", "torch_1_2_", "triton_python_backend_shm_region_"):
            (reserved := memory.path.with_name(prefix + memory.path.name)).write_bytes(bytes(8))
            cleanup.callback(reserved.unlink)
            with pytest.raises(HandrailError, match="a library's own"):
                local.register("data", f"//{reserved.name}", 0, 8)

    def count_descriptors():
        return sum(one.resolve() == memory.path for one in list(Path("/proc/self/fd").iterdir()))

    before = count_descriptors()
    for number in range(MAX_REGIONS):
        local.register(str(number), memory.key, 0, 8)
    with pytest.raises(HandrailError, match="unregister one first"):
        local.register("data", memory.key, 0, 8)
    assert count_descriptors() == before + MAX_REGIONS
    local.unregister("")
    assert count_descriptors() == before
