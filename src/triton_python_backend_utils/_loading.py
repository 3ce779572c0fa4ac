"""Loading and unloading other models, under the same rules as a client's requests to do so."""

from handrail.core.events import Readiness
from handrail.core.upstream import IsModelReady, LoadModel, UnloadModel
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._host import Stage, front_for, wait_for_answer

_STAGES = (Stage.LOADING, Stage.SERVING)


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    if files:
        raise TritonModelException(
            "Handrail does not support uploading a model's files (load_model's files)."
        )
    _check_text(model_name=model_name, config=config)
    wait_for_answer(front_for("load_model()", *_STAGES), LoadModel(model_name, config or None))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _check_text(model_name=model_name)
    wait_for_answer(front_for("unload_model()", *_STAGES), UnloadModel(model_name, bool(unload_dependents)))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    _check_text(model_name=model_name, model_version=model_version)
    if model_version and not model_version.isdecimal():
        raise TritonModelException(f"A model's version is a number, not {model_version!r}.")
    question = IsModelReady(model_name, int(model_version) if model_version else None)
    return wait_for_answer(front_for("is_model_ready()", *_STAGES), question) == Readiness(True)


def _check_text(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a str, not {type(value).__name__}.")
