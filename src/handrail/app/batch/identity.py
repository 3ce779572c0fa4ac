"""What tells a job's model from another of the same name, as two runs' `checkpoint-500` are."""

import hashlib
from contextlib import suppress
from pathlib import Path

from handrail.app.targets import ResolvedTarget
from handrail.core.errors import HandrailError
from handrail.core.specs import EngineSpec, PipelineSpec
from handrail.targets.plan import ModelPlan
from handrail.targets.weight_files import WEIGHTS_NAMES, weight_files

# Training changes nearly all of some matrices, so samples show it; reading 16 GB would take a minute.
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def identify_model(resolved: ResolvedTarget) -> list[object]:
    """Users' code is left out, so that a job can go on after a fault in it is mended."""
    folders = dict(resolved.adapters)
    if isinstance(plan := resolved.found, ModelPlan):
        spec = plan.spec
        folders[""] = spec.folder if isinstance(spec, EngineSpec | PipelineSpec) else spec.model_folder
        if isinstance(spec, EngineSpec) and spec.default_adapter:
            folders["/"] = spec.default_adapter
    digests = {name: _digest_weights(Path(folder)) for name, folder in folders.items()}
    return [digests, resolved.target.settings.engine.weights.value]


def _digest_weights(folder: Path) -> str:
    digest = hashlib.sha256()
    for stem in WEIGHTS_NAMES:
        with suppress(HandrailError, OSError):  # it has none, or the load will say what is wrong
            for path in weight_files(folder, stem):
                size = path.stat().st_size
                with path.open("rb", buffering=0) as file:
                    for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                        file.seek(offset)
                        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
