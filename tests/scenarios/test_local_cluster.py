"""What `--ray local` leaves behind."""

import json
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.servers import has_ended, serve, wait_until, write_files

HANDLER = """
    import os

    class EndpointHandler:
        def __init__(self, path): ...

        def __call__(self, data):
            return {"pid": os.getpid(), "variables": dict(os.environ)}
"""


def is_agent(process):
    with suppress(psutil.NoSuchProcess, IndexError):
        return process.cmdline()[0] in ("ray::DashboardAgent", "ray::RuntimeEnvAgent")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_local_cluster_ends_with_its_command_and_keeps_to_its_folder(tmp_path, ending):
    folder, home = write_files(tmp_path / "app", {"handler.py": HANDLER}), tmp_path / "home"
    home.mkdir()
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as short:  # for the paths of Ray's sockets
        variables = {"HOME": str(home), "TMPDIR": short, "HANDRAIL_API_KEY": "open-sesame"}
        with serve(folder, "--ray", "local", "--log-format", "json", env=variables) as server:
            reply = server.client.post(
                "/", json={"inputs": ""}, headers={"authorization": "Bearer open-sesame"}
            )
            assert reply.json()["variables"]["HOME"] == str(home)
            assert "open-sesame" not in reply.text
            logs = [path for path in Path(short).glob("**/logs/**/*") if path.is_file()]
            assert logs
            assert [path for path in logs if b"open-sesame" in path.read_bytes()] == []
            assert all(json.loads(line) for line in server.log.split("\n")[:-1])
            assert psutil.Process(reply.json()["pid"]).nice() == psutil.Process().nice()
            started = psutil.Process(server.process.pid).children(recursive=True)
            if ending == signal.SIGKILL:  # these take a minute to end themselves
                started = [one for one in started if not is_agent(one)]
            assert reply.json()["pid"] in [one.pid for one in started]
            server.process.send_signal(ending)
            server.process.wait(120)
        wait_until(lambda: all(has_ended(one.pid) for one in started), 120)
        left = [path.name.partition("-")[0] for path in Path(short).iterdir()]
    assert left == ([] if ending == signal.SIGTERM else ["handrail"])
    assert list(home.iterdir()) == []
