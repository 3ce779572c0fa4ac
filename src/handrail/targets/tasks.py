"""Works out which pipeline a checkpoint gets, from its files alone: the front never imports transformers."""

import difflib
import json
import re
from pathlib import Path
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError

_GENERATION = "text-generation"
_EMBEDDINGS = "sentence-embeddings"
_GENERATIVE = (_GENERATION, "any-to-any", "conversational", "image-text-to-text", "text2text-generation")
_DROPPED = ("image-to-image", "visual-question-answering")
# Never inferred: with no task, their models generate text.
_ONLY_BY_NAME = ("summarization", "translation")
_LANGUAGE_PAIR = re.compile(r"translation_([\w-]+?)_to_([\w-]+)")
_ALIASES = {
    "ner": "token-classification",
    "sentence-ranking": "text-ranking",
    "sentiment-analysis": "text-classification",
    "text-to-speech": "text-to-audio",
    "vqa": "visual-question-answering",
}

# A pattern for the name of a checkpoint's class, then the tasks that such a class can do: the first, unless
# the model card names another. The first pattern that matches decides.
_ARCHITECTURES = (
    (r"ForSequenceClassification$", "text-classification zero-shot-classification text-ranking"),
    (r"ForTokenClassification$", "token-classification"),
    (r"For(MaskedLM|PreTraining)$", f"fill-mask feature-extraction {_EMBEDDINGS} image-feature-extraction"),
    (r"^TapasForQuestionAnswering$", "table-question-answering"),
    (r"^LayoutLM.*ForQuestionAnswering$", "document-question-answering"),
    (r"^(Blip|Vilt)ForQuestionAnswering$", "visual-question-answering"),
    (r"ForQuestionAnswering(Simple)?$", "question-answering"),
    (r"ForImageClassification", "image-classification"),
    (r"^(Owl|.*GroundingDino|OmDet).*ForObjectDetection$", "zero-shot-object-detection"),
    (r"ForObjectDetection$", "object-detection"),
    (r"For\w*Segmentation$", "image-segmentation"),
    (r"ForDepthEstimation$", "depth-estimation"),
    (r"ForKeypointMatching$", "keypoint-matching"),
    (r"ForVideoClassification$", "video-classification"),
    (r"ForAudioClassification$", "audio-classification"),
    (r"ForDecision$", "decision"),
    (r"For(CTC|TDT|RNNT|SpeechToText)$", "automatic-speech-recognition"),
    (r"^(Whisper|Speech2Text|Moonshine)\w*Generation$|^SpeechEncoder", "automatic-speech-recognition"),
    (r"ForTextToSpeech$|^(Vits|Bark|Musicgen|Csm|DiaFor|FastSpeech2)", "text-to-audio"),
    (r"^(Blip2?|Pix2Struct)ForCond|^VisionEncoderDecoder", "image-to-text document-question-answering"),
    (r"^(CLIP|ChineseCLIP|AltCLIP|Siglip2?|Align)Model$", "zero-shot-image-classification"),
    (r"^ClapModel$", "zero-shot-audio-classification"),
    (r"^Sam\w*Model$", "mask-generation"),
    (
        r"ForCausalLM$|ForConditionalGeneration$|LMHeadModel$|^(EncoderDecoder|MarianMT)Model$",
        f"{_GENERATION} automatic-speech-recognition table-question-answering text-to-audio",
    ),
    (r"Model$", f"feature-extraction {_EMBEDDINGS} image-feature-extraction"),
)
_NAMED = {task for _, tasks in _ARCHITECTURES for task in tasks.split()}
_SERVED = sorted({*_NAMED, *_ONLY_BY_NAME, "sentence-similarity"} - {*_DROPPED, _GENERATION})

_CARD_HEADER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_CARD_TAG = re.compile(r"^pipeline_tag:[ \t]*[\"']?([\w-]+)", re.MULTILINE)


def choose_task(folder: Path, given: str | None) -> str | None:
    """The task of the checkpoint's pipeline. None: it generates, on the engine or its fallback."""
    task = _spell(given) if given else _infer(folder)
    if task in _GENERATIVE:
        return None
    if without_languages(task) in _SERVED:
        return task
    raise _refusal(task)


def languages_of(task: str) -> tuple[str, str] | None:
    """The source and the target of a task like translation_en_to_de."""
    pair = _LANGUAGE_PAIR.fullmatch(task)
    return pair and (pair[1], pair[2])


def without_languages(task: str) -> str:
    return "translation" if languages_of(task) else task


def _spell(task: str) -> str:
    return _ALIASES.get(task, task)


def _infer(folder: Path) -> str:
    if (folder / "model_index.json").is_file():
        return "text-to-image"
    if (folder / "modules.json").is_file():
        return _infer_sentence_task(folder)
    config, tag = _read_object(folder / "config.json"), _read_tag(folder)
    may_generate = tag in (*_ONLY_BY_NAME, "question-answering")  # chat models carry these tags too
    tasks = _tasks_of(config) or [tag if tag in _SERVED and not may_generate else _GENERATION]
    return tag if tag in tasks else tasks[0]


def _infer_sentence_task(folder: Path) -> str:
    kind = _read_object(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        message = f"A {kind} of sentence-transformers has no pipeline here; serve it with a handler.py."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    return "text-ranking" if kind == "CrossEncoder" else _EMBEDDINGS


def _tasks_of(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    tasks = next((tasks.split() for pattern, tasks in _ARCHITECTURES if re.search(pattern, name)), [])
    # Families share the names of these classes, so the rest of the config tells them apart.
    if "text-classification" in tasks and ("conv_dim" in config or "num_mel_bins" in config):
        return ["audio-classification"]
    if "feature-extraction" in tasks and "AutoModelForCausalLM" in str(config.get("auto_map")):
        return [_GENERATION]
    if "feature-extraction" in tasks and "num_channels" in config and "vocab_size" not in config:
        return ["image-feature-extraction"]
    return tasks


def _read_tag(folder: Path) -> str:
    try:
        card = (folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""
    header = _CARD_HEADER.match(card)
    tag = _CARD_TAG.search(header[1]) if header else None
    # The Hub files embedding models under this tag, and both tasks answer the same requests.
    return "" if not tag else _EMBEDDINGS if tag[1] == "sentence-similarity" else _spell(tag[1])


def _read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise HandrailError(f"The {file.name} in {file.parent} cannot be read: {error}.") from error


def _refusal(task: str) -> HandrailError:
    if task == "text-to-image":
        message = (
            "Handrail has no text-to-image pipeline; serve this model with a handler.py that uses diffusers."
        )
        return HandrailError(message, ErrorCode.UNSUPPORTED)
    if task in _DROPPED:
        message = (
            f"transformers 5 has no {task} pipeline. Serve this model with a handler.py that builds it, "
            "beside a requirements.txt with the line 'transformers<5'."
        )
        return HandrailError(message, ErrorCode.UNSUPPORTED)
    known = sorted([*_SERVED, *_GENERATIVE, *_ALIASES.keys() - {"vqa"}])
    nearest = difflib.get_close_matches(task.lower().replace("_", "-"), [*known, *_DROPPED], n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The tasks are: {', '.join(known)}."
    return HandrailError(f"There is no task called '{task}'. {hint}")
