"""A sentence-transformers model as a function from texts or pairs to rows: vectors, or logits.

`SentenceModel` runs the library's own code for any model. `PackedSentenceModel` gives the same rows for the
usual ones, at a fraction of the Python for each request, and does not keep a thread waiting.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy
import torch
from sentence_transformers.util import batch_to_device
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from handrail.core.requests import Truncation
from handrail.engine.encoders import Encoder
from handrail.worker.runtimes.pipeline.lengths import (
    Item,
    account,
    check_fit,
    clip,
    cut_length,
    cutting,
    in_slices,
)
from handrail.worker.runtimes.pipeline.queries import Query
from handrail.worker.runtimes.pipeline.steps import Compute, StepLoop

_BATCH_ITEMS = 32  # the library's default
# They read nothing of the tokens but their states, and Pooling takes those packed.
_PACKED_MODULES = {"Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"}
_MAX_PADDED_TOKENS = 2**14  # the layers drop padding, but their inputs and outputs hold it
_PROBES = ("A cat sleeps, 12 HOURS a day.", " a")

_Tokens = tuple[list[int], list[int] | None]  # ids, and their types if the model reads those


class SentenceModel:
    def __init__(self, model: Any, *, embeds: bool) -> None:
        self.model = model
        self.embeds = embeds
        # A static embedding has a bare tokenizer, and no context.
        self.tokenizer: Any = model.tokenizer if callable(model.tokenizer) else None
        self.is_unit = type(model[-1]).__name__ == "Normalize"
        self.width: int = self.compute(self.probes()).shape[1]

    def read(
        self, query: Query, items: Sequence[Item], prompt: str, truncation: Truncation | None
    ) -> Future[list[Any]]:
        """A float32 array for each item."""
        if self.tokenizer is not None:
            items = clip(query, self.tokenizer, items, truncation)
        counts = [count for some in in_slices(query, items) for count in self._count_tokens(some, prompt)]
        if self.tokenizer is not None:
            items = account(query, self.tokenizer, items, counts, truncation)
        else:
            check_fit(max(counts), (truncation or Truncation()).max_tokens, "; this model cannot cut a text")
            query.count(sum(counts))
        order = sorted(range(len(items)), key=lambda index: -counts[index])
        rows: dict[int, Any] = {}
        for start in range(0, len(order), _BATCH_ITEMS):
            query.threads.check_wanted()
            batch = order[start : start + _BATCH_ITEMS]
            rows.update(zip(batch, self.compute([items[i] for i in batch], prompt, truncation), strict=True))
        future: Future[list[Any]] = Future()
        future.set_result([rows[index] for index in range(len(items))])
        return future

    @torch.inference_mode()
    def compute(self, items: Sequence[Item], prompt: str = "", truncation: Truncation | None = None) -> Any:
        options = {} if self.tokenizer is None else cutting(self.tokenizer, truncation)
        features = self.model(batch_to_device(self._preprocess(items, prompt, options), self.model.device))
        rows = features["sentence_embedding" if self.embeds else "scores"]
        return rows.float().cpu().numpy().reshape(len(items), -1)

    def probes(self) -> list[Item]:
        return list(_PROBES) if self.embeds else [(_PROBES[0], _PROBES[1]), (_PROBES[1], _PROBES[1])]

    def _preprocess(self, items: Sequence[Item], prompt: str, options: dict[str, Any]) -> Any:
        overrides = {"processing_kwargs": {"text": options}} if options else {}
        return self.model.preprocess(list(items), prompt=prompt or None, **overrides)

    def _count_tokens(self, items: Sequence[Item], prompt: str) -> list[int]:
        if "message" in self.model.modalities:  # a chat template surrounds each
            whole = {"truncation": False, "max_length": None}
            return [self._preprocess([item], prompt, whole)["input_ids"].numel() for item in items]
        if self.tokenizer is None:
            encodings = self.model.tokenizer.encode_batch(_prompted(items, prompt), add_special_tokens=False)
            return list(map(len, encodings))
        return list(map(len, self.tokenizer(_prompted(items, prompt), verbose=False)["input_ids"]))


class PackedSentenceModel(SentenceModel):
    def __init__(self, plain: SentenceModel, encoder: Encoder, steps: StepLoop) -> None:
        super().__init__(plain.model, embeds=plain.embeds)
        self._encoder, self._steps = encoder, steps
        self._computes: dict[str, Compute] = {}  # by prompt; the model has only a few
        self._has_types = "token_type_ids" in self.model.tokenizer.model_input_names
        self._skips_prompt = any(not getattr(module, "include_prompt", True) for module in self.model)

    def is_faithful(self) -> bool:
        """A model or tokenizer with code of its own may differ from the usual ones in any way."""
        first, *later = self.model
        config = self._encoder.model.config
        is_usual = (
            type(first).__name__ == "Transformer"
            and list(self.model.modalities) == ["text"]
            and not first.processing_kwargs
            and self._encoder.text_call is not None
            and getattr(self.tokenizer, "is_fast", False)
            and {type(module).__name__ for module in later} <= (_PACKED_MODULES if self.embeds else set())
            and (self.embeds or getattr(config, "pad_token_id", None) is not None)
        )
        if not is_usual:
            return False
        probes, whole = self.probes(), Truncation()
        with torch.inference_mode():
            rows = list(self._compute_for("")(self._tokenize(probes, whole)))
        return bool(numpy.allclose(rows, self.compute(probes, "", whole), rtol=1e-3, atol=1e-4))

    def read(
        self, query: Query, items: Sequence[Item], prompt: str, truncation: Truncation | None
    ) -> Future[list[Any]]:
        items = clip(query, self.tokenizer, _prompted(items, prompt), truncation)
        length = cut_length(self.tokenizer, truncation)
        sequences = [one for some in in_slices(query, items) for one in self._tokenize(some, None)]
        counts = [len(ids) for ids, _ in sequences]
        items = account(query, self.tokenizer, items, counts, truncation)
        if long := [index for index, count in enumerate(counts) if length and count > length]:
            slices = in_slices(query, [items[index] for index in long])
            cut = (one for some in slices for one in self._tokenize(some, truncation))
            for index, sequence in zip(long, cut, strict=True):
                sequences[index], counts[index] = sequence, len(sequence[0])
        return self._steps.submit(query.call, self._compute_for(prompt), sequences, counts)

    def _tokenize(self, items: Sequence[Item], truncation: Truncation | None) -> list[_Tokens]:
        """transformers sets the backend's state again at each of its own calls."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        if options := cutting(self.tokenizer, truncation):
            backend.enable_truncation(options["max_length"], direction=self.tokenizer.truncation_side)
        else:
            backend.no_truncation()
        encodings = backend.encode_batch_fast(items)
        return [(one.ids, one.type_ids if self._has_types else None) for one in encodings]

    def _compute_for(self, prompt: str) -> Compute:
        prompt = prompt if self._skips_prompt else ""
        if prompt not in self._computes:
            if self.embeds:
                features = self._preprocess(["a"], prompt, {})
                modules = tuple(self.model)[1:]
                self._computes[prompt] = _PackedEmbedding(
                    self._encoder, modules, features.get("prompt_length", 0)
                )
            else:
                self._computes[prompt] = _PackedScoring(self._encoder)
        return self._computes[prompt]


