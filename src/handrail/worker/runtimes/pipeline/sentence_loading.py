"""Builds a sentence-transformers model, and puts its encoder on the engine."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import sentence_transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import EMBEDDING_TASKS
from handrail.worker.runtimes.pipeline.call_threads import CallThreads
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.engines import LoadedPipeline, SharedEncoder, stay_on_transformers
from handrail.worker.runtimes.pipeline.sentence_models import PackedSentenceModel, SentenceModel


def load_sentence_model(checkpoint: Checkpoint, threads: CallThreads) -> LoadedPipeline:
    model = _build(checkpoint)
    reader = SentenceModel(model, embeds=checkpoint.task in EMBEDDING_TASKS)
    parts = model, reader.tokenizer, getattr(model.transformers_model, "config", None)
    try:
        shared = _exchange_encoder(reader, checkpoint)
    except HandrailError as refusal:
        return LoadedPipeline(reader, *parts, stay_on_transformers(model, checkpoint, refusal))
    packed = PackedSentenceModel(reader, shared.encoder, shared.steps)
    is_packed = packed.is_faithful()
    shared.start(threads)
    return LoadedPipeline(
        packed if is_packed else reader, *parts, shared.details, shared.steps.stop, is_packed
    )


def _exchange_encoder(reader: SentenceModel, checkpoint: Checkpoint) -> SharedEncoder:
    first = reader.model[0]
    original = first.model if type(first).__name__ == "Transformer" else None
    shared = SharedEncoder(original, checkpoint)
    first.model = shared.encoder.model
    try:
        reader.compute(reader.probes())  # its other modules may want more than the last hidden states
    except HandrailError:
        first.model = original
        raise
    return shared


def _build(checkpoint: Checkpoint) -> Any:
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
    if own := getattr(model[0], "processing_kwargs", {}).get("text", {}).get("max_length"):
        model.max_seq_length = own
    return model.eval()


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
