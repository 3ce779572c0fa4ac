"""The options that chats and completions have in common."""

from typing import Annotated, Any

from msgspec import Meta

from handrail.core.limits import MAX_BIASED_TOKENS
from handrail.core.requests import GenerationRequest, Message, Sampling, TokenIds
from handrail.inputs.generation import TOP_K_OR_NO_LIMIT, imply_sampling
from handrail.protocols.generation.fields import (
    AdditivePenalty,
    ChoiceCount,
    Probability,
    RepetitionPenalty,
    Seed,
    StopString,
    StopStrings,
    StopTokens,
    Strict,
    Temperature,
    TokenId,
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


class Options(Strict, kw_only=True):
    model: str | None = None
    n: ChoiceCount = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    temperature: Temperature | None = None
    top_k: Annotated[int, Meta(**TOP_K_OR_NO_LIMIT)] | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: AdditivePenalty | None = None
    frequency_penalty: AdditivePenalty | None = None
    logit_bias: Annotated[dict[TokenId, _Bias], Meta(max_length=MAX_BIASED_TOKENS)] | None = None
    seed: Seed | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: StopTokens = ()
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
            imply_sampling(self._sampling()),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
        )

    def _sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias or None,
            seed=self.seed,
        )
