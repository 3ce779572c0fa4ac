"""Asks the engine which path a checkpoint takes. It answers from a child process, as it needs torch."""

import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from handrail.core.specs import EngineSpec

_DRY_LOAD = "handrail.worker.runtimes.generate.dry_load"
_TIMEOUT_S = 180


@dataclass(frozen=True, slots=True)
class ServingPath:
    """One of the texts is set, or none if there was no answer."""

    layers: str = ""  # on the engine, in the words of the start-up summary
    why_not_engine: str = ""
    refusal: str = ""
    tries_pictures: bool = False  # the start does, with the processor, and may yet choose generate()


def ask_path(spec: EngineSpec, variables: Mapping[str, str]) -> ServingPath:
    adapters = [*spec.adapters.values(), *filter(None, [spec.default_adapter])]
    # -P: files in the working directory must not shadow modules.
    command = [sys.executable, "-P", "-m", _DRY_LOAD, spec.folder, *adapters]
    try:
        child = subprocess.run(
            command, env=variables or None, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return ServingPath()
    return ServingPath() if child.returncode else ServingPath(**json.loads(child.stdout.splitlines()[-1]))
