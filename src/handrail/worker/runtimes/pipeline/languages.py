"""How a translation model is told its languages: by a prefix, by tokens, or not at all."""

import difflib
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import HandrailError
from handrail.targets.tasks import languages_of
from handrail.worker.runtimes.pipeline.queries import Options
from handrail.worker.runtimes.pipeline.text_model import TextModel

_MOST_LISTED = 12


@dataclass(frozen=True, slots=True)
class Direction:
    task: str  # its key in the config's `task_specific_params`, if it has one
    marker: str = ""  # goes before the text
    source: str | None = None  # for the tokenizer's `src_lang`
    first_token: int | None = None  # of the reply


def choose_direction(translator: TextModel, options: Options) -> Direction:
    tokenizer = translator.tokenizer
    named = languages_of(translator.task)
    source, target = options.get("src_lang"), options.get("tgt_lang")
    if tokens := _language_tokens(tokenizer):  # M2M100, NLLB and mBART
        source, target = source or (named and named[0]), target or (named and named[1])
        if not (source and target):
            raise HandrailError(f"This model needs 'src_lang' and 'tgt_lang', such as '{min(tokens)}'.")
        _check_known("src_lang", source, list(tokens))
        _check_known("tgt_lang", target, list(tokens))
        return Direction(translator.task, source=source, first_token=tokens[target])
    targets = [code.strip("><") for code in getattr(tokenizer, "supported_language_codes", ())]
    if targets and (target := target or (named and named[1])):  # Marian, which is never told the source
        _check_known("tgt_lang", target, targets)
        return Direction(translator.task, marker=f">>{target}<< ")
    return _choose_pair(translator, source, target)


def _choose_pair(translator: TextModel, source: str | None, target: str | None) -> Direction:
    """T5 has a prefix for each of its pairs. Any other model was trained for one."""
    tokenizer = translator.tokenizer
    tasks = [translator.task, *(getattr(translator.model.config, "task_specific_params", None) or ())]
    pairs = {pair: task for task in tasks if (pair := languages_of(task))}
    for names in (("source_lang", "target_lang"), ("src_lang", "tgt_lang")):
        own: Any = tuple(getattr(tokenizer, name, None) for name in names)
        if all(own):
            pairs.setdefault(own, translator.task)
    for (reads, writes), task in pairs.items():
        if source in (None, reads) and target in (None, writes):
            return Direction(task)
    if not (source or target):
        return Direction(translator.task)
    known = ", ".join(f"'{reads}' to '{writes}'" for reads, writes in pairs)
    fact = f"translates only {known}" if pairs else "does not name its languages"
    raise HandrailError(f"This model {fact}. Leave out 'src_lang' and 'tgt_lang' to use it as it is.")


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        return {}
    if own := getattr(tokenizer, "lang_code_to_id", None):
        return dict(own)
    added = tokenizer.get_added_vocab()
    return {token.strip("_"): index for token, index in added.items() if not token.startswith("<")}


def _check_known(name: str, language: str, known: list[str]) -> None:
    """The tokenizer would take any other for its unknown token, and the model answer in some language."""
    if language not in known:
        close = [code for code in known if code.lower().startswith(language[:2].lower())]
        shown = close or difflib.get_close_matches(language, known) or known
        listed = ", ".join(sorted(shown)[:_MOST_LISTED])
        raise HandrailError(
            f"'{name}' is '{language[:32]}', which this model lacks. Among its codes: {listed}."
        )
