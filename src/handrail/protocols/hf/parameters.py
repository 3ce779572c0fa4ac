"""The `parameters` that every kind of `inputs` takes on a checkpoint."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, structs

from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, MarkedText, Message, Sampling
from handrail.inputs.generation import choose_ending
from handrail.protocols.generation.fields import TokenCount, drop_defaults
from handrail.protocols.generation.grammars import Format, to_grammar
from handrail.protocols.generation.names import select
from handrail.protocols.generation.replies import CollectedReply
from handrail.protocols.generation.sampling import SamplingOptions, StopStrings, read_sampling
from handrail.protocols.http import Json

_NOT_IMPLEMENTED: Json = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "watermark": False}


class Parameters(SamplingOptions, kw_only=True):
    max_new_tokens: TokenCount | None = None
    do_sample: bool | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    stop: StopStrings | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    return_full_text: bool | None = None
    adapter_id: str | None = None
    grammar: Format | None = None

    def generation(
        self, model: Model, prompt: str | MarkedText | tuple[Message, ...], *, echo_by_default: bool
    ) -> GenerationRequest:
        return GenerationRequest(
            prompt,
            self._sampling(follows_tgi=isinstance(prompt, str)),
            max_new_tokens=self.max_new_tokens,
            stop=tuple(self.stop or ()),
            stop_token_ids=self.stop_token_ids,
            chat_ending=choose_ending(self.continue_final_message, self.add_generation_prompt),
            echo_prompt=echo_by_default if self.return_full_text is None else self.return_full_text,
            adapter=select([model], self.adapter_id).adapter,
            grammar=to_grammar(self.grammar),
        )

    def _sampling(self, *, follows_tgi: bool) -> Sampling:
        # In TGI a sampling option turns sampling on; in transformers, only do_sample does.
        options = (self.temperature, self.top_k, self.top_p, self.min_p, self.typical_p)
        is_implied = follows_tgi and any(option is not None for option in options)
        return replace(read_sampling(structs.asdict(self)), do_sample=is_implied or self.do_sample)


def drop_idle_parameters(data: Json, also_idle: Json) -> Json:
    """The body without parameters that we lack where they ask for nothing."""
    parameters = drop_defaults(data.get("parameters"), _NOT_IMPLEMENTED | also_idle)
    return {**data, "parameters": {} if parameters is None else parameters}


def generated_text(reply: CollectedReply) -> str:
    """Both transformers and TGI leave the stop string in the text."""
    return reply.text + reply.finished.stop_string
