"""What the commands say about their models. It goes to standard error, to keep answers apart."""

import json
import shlex
import sys
from urllib.parse import quote

from handrail.core.logs import defuse
from handrail.core.model import Catalog, Model, ModelKind, ModelState

_FILE_BY_TASK = {
    **dict.fromkeys(("audio-classification", "automatic-speech-recognition"), "sound.wav"),
    **dict.fromkeys(("depth-estimation", "image-classification", "image-feature-extraction"), "picture.jpg"),
    **dict.fromkeys(("image-segmentation", "image-to-text", "object-detection"), "picture.jpg"),
    "video-classification": "clip.mp4",
}
_SENTENCE = {"inputs": "I love Paris."}
_BODY_BY_TASK: dict[str, object] = {
    **dict.fromkeys(("feature-extraction", "sentence-embeddings", "sentence-similarity"), _SENTENCE),
    **dict.fromkeys(("text-classification", "token-classification"), _SENTENCE),
    "text-ranking": {"inputs": {"query": "France", "texts": ["Rome", "Paris"]}},
    "zero-shot-classification": {**_SENTENCE, "parameters": {"candidate_labels": ["travel", "sport"]}},
}


def show_loading(catalog: Catalog, url: str) -> None:
    names = ", ".join(dict.fromkeys(model.info.name for model in catalog))
    probe = f"{url}/health answers 200" if _is_http(url) else f"{url} reports ready"
    say(f"Loading {names or 'no model'}; {probe} when that is done.")


def show_models(catalog: Catalog) -> None:
    for model in _loaded(catalog):
        facts = ["ensemble" if model.info.is_ensemble else model.info.kind.value]
        facts += [f"{name}: {value}" for name, value in model.details.items()]
        facts += [f"adapters: {', '.join(model.info.adapters)}"] if model.info.adapters else []
        say(f"{model.info.name} ({'; '.join(facts)})")


def show_ready(catalog: Catalog, url: str) -> None:
    show_models(catalog)
    if not _is_http(url):
        say(f"Ready at {url}.")
    elif models := _loaded(catalog):
        say(f"Ready at {url}. Try:\n\n  {_example(models[0], url)}\n")
    else:
        say(f"Ready at {url}. No model is loaded; try:\n\n  curl -X POST {url}/v2/repository/index\n")


def _loaded(catalog: Catalog) -> list[Model]:
    return [model for model in catalog if model.state is not ModelState.FAILED]


def _is_http(url: str) -> bool:
    return url.startswith("http")


def _example(model: Model, url: str) -> str:
    match model.info.kind:
        case ModelKind.HANDLER if model.info.task:
            return _pipeline_example(model.info.task, f"{url}/")
        case ModelKind.HANDLER:
            return _post(f"{url}/", {"inputs": "Hello"})
        case ModelKind.TRITON:
            return shlex.join(["curl", f"{url}/v2/models/{quote(model.info.name)}"])
        case ModelKind.ENGINE:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            return _post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 64})


def _pipeline_example(task: str, url: str) -> str:
    if file := _FILE_BY_TASK.get(task):
        return shlex.join(["curl", url, "--data-binary", f"@{file}"])
    if body := _BODY_BY_TASK.get(task):
        return _post(url, body)
    return f"docs/pipelines.md gives the request for {task}."


def _post(url: str, body: object) -> str:
    return shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(body)])


def say(text: str) -> None:
    print(defuse(text), file=sys.stderr, flush=True)
