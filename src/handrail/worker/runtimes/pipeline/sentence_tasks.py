"""Embeddings, similarity and ranking, by sentence-transformers."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
from torch.nn.functional import normalize

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings
from handrail.core.model import EMBEDDING_TASKS
from handrail.core.requests import EmbeddingRequest
from handrail.worker.runtimes.generate.loaded_weights import unmap_weights
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.queries import (
    Count,
    Options,
    Query,
    Task,
    Word,
    convert,
    one_or_all,
    read_texts,
)
from handrail.worker.runtimes.pipeline.text_tasks import VECTOR_OPTIONS, check_fit


def load_sentence_model(checkpoint: Checkpoint) -> Any:
    encoders = _encoder_folders(checkpoint.folder)
    for folder in encoders:
        checkpoint.check_files(folder)
    library: Any = sentence_transformers
    model = (library.SentenceTransformer if checkpoint.task in EMBEDDING_TASKS else library.CrossEncoder)(
        str(checkpoint.folder),
        device=str(checkpoint.device),
        trust_remote_code=checkpoint.trusts_code,
        local_files_only=not checkpoint.trusts_code,  # remote code may live in another repository
        model_kwargs=checkpoint.model_options(),
    )
    if not set(model.modalities) <= {"text", "message"}:  # it would take a text for a URL, and fetch it
        message = "This sentence-transformers model reads more than text; serve it with a handler.py."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    if encoders:
        _check_trained(checkpoint, model.transformers_model, encoders[0])
    unmap_weights(model)
    return model


def shorten_context(model: Any, max_tokens: int | None) -> bool:
    """Whether that is less than the model reads. A static embedding has no context."""
    if max_tokens is None or not callable(model.tokenizer) or max_tokens >= model.max_seq_length:
        return False
    model.max_seq_length = max_tokens
    return True


def embed(model: Any, request: EmbeddingRequest) -> Embeddings:
    texts = read_texts(list(request.texts), "input")
    counts = _count_tokens(model, texts, None)
    check_fit(max(counts), model.max_seq_length)
    vectors = _encode(model, texts, {"dimensions": request.dimensions})
    return Embeddings(vectors.numpy().astype("<f4").tobytes(), vectors.shape[1], sum(counts))


def _encoder_folders(folder: Path) -> list[Path]:
    if not (file := folder / "modules.json").exists():
        return [folder]
    return [
        folder / one["path"] for one in json.loads(file.read_bytes()) if one["type"].endswith(".Transformer")
    ]


def _check_trained(checkpoint: Checkpoint, model: Any, folder: Path) -> None:
    """The library keeps no report of its load, so this repeats it, in the stored type to copy nothing."""
    options = {**checkpoint.model_options(), "dtype": "auto", "output_loading_info": True}
    _, report = type(model).from_pretrained(folder, config=deepcopy(model.config), **options)
    checkpoint.check_trained(model, report)


def _count_tokens(model: Any, texts: list[str], prompt_name: str | None) -> list[int]:
    prompt = model.prompts.get(prompt_name or model.default_prompt_name) or ""
    if not callable(model.tokenizer):  # a static embedding has the bare one of the tokenizers library
        return [len(model.tokenizer.encode(prompt + text, add_special_tokens=False)) for text in texts]
    return list(map(len, model.tokenizer([prompt + text for text in texts], verbose=False)["input_ids"]))


def _encode(model: Any, texts: list[str], options: Options) -> torch.Tensor:
    """[texts, dimensions]"""
    if (name := options.get("prompt_name")) and name not in model.prompts:
        raise HandrailError(
            f"The model has no prompt '{name}'. Prompts: {', '.join(model.prompts) or 'none'}."
        )
    if options.get("truncate") is False:
        check_fit(max(_count_tokens(model, texts, name)), model.max_seq_length)
    if callable(model.tokenizer):
        model.tokenizer.truncation_side = options.get("truncation_direction", "right").lower()
    vectors: torch.Tensor = model.encode(
        texts, prompt_name=name, convert_to_tensor=True, show_progress_bar=False
    )
    vectors = vectors.float().cpu()
    is_unit = type(model[-1]).__name__ == "Normalize"
    if is_unit and options.get("normalize") is False:
        raise HandrailError("This model always normalises, so 'normalize' cannot be false.")
    if (width := options.get("dimensions") or vectors.shape[1]) > vectors.shape[1]:
        raise HandrailError(f"'dimensions' is {width}, and the model's vectors have {vectors.shape[1]}.")
    rescales = width < vectors.shape[1] if is_unit else options.get("normalize")
    return normalize(vectors[:, :width], dim=1) if rescales else vectors[:, :width]


def _embed_or_compare(model: Any, query: Query) -> Any:
    inputs = query.inputs
    if not isinstance(inputs, dict):
        return one_or_all(inputs, list(_encode(model, read_texts(inputs), query.options).numpy()))
    if inputs.keys() != {"source_sentence", "sentences"}:
        raise HandrailError("'inputs' must be texts, or an object with 'source_sentence' and 'sentences'.")
    source = read_texts(inputs["source_sentence"], "source_sentence", most=1)
    vectors = _encode(model, source + read_texts(inputs["sentences"], "sentences"), query.options)
    return torch.cosine_similarity(vectors[:1], vectors[1:]).tolist()


def _rank(model: Any, query: Query) -> Any:
    options = query.options
    if "query" not in options and "return_documents" not in options:
        pairs = convert(query.inputs, list[Any], "inputs")
        is_single = bool(pairs) and isinstance(pairs[0], str)
        pairs = convert([pairs] if is_single else pairs, list[tuple[str, str]], "inputs")
        scores = _score(model, pairs, options)
        return {"scores": scores[0] if is_single else scores}
    question, texts = read_texts(options.get("query"), "query")[0], read_texts(query.inputs, "texts")
    scores = _score(model, [(question, text) for text in texts], options)
    if isinstance(scores[0], list):
        raise HandrailError("This model gives a pair several scores, so it cannot rank; send pairs.")
    return [
        {"index": i, "score": scores[i], **({"text": texts[i]} if options.get("return_documents") else {})}
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])
    ]


def _score(model: Any, pairs: list[tuple[str, str]], options: Options) -> Any:
    read_texts([first + second for first, second in pairs])
    if options.get("truncate") is False:
        check_fit(max(map(len, model.tokenizer(pairs, verbose=False)["input_ids"])), model.max_seq_length)
    return model.predict(pairs, show_progress_bar=False).tolist()


_EMBEDDING = Task(_embed_or_compare, {**VECTOR_OPTIONS, "prompt_name": Word, "dimensions": Count})
TASKS = {
    **dict.fromkeys(EMBEDDING_TASKS, _EMBEDDING),
    "text-ranking": Task(
        _rank, {"query": str, "return_documents": bool, "truncate": bool}, ("texts", "sentences")
    ),
}
