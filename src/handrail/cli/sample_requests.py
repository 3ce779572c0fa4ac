"""The request that `serve` suggests, as a command for a shell."""

import json
import math
import shlex
from urllib.parse import quote

from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, Model, ModelInfo, ModelKind, ModelState
from handrail.core.signature import Signature
from handrail.core.tensors import BINARY_ONLY
from handrail.settings.declarations.server import KEY_VARIABLE

_FILE_BY_TASK = {
    **dict.fromkeys(("audio-classification", "automatic-speech-recognition"), "sound.wav"),
    **dict.fromkeys(("depth-estimation", "image-classification", "image-feature-extraction"), "picture.jpg"),
    **dict.fromkeys(("image-segmentation", "image-to-text", "object-detection"), "picture.jpg"),
    "video-classification": "clip.mp4",
}
_MOST_ELEMENTS = 32  # of a request's tensors, to keep it to a few lines
_SENTENCE = {"inputs": "I love Paris."}
_BODY_BY_TASK: dict[str, object] = {
    "": {"inputs": "Hello"},  # a handler
    **dict.fromkeys(("feature-extraction", "sentence-embeddings", "sentence-similarity"), _SENTENCE),
    **dict.fromkeys(("text-classification", "token-classification"), _SENTENCE),
    **dict.fromkeys(("summarization", "translation"), _SENTENCE),
    "question-answering": {"inputs": {"question": "What do I love?", "context": "I love Paris."}},
    "text-ranking": {"inputs": {"query": "France", "texts": ["Rome", "Paris"]}},
    "zero-shot-classification": {**_SENTENCE, "parameters": {"candidate_labels": ["travel", "sport"]}},
}


def sample_request(catalog: Catalog, url: str, key_count: int) -> str:
    """It names the key's variable, as a key must stay out of the log."""
    model = _choose_model(catalog)
    path, *options = _request(model, catalog) if model else ("/v2/repository/index", "-X", "POST")
    # A certificate names the server as its clients know it, and seldom by this address.
    words = [shlex.join(["curl", *(["--insecure"] if url.startswith("https") else []), url + path])]
    if key_count:
        key = f"${KEY_VARIABLE}" if key_count == 1 else f"${{{KEY_VARIABLE}%% *}}"
        words.append(f'-H "Authorization: Bearer {key}"')
    return " ".join([*words, *map(shlex.quote, options)])


def _choose_model(catalog: Catalog) -> Model | None:
    """The first that loaded, at its highest version. An ensemble comes before its members."""
    from handrail.app.background import main_names  # too slow to import for help

    names = [*main_names(catalog), *(model.info.name for model in catalog)]
    return next((model for model in map(catalog.find, names) if model.state is not ModelState.FAILED), None)


def _request(model: Model, catalog: Catalog) -> tuple[str, ...]:
    """A path, and curl's options."""
    info, name = model.info, quote(model.info.name)
    base = "" if info.name == catalog.first().info.name else f"/models/{name}"
    if info.kind is ModelKind.TRITON:
        body = _inference(info)
        return _post(f"/v2/models/{name}/infer", body) if body else (f"/v2/models/{name}",)
    if info.kind is ModelKind.ENGINE and "chat" in model.details:
        return _post("/v1/completions", {"prompt": "The capital of France is", "max_tokens": 16})
    if info.kind is ModelKind.ENGINE:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        return _post("/v1/chat/completions", {"messages": messages, "max_tokens": 64})
    if file := _FILE_BY_TASK.get(info.task):
        return f"{base}/", "--data-binary", f"@{file}"
    return _post(f"{base}/", _BODY_BY_TASK[info.task]) if info.task in _BODY_BY_TASK else (f"{base}/info",)


def _inference(info: ModelInfo) -> dict[str, object] | None:
    """With the values that `bench` makes up. None if a short request in JSON cannot ask the model."""
    from handrail.bench.options import Workload
    from handrail.bench.tensors import SyntheticInputs, read_config

    if info.is_decoupled or not (info.config_json and info.signature and _suits_json(info.signature)):
        return None
    try:
        made_up = SyntheticInputs(read_config(json.loads(info.config_json)), Workload(), streams=False)
    except HandrailError:
        return None
    inputs = [
        {
            "name": one.name,
            "datatype": one.datatype,
            "shape": one.shape,
            "data": ["Hello" if one.value is None else one.value] * math.prod(one.shape),
        }
        for one in made_up.inputs
    ]
    parameters = made_up.parameters(0)
    return {"inputs": inputs, **({"parameters": parameters} if parameters else {})}


def _suits_json(signature: Signature) -> bool:
    inputs, outputs = signature.inputs.values(), signature.outputs.values()
    is_short = sum(abs(math.prod(spec.shape)) for spec in inputs) <= _MOST_ELEMENTS  # a free size is -1
    return is_short and not any(spec.datatype in BINARY_ONLY for spec in (*inputs, *outputs))


def _post(path: str, body: object) -> tuple[str, ...]:
    return path, "-H", "Content-Type: application/json", "-d", json.dumps(body)