@dataclass(frozen=True, slots=True, eq=False)
class _PackedEmbedding:
    encoder: Encoder
    modules: tuple[Any, ...]
    prompt_length: int  # the tokens that pooling leaves out

    def __call__(self, sequences: list[_Tokens]) -> Any:
        ids, lengths, types = _pack(sequences)
        features = {
            "token_embeddings": self.encoder.encode(ids, lengths, types)[None],
            "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)]),
            "prompt_length": self.prompt_length,
        }
        for module in self.modules:
            features = module(features)
        return torch.as_tensor(features["sentence_embedding"]).numpy()


@dataclass(frozen=True, slots=True, eq=False)
class _PackedScoring:
    encoder: Encoder

    def __call__(self, sequences: list[_Tokens]) -> Any:
        model = self.encoder.model
        rows: dict[int, Any] = {}
        for group in _group_for_padding([len(ids) for ids, _ in sequences]):
            ids, lengths, types = _pack([sequences[index] for index in group])
            tensors = {
                "input_ids": pad_sequence(list(ids.split(lengths)), True, model.config.pad_token_id),
                "attention_mask": (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long(),
            }
            if types is not None:
                tensors["token_type_ids"] = pad_sequence(list(types.split(lengths)), True)
            rows.update(zip(group, model(**tensors, return_dict=True).logits.numpy(), strict=True))
        return [rows[index] for index in range(len(sequences))]


def _group_for_padding(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices of sequences that may be padded to one length. Mostly that is all of them."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        count = max(_MAX_PADDED_TOKENS // lengths[order[0]], 1)
        yield order[:count]
        del order[:count]


def _pack(sequences: list[_Tokens]) -> tuple[Tensor, list[int], Tensor | None]:
    def join(lists: Any) -> Tensor:
        return torch.from_numpy(numpy.fromiter(chain.from_iterable(lists), numpy.int64))

    ids, types = zip(*sequences, strict=True)
    return join(ids), list(map(len, ids)), None if types[0] is None else join(types)


def _prompted(items: Sequence[Item], prompt: str) -> list[Item]:
    return [prompt + item if isinstance(item, str) else (prompt + item[0], item[1]) for item in items]
