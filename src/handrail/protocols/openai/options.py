"""The options that chats and completions have in common."""

from typing import Annotated, Any

from msgspec import Meta, structs

from handrail.core.limits import MAX_BIASED_TOKENS
from handrail.core.requests import GenerationRequest, Message, TokenIds
from handrail.protocols.generation.fields import ChoiceCount, Strict, TokenId
from handrail.protocols.generation.sampling import (
    AdditivePenalty,
    SamplingOptions,
    StopString,
    StopStrings,
    TopKOrNoLimit,
    imply_sampling,
    read_sampling,
)

_Bias = Annotated[float, Meta(ge=-100, le=100)]

# Options of vLLM's that we lack, each with the value at which it does nothing.
IDLE_OPTIONS: dict[str, object] = {
    "best_of": 1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}


class _StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # usage is known only at the end, and is sent then
    include_obfuscation: bool = False


class Options(SamplingOptions, kw_only=True):
    model: str | None = None
    n: ChoiceCount = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    top_k: TopKOrNoLimit | None = None
    presence_penalty: AdditivePenalty | None = None
    logit_bias: Annotated[dict[TokenId, _Bias], Meta(max_length=MAX_BIASED_TOKENS)] | None = None
    stop: StopString | StopStrings | None = None
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # Labels for the caller's records, and hints about a provider's routing, billing, storage and speed.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Any = None
    prompt_cache_retention: str | None = None
    cache_control: Any = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    store: bool = False
    prediction: Any = None

    def generation(self, prompt: str | TokenIds | tuple[Message, ...]) -> GenerationRequest:
        return GenerationRequest(
            prompt,
            imply_sampling(read_sampling(structs.asdict(self))),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
        )
