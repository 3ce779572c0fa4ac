"""Encoders on the kernels: one step computes many sequences, packed with no padding.

transformers defines the model. Each of its stacks of layers is traced into one list of tasks for the CPU
kernels, and a copy of its modules runs around those. A sequence's result does not depend on the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.encoders.layout import BatchLayout, laid_out
from handrail.engine.ops.interface import Ops

if TYPE_CHECKING:
    from handrail.engine.encoders.stack import LayerStack
    from handrail.engine.encoders.texts import TextCall


@dataclass(frozen=True, slots=True)
class Encoder:
    model: Any  # of the same class as the one given, and called as that is, with padded arguments
    description: str
    stacks: Sequence["LayerStack"]  # one for each tower
    text_call: "TextCall | None"

    def call(self, arguments: Mapping[str, Any], *, computes_padding: bool) -> Any:
        """With `computes_padding`, rows that pad get transformers' values, and cost as much as the others."""
        with laid_out(BatchLayout(computes_padding=computes_padding)):
            return self.model(**arguments)

    @torch.inference_mode()
    def encode(
        self, input_ids: Tensor, lengths: Sequence[int], token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Texts end to end, int64 [rows] -> the base model's last hidden states, float32 [rows, width]."""
        if self.text_call is None:
            raise HandrailError("This encoder takes more than text.", ErrorCode.UNSUPPORTED)
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.text_call(self.model.base_model, {"input_ids": input_ids, **types}, lengths)


def build_encoder(model: Any, ops: Ops) -> Encoder:
    """The model is never changed. An error with the code UNSUPPORTED says why it cannot be packed."""
    if not ops.is_batch_invariant:  # only those kernels are, and they may not have been compiled
        raise HandrailError("Encoders are packed only for the CPU kernels.", ErrorCode.UNSUPPORTED)
    from handrail.engine.encoders.building import build_parts

    stand_in, stacks, text_call = build_parts(model, ops)
    return Encoder(stand_in, "packed encoder", stacks, text_call)
