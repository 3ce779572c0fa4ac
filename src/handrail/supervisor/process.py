"""One worker process, from its start to its end."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from handrail.core.limits import QueueLimits
from handrail.core.specs import Acceleration, RuntimeSpec
from handrail.logs.child_output import LabelledOutput
from handrail.settings.options import ResidencyOptions
from handrail.supervisor.channel import Channel
from handrail.supervisor.memory import MemoryPool
from handrail.supervisor.parent_death import ParentDeathPipe
from handrail.supervisor.temporary import TMP, paths_to_keep
from handrail.targets.environments import python_for
from handrail.wire.frames import Load

_BOOT_SCRIPT = Path(__file__).parents[1] / "worker/boot.py"

_PrivateTmp = tuple[str, dict[str, str]]  # the folder that becomes /tmp, and the paths that stay visible


@dataclass(frozen=True, slots=True)
class WorkerOptions:
    name: str
    environment: dict[str, str] = field(default_factory=dict)  # added to the server's own
    aliases: dict[str, str] = field(default_factory=dict)
    print_to_stderr: bool = False  # for a command whose standard output is the answer
    compat: bool = False
    acceleration: Acceleration | None = None
    python: str | None = None  # None: that of the code's requirements.txt, or else the server's
    code_folder: Path | None = None
    has_private_tmp: bool = False
    clean_up_s: float = 0.0  # for the model's own clean-up, if that is more than every worker gets to stop
    queue: QueueLimits = field(default_factory=QueueLimits)
    residency: ResidencyOptions = field(default_factory=ResidencyOptions)
    memory: MemoryPool | None = None  # of the whole server; None: the model is on its own
    # These two read the user's code, on a thread: before each worker's load, and beside the model's first.
    check_load: Callable[[Load], Load] | None = None
    advise: Callable[[str, RuntimeSpec], None] | None = None


class WorkerProcess:
    def __init__(
        self, pid: int, status: asyncio.Task[int], channel: Channel, clean_up: Callable[[], None]
    ) -> None:
        self.send, self.flush = channel.send, channel.flush
        self.receive, self.read_frames = channel.receive, channel.read_frames
        self._pid = pid
        self._status = status
        self._channel = channel
        self._clean_up = clean_up
        self._killed = False

    @property
    def group_id(self) -> int | None:
        """Of its process and those that it started. None once they have been ended."""
        return None if self._killed else self._pid

    def kill(self) -> None:
        """End the worker and every process that it started."""
        if not self._killed:  # afterwards, the id may be given to another process
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    async def end(self, grace_s: float) -> str:
        """Wait that long for the worker to exit, then kill what is left of its group. Says how it ended."""
        try:
            exited, _ = await asyncio.wait([self._status], timeout=grace_s)
        finally:
            self.kill()
            self._channel.close()
        status = await asyncio.shield(self._status)
        await asyncio.to_thread(self._clean_up)
        if not exited:
            return "stopped serving without exiting"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


async def spawn_worker(options: WorkerOptions) -> WorkerProcess:
    variables = {**os.environ, **options.environment}
    python = await _choose_python(options, variables)
    private_tmp = _plan_private_tmp(options, python, variables) if options.has_private_tmp else None
    output = LabelledOutput(options.name, all_to_stderr=options.print_to_stderr)
    channel, death_pipe = Channel(), ParentDeathPipe()
    try:
        await channel.open()
        process = await asyncio.create_subprocess_exec(
            # -u: prints reach the log at once.
            *(python, "-u", _BOOT_SCRIPT, json.dumps(channel.worker_descriptors), json.dumps(private_tmp)),
            stdin=subprocess.DEVNULL,
            stdout=output.stdout,
            stderr=output.stderr,
            env=variables | ({"TMPDIR": str(TMP)} if private_tmp else {}),
            pass_fds=[*channel.worker_descriptors, death_pipe.worker_end],
            # A group of its own: Ctrl-C reaches only the front, and the worker's children die with it.
            start_new_session=True,
        )
    except BaseException:
        channel.close()
        death_pipe.close()
        _delete(private_tmp)
        raise
    finally:
        channel.close_worker_ends()
        output.start()
    death_pipe.tie(process.pid)

    def clean_up() -> None:
        death_pipe.close()
        output.drain()
        _delete(private_tmp)

    status = asyncio.create_task(_wait_for_exit(process, channel))
    return WorkerProcess(process.pid, status, channel, clean_up)


async def _choose_python(options: WorkerOptions, variables: dict[str, str]) -> str:
    """Also activates the environment in `variables`, for the programs that the user's code runs."""
    python = options.python or sys.executable
    if options.code_folder and not options.python:
        python = await python_for(options.code_folder / "requirements.txt", options.name, variables)
    if python != sys.executable:
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), variables.get("PATH", os.defpath)])
        variables.pop("VIRTUAL_ENV", None)
    return python


def _plan_private_tmp(options: WorkerOptions, python: str, variables: dict[str, str]) -> _PrivateTmp:
    kept = paths_to_keep([str(options.code_folder), *options.aliases.values()], python, variables)
    return tempfile.mkdtemp(prefix="handrail-", dir=TMP), kept


def _delete(private_tmp: _PrivateTmp | None) -> None:
    if private_tmp:
        shutil.rmtree(private_tmp[0], ignore_errors=True)


async def _wait_for_exit(process: asyncio.subprocess.Process, channel: Channel) -> int:
    status = await process.wait()
    channel.stop_reading()
    return status
