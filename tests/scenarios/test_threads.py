"""How many threads a worker is told to use. torch reads the variable, and the kernels follow torch."""

import os
import shutil

import pytest

from tests.support.servers import serve, write_files

HANDLER = """
import os

class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        return {"threads": os.environ.get(data["inputs"] or "OMP_NUM_THREADS")}
"""


@pytest.mark.skipif(not shutil.which("taskset") or os.cpu_count() < 2, reason="needs taskset and two CPUs")
@pytest.mark.parametrize(("variables", "threads"), [({}, "1"), ({"OMP_NUM_THREADS": "3"}, "3")])
def test_threads_follow_affinity_unless_the_user_sets_them(tmp_path, monkeypatch, variables, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    folder = write_files(tmp_path, {"handler.py": HANDLER})
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    with serve(folder, env=variables, under=one_cpu) as server:
        assert server.client.post("/", json={"inputs": ""}).json() == {"threads": threads}


@pytest.mark.parametrize(
    ("flags", "spins"),
    [([], None), (["--accelerate"], "300"), (["--accelerate", "--env", "OMP_WAIT_POLICY=active"], None)],
)
def test_only_the_engines_threads_spin_briefly(tmp_path, monkeypatch, flags, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    with serve(write_files(tmp_path, {"handler.py": HANDLER}), *flags) as server:
        assert server.client.post("/", json={"inputs": "GOMP_SPINCOUNT"}).json() == {"threads": spins}
