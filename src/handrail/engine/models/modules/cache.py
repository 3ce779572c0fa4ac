"""What a model expects of transformers' cache, in place of which the engine has its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicCompressedLayer

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models.checkpoint import unsupported


class EmptyCache(DynamicCache):
    """Keeps no keys, and tells a length. Some models add that to a row's number to get its position.

    In a packed step the length is a tensor, with the term that each row needs.
    """

    length: int | Tensor = 0
    was_asked = False

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        self.was_asked = True
        return self.length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


def check_cached_kinds(config: Any) -> None:
    """Such layers may leave a short prompt alone, and so pass the proof."""
    for layer in DynamicCache(config=config).layers:
        is_foreign = type(layer).__module__ != DynamicCache.__module__
        if is_foreign or isinstance(layer, DynamicCompressedLayer):
            message = (
                f"This model selects or compresses its keys, in a cache of its own ({type(layer).__name__})."
            )
            raise HandrailError(message, ErrorCode.UNSUPPORTED)


def check_cached_windows(config: Any, reaches: Sequence[int | None], context_tokens: int) -> None:
    """reaches: the windows and chunks of the model's masks."""
    for layer in DynamicCache(config=config).layers:
        # generate() forgets what leaves its cache's window, even in a model whose masks have none.
        window = getattr(layer, "sliding_window", None) or context_tokens
        if window < context_tokens and window not in reaches:
            raise unsupported("sliding_window or attention_chunk_size", window)
