"""How this copy of Handrail was installed, and so how an extra is added to it."""

import json
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit


def install_command(extra: str) -> str:
    """From where this copy came. Handrail is on no index, where its name could be anybody's."""
    from importlib.metadata import PackageNotFoundError, distribution

    install = "pip install"
    with suppress(PackageNotFoundError, ValueError, KeyError):
        installed = distribution("handrail")
        # The pip on these users' PATH belongs to another environment.
        if Path(sys.prefix, "pipx_metadata.json").exists():
            install = "pipx runpip handrail install"
        elif (installed.read_text("INSTALLER") or "").strip() == "uv":
            install = f"uv pip install --python {shlex.quote(sys.prefix)}"
        origin = json.loads(installed.read_text("direct_url.json") or "")
        if version_control := origin.get("vcs_info"):
            url = f"{version_control['vcs']}+{origin['url']}@{version_control['commit_id']}"
            return f"{install} {shlex.quote(f'handrail[{extra}] @ {url}')}"
        if (url := urlsplit(origin["url"])).scheme == "file" and Path(path := unquote(url.path)).exists():
            editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
            return f"{install} {editable}{shlex.quote(f'{path}[{extra}]')}"
    return f"{install} '.[{extra}]', in a checkout of Handrail"
