"""Joins a Ray cluster, or starts one. Ray reads its variables on import, so this module imports it late."""

import atexit
import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.settings.options import LOCAL

_CONNECT_TIMEOUT_S = 10
_LONGEST_TMP_BYTES = 16  # Ray's sockets lie 86 bytes below it, and a socket's path holds 103


def connect(address: str) -> dict[str, str]:
    """Until this process exits. Returns the variables that replicas need beyond those of their nodes."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
    if address == LOCAL:
        is_short = len(tempfile.gettempdirb()) <= _LONGEST_TMP_BYTES
        home = tempfile.mkdtemp(prefix="handrail-", dir=None if is_short else "/tmp")
        atexit.register(shutil.rmtree, home, ignore_errors=True)
        return _start(Path(home))
    _join(address)
    return {}


def _start(home: Path) -> dict[str, str]:
    """A cluster on loopback, with a token of its own.

    Even with usage reporting off, a head node asks the clouds' metadata addresses where it runs, unless its
    home folder holds a cluster's config. So Ray gets a home with an empty one, and replicas get the real one.
    """
    real_home, token = str(Path.home()), home / "token"
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    token.write_text(secrets.token_hex(32))
    if "RAY_AUTH_TOKEN" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    os.environ.setdefault("RAY_TMPDIR", str(home))  # or each run's logs would stay in /tmp/ray
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps every port on loopback
    os.environ["RAY_enable_worker_prestart"] = "0"  # noqa: SIM112 (an idle process for each core, of no use)
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, a busy machine starves the models
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(home)}
    try:
        _init(LOCAL, include_dashboard=False)
    finally:
        os.environ["HOME"] = real_home
    return {"HOME": real_home}


def _join(address: str) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:  # Ray itself would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
        except (OSError, UnicodeError) as error:
            message = f"No Ray cluster answers at {address}: {error}."
            raise HandrailError(message, ErrorCode.UNAVAILABLE) from error
    _init(address)


def _init(address: str, include_dashboard: bool | None = None) -> None:
    import ray

    try:
        ray.init(address, include_dashboard=include_dashboard, logging_level=logging.WARNING)
    except Exception as error:  # Ray raises plain ones too
        raise HandrailError(f"--ray {address} failed: {error}", ErrorCode.UNAVAILABLE) from error
