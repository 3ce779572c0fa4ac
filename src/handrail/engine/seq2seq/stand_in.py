"""What `generate` takes for the model: it has the model's class and configs, and computes on the engine.

transformers keeps no cache here, and passes whole sequences at each step. So a beam's keys and values are
found by its tokens, and nothing depends on how a version of transformers reorders its caches.
"""

import functools
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqLMOutput

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.seq2seq.beams import BeamCache
from handrail.engine.seq2seq.network import DecoderInput, DecoderOutput, EncodedSource, Seq2SeqNetwork
from handrail.engine.seq2seq.processors import QuickProcessors

_Encode = Callable[[list[Tensor]], list[EncodedSource]]
_Decode = Callable[[DecoderInput], DecoderOutput]

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_ARGUMENTS = {
    *("input_ids", "input_features", "attention_mask", "decoder_input_ids", "decoder_attention_mask"),
    *("output_attentions", "num_frames"),
}


class _EncoderOutputs(dict[str, Any]):
    """`sources`, and the `numbers` of each row's among them: a tensor, which `generate` repeats for beams."""


class Seq2SeqStandIn:
    """Goes ahead of a model's class. An instance is for one call, and holds that call's keys and values."""

    main_input_name: str
    _network: Seq2SeqNetwork
    _encode: _Encode
    _decode: _Decode
    _latest: tuple[list[Tensor], list[EncodedSource]] = ([], [])
    _beams: BeamCache | None = None
    _aligned: dict[int, list[int]] | None = None  # by layer, the heads whose weights give tokens their times

    def __call__(
        self,
        decoder_input_ids: Tensor,
        encoder_outputs: Any = None,
        decoder_attention_mask: Tensor | None = None,
        **inputs: Any,
    ) -> Seq2SeqLMOutput:
        """In a search, the last position's logits. Given the encoder's inputs, those of all positions."""
        if decoder_attention_mask is not None and not decoder_attention_mask.all():
            raise _refuse("padding in the decoder's prompt")
        is_search = encoder_outputs is not None
        encoded = encoder_outputs if is_search else self._run_encoder(**inputs)
        if not isinstance(encoded, _EncoderOutputs):
            raise _refuse("'encoder_outputs'")
        sources = [encoded["sources"][number] for number in encoded["numbers"].tolist()]
        beams = (self._beams if is_search else None) or BeamCache(self._network.self_cache)
        cache, spans = beams.extend(sources, decoder_input_ids.tolist())
        start, length = spans[0].start, spans[0].length
        hidden = self._network.decoder.embed(decoder_input_ids[:, start:], start)
        readers = [(source, len(list(rows)) * length) for source, rows in groupby(sources)]
        logits, queries = self._decode(DecoderInput(hidden, cache, spans, readers, not is_search))
        output = Seq2SeqLMOutput(logits=logits.unflatten(0, (len(sources), -1)))
        if is_search:
            self._beams = beams
            if self._aligned:
                by_source = zip(readers, queries.split([count for _, count in readers], 1), strict=True)
                parts = [self._network.align(source, own, self._aligned) for (source, _), own in by_source]
                layers = (torch.cat(layer).unflatten(0, (-1, length)) for layer in zip(*parts, strict=True))
                vars(output).update(
                    decoder_attentions=(), cross_attentions=tuple(one.transpose(1, 2) for one in layers)
                )
        return output

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        encoder: Any = functools.partial(self._run_encoder)
        encoder.forward = self._run_encoder
        return encoder

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        return {**kwargs, "decoder_input_ids": input_ids}

    def _run_encoder(self, attention_mask: Tensor | None = None, **inputs: Any) -> _EncoderOutputs:
        """Whisper encodes a window to find its language, and again to write it, so the last is kept."""
        rows = list(inputs[self.main_input_name])
        if self.main_input_name == "input_ids" and attention_mask is not None:
            lengths = attention_mask.bool().sum(1).tolist()
            if not all(
                length and mask[:length].all() for mask, length in zip(attention_mask, lengths, strict=True)
            ):
                raise _refuse("padding that is not at the end")
            rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        before, sources = self._latest
        if len(before) != len(rows) or not all(map(torch.equal, before, rows)):
            self._latest, self._beams, sources = ([], []), None, []  # so that their memory is free
            sources = self._encode([self._network.encoder.embed(row[None], 0) for row in rows])
            self._latest = rows, sources
        return _EncoderOutputs(sources=sources, numbers=torch.arange(len(rows)))

    def _validate_model_kwargs(self, arguments: dict[str, Any]) -> None:
        super()._validate_model_kwargs(dict(arguments))  # type: ignore[misc]
        for name, value in arguments.items():
            if value is not None and name not in _ARGUMENTS:
                raise _refuse(f"'{name}'")

    def _validate_generation_mode(self, mode: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        super()._validate_generation_mode(mode, config, *args, **kwargs)  # type: ignore[misc]
        times_tokens = getattr(config, "return_token_timestamps", False)
        refused = {
            mode.value.replace("_", " "): mode.value not in _MODES,
            "'output_attentions'": config.output_attentions and not times_tokens,
            "'guidance_scale'": config.guidance_scale not in (None, 1),
            "'prefill_chunk_size'": config.prefill_chunk_size,
            "a quantised cache": config.cache_implementation == "quantized",
        }
        if what := next(filter(refused.get, refused), None):
            raise _refuse(what)
        self._aligned = {}
        for layer, head in config.alignment_heads if times_tokens else ():
            self._aligned.setdefault(layer, []).append(head)

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        return QuickProcessors(super()._get_logits_processor(*args, **kwargs))  # type: ignore[misc]

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        self._beams = None

    def _extract_token_timestamps(self, outputs: Any, heads: Any, *args: Any, **kwargs: Any) -> Any:
        """Each layer has given the weights of its aligned heads only."""
        assert self._aligned
        places = [(layer, self._aligned[layer].index(head)) for layer, head in heads]
        times = super()._extract_token_timestamps(outputs, places, *args, **kwargs)  # type: ignore[misc]
        outputs.cross_attentions = ()
        return times


def make_stand_in(model: Any, network: Seq2SeqNetwork, encode: _Encode, decode: _Decode) -> Any:
    kind: type = type(model)
    stand_in: Any = object.__new__(_stand_in_class(kind))
    vars(stand_in).update(vars(model), _network=network, _encode=encode, _decode=decode)
    vars(stand_in).pop("generate", None)  # whatever leads the model's own calls here
    return stand_in


@functools.cache
def _stand_in_class(kind: type) -> type:
    return type(kind.__name__, (Seq2SeqStandIn, kind), {"__module__": kind.__module__})


def _refuse(what: str) -> HandrailError:
    return HandrailError(f"The engine does not take {what}.", ErrorCode.UNSUPPORTED)
