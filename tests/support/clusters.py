"""A real Ray cluster of two nodes, on loopback, with no dashboard. The tests' process never joins it."""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.servers import wait_until

BIN = Path(sys.executable).parent

# The head is the cluster that `--ray local` starts.
_HEAD = """
import sys
from handrail.cluster.connection import connect
connect("local")
import ray
print("address", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""
# As Ray's own tests add a node. `ray start` does not join a cluster that is held to loopback.
_SECOND = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(node_manager_port=0, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
node = Node(RayParams(gcs_address=sys.argv[1], num_cpus=2, object_store_memory=2**29, **ports), head=False)
print("joined", flush=True)
sys.stdin.read()
"""


@dataclass
class Cluster:
    address: str
    variables: dict  # that a process needs to join it
    head: subprocess.Popen
    second: subprocess.Popen | None = None

    def processes(self):
        roots = [psutil.Process(node.pid) for node in (self.head, self.second) if node.poll() is None]
        return [*roots, *(child for root in roots for child in root.children(recursive=True))]


def kill_tree(process):
    """As if its machine had lost power."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for one in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


@contextmanager
def _node(command, log_file, variables):
    with (
        log_file.open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env={**os.environ, **variables}
        ) as process,
    ):
        try:
            yield process
        finally:
            kill_tree(process)
            print(log_file.read_text(errors="replace"))


def _await_line(process, log_file, beginning):
    def found():
        lines = log_file.read_text(errors="replace").splitlines()
        assert process.poll() is None, lines
        return next((line for line in lines if line.startswith(beginning)), None)

    return wait_until(found, 120)


@contextmanager
def two_nodes(hidden_from_second):
    """The variable NODE tells a model which of the two it is on."""
    # The paths of Ray's sockets have to be short, and pytest's are not.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as name, ExitStack() as nodes:
        folder = Path(name)
        variables = {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",  # or the tests beside these starve Ray's actors
            "RAY_health_check_period_ms": "1000",  # a dead node is noticed in 5 s, and not 15
            "RAY_SERVE_MULTIPLEXED_MODEL_ID_MATCHING_TIMEOUT_S": "120",  # however busy this machine is
            "RAY_TMPDIR": name,
            "TMPDIR": name,
            "XDG_CACHE_HOME": f"{name}/cache",
        }
        log = folder / "head.log"
        head = nodes.enter_context(_node([sys.executable, "-c", _HEAD], log, {**variables, "NODE": "head"}))
        cluster = Cluster(_await_line(head, log, "address ").split()[1], variables, head)
        start = [sys.executable, "-c", _SECOND, cluster.address]
        script = f"mount -t tmpfs none {shlex.quote(str(hidden_from_second))} && exec {shlex.join(start)}"
        log, command = folder / "second.log", ["unshare", "-Urm", "sh", "-c", script]
        cluster.second = nodes.enter_context(_node(command, log, {**variables, "NODE": "second"}))
        _await_line(cluster.second, log, "joined")
        yield cluster
