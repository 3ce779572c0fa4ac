"""Quicker forms of transformers' logits processors, with the same results.

Those that suppress tokens search the whole vocabulary for them at every step, which takes half as long as
whisper-small's decoder.
"""

from typing import Any

import torch
import transformers
from torch import Tensor


class QuickProcessors(list[Any]):
    """It holds the originals, as Whisper changes them for each window."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for processor in self:
            if type(processor) is transformers.SuppressTokensLogitsProcessor:
                tokens = processor.suppress_tokens.long()
                scores = scores.index_fill(1, tokens[(tokens >= 0) & (tokens < scores.shape[1])], -torch.inf)
            elif (
                type(processor) is not transformers.SuppressTokensAtBeginLogitsProcessor
                or input_ids.shape[1] == processor.begin_index
            ):
                scores = processor(input_ids, scores)
        return scores
