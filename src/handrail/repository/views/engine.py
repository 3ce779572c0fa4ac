"""A generative checkpoint under /v2: `text_input` goes in, and `text_output` comes out."""

import struct
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from handrail.core.events import Finished, FinishReason, TensorResult, Text
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, MarkedText, Message, Modality, TensorRequest
from handrail.core.signature import ANY_SIZE
from handrail.core.streams import stream
from handrail.core.tensors import BYTES, Tensor
from handrail.inputs.generation import read_media
from handrail.protocols.generation.replies import UnfinishedError
from handrail.protocols.generation.sampling import imply_sampling, read_sampling
from handrail.protocols.offload import offload
from handrail.repository.views.options import OPTIONS, PROMPT, Options, read_options
from handrail.repository.views.view import TensorView, declare, string_tensor
from handrail.triton.streams import require_stream

_TEXT = "text_output"

# These come with the last response, if they are named or their `return_` option is set.
_SUMMARY = {"finish_reason": BYTES, "num_input_tokens": "UINT32", "num_output_tokens": "UINT32"}


class EngineView(TensorView):
    def __init__(self, model: Model) -> None:
        options = [
            declare(name, option.datatype, ANY_SIZE if option.is_list else 1) | {"optional": True}
            for name, option in OPTIONS.items()
        ]
        outputs = [declare(name, datatype) for name, datatype in ({_TEXT: BYTES} | _SUMMARY).items()]
        super().__init__(model, [declare(PROMPT, BYTES), *options], outputs)

    async def _results(self, request: TensorRequest) -> AsyncGenerator[TensorResult, None]:
        size_bytes = sum(len(tensor.data) for tensor in request.inputs)
        prompt, options = await offload(size_bytes, read_options, request)
        if streams := options.get("stream", False):
            require_stream(request, "The request sets 'stream'")
        wanted = {*(request.output_names or [_TEXT])}
        wanted.update(name for name in _SUMMARY if options.get(f"return_{name}"))
        generation = await offload(size_bytes, _generation, prompt, options)
        unsent: list[str] = []
        async with aclosing(stream(self._model, generation)) as events:
            async for event in events:
                if isinstance(event, Text) and streams and _TEXT in wanted:
                    yield TensorResult((string_tensor(_TEXT, event.text.encode()),), is_last=False)
                elif isinstance(event, Text):
                    unsent.append(event.text)
                elif isinstance(event, Finished):
                    yield _last_result("".join(unsent), event, wanted)
                    return
        raise UnfinishedError


def _generation(text: str, options: Options) -> GenerationRequest:
    return GenerationRequest(
        _prompt(text, options),
        imply_sampling(read_sampling(options)),
        max_new_tokens=options.get("max_tokens"),
        stop=(*options.get("stop", ()), *options.get("stop_words", ())),
        stop_token_ids=options.get("stop_token_ids", ()),
        ignore_eos=options.get("ignore_eos", False),
        echo_prompt=not options.get("exclude_input_in_output", True),
        adapter=options.get("lora_name") or None,
    )


def _prompt(text: str, options: Options) -> str | MarkedText | tuple[Message, ...]:
    images = tuple(read_media(Modality.IMAGE, source) for source in options.get("image", ()))
    if options.get("apply_chat_template"):
        return (Message("user", (*images, text)),)
    return MarkedText(text, images) if images else text


def _last_result(text: str, finished: Finished, wanted: Collection[str]) -> TensorResult:
    outputs = (
        string_tensor(_TEXT, text.encode()),
        string_tensor("finish_reason", b"length" if finished.reason is FinishReason.LENGTH else b"stop"),
        Tensor("num_input_tokens", "UINT32", (1,), struct.pack("<I", finished.prompt_tokens)),
        Tensor("num_output_tokens", "UINT32", (1,), struct.pack("<I", finished.generated_tokens)),
    )
    return TensorResult(tuple(tensor for tensor in outputs if tensor.name in wanted))
