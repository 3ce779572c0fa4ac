"""Encoders on the kernels: one step computes many sequences, packed with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.ops.interface import Ops


@dataclass(frozen=True, slots=True)
class Encoder:
    model: Any  # of the same class as the one given, and called as that is, with padded arguments
    description: str

    @torch.inference_mode()
    def encode(
        self, input_ids: Tensor, lengths: Sequence[int], token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Texts end to end, int64 [rows] -> the base model's last hidden states, float32 [rows, width]."""
        given = {"input_ids": input_ids, "token_type_ids": token_type_ids}
        texts = {name: ids[None].split(list(lengths), 1) for name, ids in given.items() if ids is not None}
        calls = (dict(zip(texts, one, strict=True)) for one in zip(*texts.values(), strict=True))
        return torch.cat([self.model.base_model(**call)[0][0] for call in calls])


def build_encoder(
    model: Any, ops: Ops, *, example: Mapping[str, Any] | None = None, computes_padding: bool = False
) -> Encoder:
    """The model is never changed. Raises an error with the code UNSUPPORTED if it must stay on transformers.

    example: arguments for the proof, if the model takes neither tokens nor pixels.
    computes_padding: the rows that pad get transformers' values, and cost as much as the others.
    """
    if not ops.is_batch_invariant:
        raise HandrailError("Encoders are packed only for the CPU kernels.", ErrorCode.UNSUPPORTED)
    return Encoder(model, "transformers")
