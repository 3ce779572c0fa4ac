"""A cached virtual environment for each requirements.txt, laid over the server's own packages.

pip sees the server's packages as installed, so it fetches only what is missing or of another version, and
it changes nothing outside the new environment. An environment counts only once its marker is written.
"""

import asyncio
import fcntl
import importlib.util
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.shortages import is_disk_full
from handrail.logs.child_output import LabelledOutput
from handrail.logs.lines import announce
from handrail.logs.progress import step
from handrail.system.caches import cache_folder
from handrail.targets.archives import unpack
from handrail.targets.requirements import describe_requirements

_LAYOUT_VERSION = "v1"
_MARKER = "complete"
_LOCK_POLL_S = 0.1
# Each is compiled for one version of torch, and transformers imports them unasked.
_TORCH_COMPANIONS = ("torchaudio", "torchvision")
_OLDEST_PYTHON = (3, 10)


async def python_for(requirements: Path, label: str, variables: Mapping[str, str]) -> str:
    """The interpreter of the file's environment, which is built if need be."""
    if not (requirements.exists() and (lines := describe_requirements(requirements))):
        return sys.executable
    inherited = sorted(path.name for folder in _server_folders() for path in Path(folder).glob("*-info"))
    key = sha256(repr((lines, sys.executable, sys.version, inherited)).encode()).hexdigest()[:24]
    folder = _cache_folder() / key
    with step(f"Installing the requirements of {label}"):
        await _make_once(folder, lambda lock: _Build(folder, requirements, label, variables, lock).run())
    return str(folder / "bin/python")


async def unpacked(archive: Path) -> Path:
    """The folder of an environment that was packed with tar, as conda-pack does it."""
    facts = archive.stat()
    key = sha256(repr((str(archive.resolve()), facts.st_size, facts.st_mtime_ns)).encode()).hexdigest()[:24]
    folder = _cache_folder() / f"packed-{key}"
    content = folder / "content"  # apart from the marker, which no file of the archive may pass for
    with step(f"Unpacking {archive.name}"):
        await _make_once(folder, lambda _: unpack(archive, content))
    return content


async def _make_once(folder: Path, make: Callable[[int], Awaitable[None]]) -> None:
    """`make` is given the lock's descriptor."""
    try:
        if not (folder / _MARKER).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                await _acquire(lock.fileno())
                if not (folder / _MARKER).exists():
                    await _make(folder, make(lock.fileno()))
    except OSError as error:
        if is_disk_full(error):
            raise _disk_full(f"the disk that holds {folder.parent}", "XDG_CACHE_HOME") from error
        cause = f"no environment can be made in {folder.parent} ({error.strerror})"
        raise HandrailError(f"{cause}; set XDG_CACHE_HOME to another folder.") from error


def _disk_full(disk: str, variable: str) -> HandrailError:
    message = f"{disk} is full. Free some space, or set {variable} to a folder elsewhere."
    return HandrailError(message, ErrorCode.INTERNAL)


async def _make(folder: Path, making: Awaitable[None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed server left
    try:
        await making
        (folder / _MARKER).touch()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def find_python(given: str, setting: str = "--python") -> str:
    """An interpreter, by path or by name, or the folder of an environment."""
    path = os.path.expanduser(given)  # noqa: PTH111 (pathlib raises on ~nobody)
    if not (found := shutil.which(f"{path}/bin/python") or shutil.which(path)):
        raise HandrailError(
            f"{setting} takes an interpreter or an environment's folder, and '{given}' is neither."
        )
    probe = "import sys; print('%d %d' % sys.version_info[:2])"
    try:
        answer = subprocess.run([found, "-c", probe], capture_output=True, timeout=60, check=True)
        major, minor = map(int, answer.stdout.split()[-2:])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise HandrailError(f"{setting} names '{given}', which does not run as a Python.") from error
    if (major, minor) < _OLDEST_PYTHON:
        raise HandrailError(f"{setting} names Python {major}.{minor}; a worker needs 3.10 or newer.")
    return str(Path(found).absolute())  # not resolved: the link is what makes it that environment's


@dataclass(frozen=True, slots=True)
class _Build:
    folder: Path
    requirements: Path
    label: str
    variables: Mapping[str, str]
    lock: int

    async def run(self) -> None:
        announce(f"Installing {self.requirements} into {self.folder}.")
        own_pip = [] if importlib.util.find_spec("pip") is None else ["--without-pip"]
        await self._call(sys.executable, "-P", "-m", "venv", *own_pip, str(self.folder))
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder)}))
        lines = (f"import site; site.addsitedir({folder!a})\n" for folder in _server_folders())
        (packages / "_server_packages.pth").write_text("".join(lines))
        self._add_pip_commands()
        await self._install("--requirement", str(self.requirements))
        await self._match_torch(packages)

    def _add_pip_commands(self) -> None:
        """Handlers run `pip install`, which would otherwise find the server's."""
        python = shlex.quote(str(self.folder / "bin/python"))
        for name in ("pip", "pip3"):
            (script := self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {python} -m pip "$@"\n')
            script.chmod(0o755)

    async def _match_torch(self, packages: Path) -> None:
        own = {package.name.lower(): package.version for package in distributions(path=[str(packages)])}
        inherited = [name for name in _TORCH_COMPANIONS if name not in own and importlib.util.find_spec(name)]
        if "torch" in own and inherited:
            await self._install("--requirement", str(self.requirements), f"torch=={own['torch']}", *inherited)

    async def _install(self, *arguments: str) -> None:
        options = ["--no-input", "--disable-pip-version-check", "--no-user", "--no-warn-script-location"]
        options.append("--progress-bar=off")
        await self._call(str(self.folder / "bin/python"), "-P", "-m", "pip", "install", *options, *arguments)

    async def _call(self, *command: str) -> None:
        output = LabelledOutput(self.label, all_to_stderr=True, noise="Requirement already satisfied")
        # These would send the packages to some other place than the environment.
        variables = {
            name: value for name, value in self.variables.items() if name not in ("PIP_TARGET", "PIP_PREFIX")
        }
        variables["PYTHONUTF8"] = "1"  # or pip reads requirements.txt in the locale's encoding
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=output.stdout,
                stderr=output.stderr,
                cwd=self.requirements.parent,
                env=variables,
                pass_fds=[self.lock],  # if we are killed, the next build waits until this one has stopped
                start_new_session=True,
            )
        finally:
            output.start()
        try:
            status = await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            announce(f"The install of {self.requirements} was stopped, and is undone.")
            raise
        await asyncio.to_thread(output.drain)
        if status and output.mentions_full_disk:
            disk = f"the disk that holds {self.folder.parent}, or that of pip's temporary files,"
            raise _disk_full(disk, "XDG_CACHE_HOME or TMPDIR")
        if status:
            raise HandrailError(
                f"installing {self.requirements} failed for the reason above. "
                "Mend that file, or name an environment that is ready with --python."
            )


def _server_folders() -> list[str]:
    folders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in folders + site.getsitepackages() if Path(folder).is_dir()]


def _cache_folder() -> Path:
    return cache_folder("environments") / _LAYOUT_VERSION


async def _acquire(lock: int) -> None:
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await asyncio.sleep(_LOCK_POLL_S)
