"""The options of the pipelines that call `generate()`."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_CHOICES, MAX_PIPELINE_TOKENS
from handrail.worker.runtimes.pipeline.queries import Count, Fraction, Options

_Tokens = Annotated[int, Meta(ge=0, le=MAX_PIPELINE_TOKENS)]
_SAMPLING: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_k": Count,
    "typical_p": Annotated[float, Meta(gt=0, le=1)],
    **dict.fromkeys(("top_p", "epsilon_cutoff", "eta_cutoff"), Fraction),
}
GENERATION: dict[str, Any] = {
    "max_new_tokens": Annotated[int, Meta(ge=1, le=MAX_PIPELINE_TOKENS)],
    "max_length": Annotated[int, Meta(ge=2, le=MAX_PIPELINE_TOKENS)],  # with the token that begins a reply
    **dict.fromkeys(("min_new_tokens", "min_length"), _Tokens),
    **_SAMPLING,
    "do_sample": bool,
    "num_beams": Annotated[int, Meta(ge=1, le=MAX_CHOICES)],
    "early_stopping": bool | Literal["never"],
    "length_penalty": Annotated[float, Meta(ge=-100, le=100)],
    "repetition_penalty": Annotated[float, Meta(gt=0, le=100)],
    "no_repeat_ngram_size": _Tokens,
    "use_cache": bool,
}


def take_generation(model: Any, options: Options) -> Options:
    """Remove the options that are for `generate()`, and return them."""
    taken = {name: value for name in GENERATION if (value := options.pop(name, None)) is not None}
    if taken and not model.can_generate():
        message = f"This model does not generate tokens, so '{next(iter(taken))}' does not apply."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    if taken.keys() & _SAMPLING.keys():  # without do_sample, transformers would pass over them
        taken["do_sample"] = taken.get("do_sample", True) and taken.get("temperature") != 0
        if not taken["do_sample"]:  # Whisper would sample at any temperature that it is given
            return {name: value for name, value in taken.items() if name not in _SAMPLING}
    return taken
