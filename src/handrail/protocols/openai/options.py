"""The options that chats and completions have in common."""

from typing import Annotated

from msgspec import Meta

from handrail.core.generation_input import TOP_K_OR_NO_LIMIT, imply_sampling
from handrail.core.limits import MAX_BIASED_TOKENS
from handrail.core.requests import GenerationRequest, Message, Sampling, TokenIds
from handrail.protocols.generation.fields import (
    AdditivePenalty,
    ChoiceCount,
    Probability,
    RepetitionPenalty,
    Seed,
    StopString,
    StopStrings,
    Strict,
    Temperature,
)

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class _StreamOptions(Strict):
    include_usage: bool | None = None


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
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # Labels for the caller's own records, or for routing between servers; they ask for nothing.
    user: str | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def generation(self, prompt: str | TokenIds | tuple[Message, ...]) -> GenerationRequest:
        return GenerationRequest(
            prompt,
            imply_sampling(self._sampling()),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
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
