"""Loading and unloading other models, under the same rules as a client's requests to do so."""

from handrail.core.events import Readiness
from handrail.core.upstream import IsModelReady, LoadModel, UnloadModel
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._host import Stage, front_for, wait_for_answer
from triton_python_backend_utils._text import as_text

_STAGES = (Stage.LOADING, Stage.SERVING)


def load_model(
    model_name: str | bytes, config: str | bytes = "", files: dict[str, bytes] | None = None
) -> None:
    if files:
        raise TritonModelException(
            "Handrail does not support uploading a model's files (load_model's files)."
        )
    question = LoadModel(as_text(model_name, "model_name"), as_text(config, "config") or None)
    wait_for_answer(front_for("load_model()", *_STAGES), question)


def unload_model(model_name: str | bytes, unload_dependents: bool = False) -> None:
    question = UnloadModel(as_text(model_name, "model_name"), bool(unload_dependents))
    wait_for_answer(front_for("unload_model()", *_STAGES), question)


def is_model_ready(model_name: str | bytes, model_version: str | bytes = "") -> bool:
    version = as_text(model_version, "model_version")
    if version and not version.isdecimal():
        raise TritonModelException(f"A model's version is a number, not {version!r}.")
    question = IsModelReady(as_text(model_name, "model_name"), int(version) if version else None)
    return wait_for_answer(front_for("is_model_ready()", *_STAGES), question) == Readiness(True)
