"""Instance groups on machines with and without GPUs, against a stand-in for the CUDA driver."""

import subprocess

import pytest

from handrail.core.errors import HandrailError
from handrail.triton.devices import Devices

# As many devices as CUDA_VISIBLE_DEVICES has one-digit entries. With none it fails, as the real driver does.
DRIVER = """
#include <stdlib.h>
#include <string.h>
static int visible(void) { return (strlen(getenv("CUDA_VISIBLE_DEVICES")) + 1) / 2; }
int cuInit(unsigned flags) { return visible() ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = visible(); return 0; }
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)

    def place(visible, kind, gpus=(), **options):
        devices = Devices({"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": visible}, **options)
        config = devices.place({"instance_group": [{"name": "net", "kind": kind, "gpus": list(gpus)}]})
        (group,) = config["instance_group"]
        return group["kind"], group["gpus"]

    return place


@pytest.mark.parametrize(
    ("visible", "kind", "gpus", "placed"),
    [
        ("", "KIND_AUTO", [], ("KIND_CPU", [])),
        ("3,5", "KIND_AUTO", [], ("KIND_GPU", [0, 1])),
        ("3,5", "KIND_AUTO", [2], ("KIND_CPU", [])),
        ("3,5", "KIND_GPU", [1], ("KIND_GPU", [1])),
        ("3,5", "KIND_CPU", [], ("KIND_CPU", [])),
        ("3,5", "KIND_MODEL", [], ("KIND_MODEL", [])),
    ],
)
def test_a_group_is_placed_on_what_is_visible(place, visible, kind, gpus, placed):
    assert place(visible, kind, gpus) == placed


def test_a_gpu_that_is_not_there_fails_the_load(place):
    with pytest.raises(HandrailError, match="no GPU is visible; --compat"):
        place("", "KIND_GPU")
    with pytest.raises(HandrailError, match="lists GPU 1, and the last one is 0"):
        place("3", "KIND_GPU", [1])


def test_compat_moves_a_gpu_group_to_the_cpu_and_says_so(place, caplog):
    assert place("", "KIND_GPU", [1], falls_back=True) == ("KIND_CPU", [])
    assert "runs the instance_group 'net' on the CPU" in caplog.text
