"""Builds a transformers pipeline."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.pipelines import SUPPORTED_TASKS

from handrail.core.errors import HandrailError
from handrail.targets.tasks import without_languages
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.text_model import TextModel

_PARTS = ("tokenizer", "feature_extractor", "image_processor", "video_processor", "processor")
# Their heads have the same names and shapes, so either loads as the other with nothing missing.
_LOOKALIKES = {"SequenceClassification", "TokenClassification"}
_TEXT_MODELS = {
    "question-answering": "AutoModelForQuestionAnswering",
    **dict.fromkeys(("summarization", "translation"), "AutoModelForSeq2SeqLM"),
}


@dataclass(frozen=True, slots=True)
class Captioner:
    """The parts of the image-to-text pipeline, which transformers 5 lacks."""

    model: Any
    image_processor: Any
    tokenizer: Any


def load_transformers_pipeline(checkpoint: Checkpoint) -> Any:
    checkpoint.check_files(checkpoint.folder)
    library: Any = transformers
    folder, trust = str(checkpoint.folder), {"trust_remote_code": checkpoint.trusts_code}
    config = library.AutoConfig.from_pretrained(folder, **trust)
    if checkpoint.task == "image-to-text":
        return Captioner(
            _load_model(checkpoint, config, [library.AutoModelForImageTextToText]),
            library.AutoImageProcessor.from_pretrained(folder, **trust),
            library.AutoTokenizer.from_pretrained(folder, **trust),
        )
    if auto := _TEXT_MODELS.get(without_languages(checkpoint.task)):
        model = _load_model(checkpoint, config, [getattr(library, auto)])
        tokenizer = library.AutoTokenizer.from_pretrained(folder, **trust)
        if checkpoint.task == "question-answering" and not tokenizer.is_fast:
            raise HandrailError(
                f"{type(tokenizer).__name__} gives no offsets, which question-answering needs."
            )
        return TextModel(model, tokenizer, checkpoint.task)
    entry: Any = SUPPORTED_TASKS[checkpoint.task]
    classes = entry["pt"]
    if checkpoint.task == "decision" and not _saved_class(config).endswith("ForDecision"):
        classes = classes[1:]  # a chat model decides by its own logits, and has no head for it
    model = _load_model(checkpoint, config, classes)
    kind = pkgutil.resolve_name(entry["impl"])
    # True: the pipeline needs the part. None: it uses the part if the checkpoint has one.
    parts = {part: folder for part in _PARTS if getattr(kind, f"_load_{part}") is not False}
    return library.pipeline(checkpoint.task, model, config=folder, device=checkpoint.device, **parts, **trust)


def _load_model(checkpoint: Checkpoint, config: Any, classes: Any) -> Any:
    """Here and not by `pipeline()`, which does not say which weights it had to make up."""
    custom = getattr(config, "auto_map", {})
    saved = _saved_class(config)
    fitting = [auto for auto in classes if auto.__name__ in custom or type(config) in auto._model_mapping]
    if not fitting:
        raise HandrailError(f"A model of type '{config.model_type}' cannot do {checkpoint.task}.")
    auto = next((auto for auto in fitting if _gives(auto, config, saved)), fitting[0])
    model, report = auto.from_pretrained(
        checkpoint.folder,
        trust_remote_code=checkpoint.trusts_code,
        ignore_mismatched_sizes=True,  # they are reported below
        output_loading_info=True,
        **checkpoint.model_options(),
    )
    if {name.rpartition("For")[2] for name in (saved, type(model).__name__)} == _LOOKALIKES:
        raise HandrailError(f"This checkpoint was not trained for {checkpoint.task}: it is a {saved}.")
    checkpoint.check_trained(model, report)
    return model.to(checkpoint.device).eval()


def _saved_class(config: Any) -> str:
    return str((config.architectures or [""])[0])


def _gives(auto: Any, config: Any, class_name: str) -> bool:
    return bool(getattr(auto._model_mapping.get(type(config), None), "__name__", None) == class_name)
