"""The request that `serve` suggests, as a command for a shell."""

import json
import shlex
from urllib.parse import quote

from handrail.cli.access_flags import KEY_VARIABLE
from handrail.core.model import Catalog, Model, ModelKind, ModelState

_FILE_BY_TASK = {
    **dict.fromkeys(("audio-classification", "automatic-speech-recognition"), "sound.wav"),
    **dict.fromkeys(("depth-estimation", "image-classification", "image-feature-extraction"), "picture.jpg"),
    **dict.fromkeys(("image-segmentation", "image-to-text", "object-detection"), "picture.jpg"),
    "video-classification": "clip.mp4",
}
_SENTENCE = {"inputs": "I love Paris."}
_BODY_BY_TASK: dict[str, object] = {
    "": {"inputs": "Hello"},  # a handler
    **dict.fromkeys(("feature-extraction", "sentence-embeddings", "sentence-similarity"), _SENTENCE),
    **dict.fromkeys(("text-classification", "token-classification"), _SENTENCE),
    "text-ranking": {"inputs": {"query": "France", "texts": ["Rome", "Paris"]}},
    "zero-shot-classification": {**_SENTENCE, "parameters": {"candidate_labels": ["travel", "sport"]}},
}


def sample_request(catalog: Catalog, url: str, key_count: int) -> str:
    """It names the key's variable, as a key must stay out of the log."""
    loaded = [model for model in catalog if model.state is not ModelState.FAILED]
    path, *options = _request(loaded[0], catalog) if loaded else ("/v2/repository/index", "-X", "POST")
    # A certificate names the server as its clients know it, and seldom by this address.
    words = [shlex.join(["curl", *(["--insecure"] if url.startswith("https") else []), url + path])]
    if key_count:
        key = f"${KEY_VARIABLE}" if key_count == 1 else f"${{{KEY_VARIABLE}%% *}}"
        words.append(f'-H "Authorization: Bearer {key}"')
    return " ".join([*words, *map(shlex.quote, options)])


def _request(model: Model, catalog: Catalog) -> tuple[str, ...]:
    """A path, and curl's options."""
    info, name = model.info, quote(model.info.name)
    base = "" if info.name == catalog.first().info.name else f"/models/{name}"
    if info.kind is ModelKind.TRITON:  # only its author knows which values it can take
        return (f"/v2/models/{name}",)
    if info.kind is ModelKind.ENGINE and "chat" in model.details:
        return _post("/v1/completions", {"prompt": "The capital of France is", "max_tokens": 16})
    if info.kind is ModelKind.ENGINE:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        return _post("/v1/chat/completions", {"messages": messages, "max_tokens": 64})
    if file := _FILE_BY_TASK.get(info.task):
        return f"{base}/", "--data-binary", f"@{file}"
    return _post(f"{base}/", _BODY_BY_TASK[info.task]) if info.task in _BODY_BY_TASK else (f"{base}/info",)


def _post(path: str, body: object) -> tuple[str, ...]:
    return path, "-H", "Content-Type: application/json", "-d", json.dumps(body)
