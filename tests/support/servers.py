"""Real `handrail` processes on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

HANDRAIL = str(Path(sys.executable).with_name("handrail"))
# Where Handrail is not installed, it is run from the checkout that PYTHONPATH names.
_COMMAND = [HANDRAIL] if Path(HANDRAIL).exists() else [sys.executable, "-P", "-m", "handrail"]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def has_ended(pid):
    """A zombie counts: in a container, there may be no process that reaps orphans."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_files(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def run_handrail(*arguments, env=None, timeout_s=300):
    return subprocess.run(
        [*_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        env={**os.environ, **(env or {})},
        check=False,
    )


class Server:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        announced = self.wait_for_log(
            r"(https?://\S+)/health|grpcs?://\S+", timeout_s=900
        )  # after any download
        self.url = announced[1] or announced[0]
        self.client = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    @property
    def grpc_address(self):
        return self._announced(r"gRPC is at (\S+)\.")

    @property
    def metrics_url(self):
        """Of the port for metrics alone, with its path."""
        return self._announced(r"Metrics are at (\S+)\.")

    def _announced(self, pattern):
        """None if that port is not open. The other ports are announced before the URL is."""
        match = re.search(pattern, self.log)
        return match and match[1]

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_for_log(self, pattern, timeout_s=300):
        def found():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, f"the server exited:\n{self.log}"
            return match

        return wait_until(found, timeout_s)

    def workers(self):
        return psutil.Process(self.process.pid).children()


def stop(process):
    """One that does not end when asked is killed, and fails the test."""
    process.terminate()
    try:
        process.wait(60)
    finally:
        process.kill()


@contextmanager
def serve(*arguments, wait=True, env=None, under=()):
    """Run `handrail serve` on a free port; unless `wait` is false, yield only once it is ready."""
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "log")
        with log_file.open("ab") as log:
            command = [*under, *_COMMAND, "serve", *map(str, arguments), "--port", "0"]
            process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        try:
            server = Server(process, log_file)
            with server.client:
                if wait:
                    server.wait_for_log("Ready at")
                yield server
        finally:
            try:
                stop(process)
            finally:
                print(log_file.read_text(errors="replace"))  # pytest shows it when the test fails
