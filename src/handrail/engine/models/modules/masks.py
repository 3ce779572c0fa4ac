"""Reads from a model's attention mask which keys a query sees. Not every model tells its attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import BLOCK_TOKENS
from handrail.engine.models.checkpoint import unsupported


@dataclass(frozen=True, slots=True)
class MaskRule:
    """Stands in for a mask. A model that computes with it fails the trace, as it should."""

    allows: Callable[..., Tensor]  # takes the indices of the batch, the head, the query and the key
    device: torch.device

    def __getitem__(self, index: Any) -> "MaskRule":
        if any(not isinstance(one, slice) or one.start or one.stop for one in index):
            raise unsupported("attention mask", "one of its own making")
        return self

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise _own_attention()

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("dtype", "size", "shape", "to"):
            raise _own_attention()
        raise AttributeError(name)


def _own_attention() -> HandrailError:
    message = "This model computes attention with its own code, which the engine cannot exchange."
    return HandrailError(message, ErrorCode.UNSUPPORTED)


class Reach(NamedTuple):
    window: int | None = None
    chunk: int | None = None  # positions are cut into chunks of this size, and none sees another


def find_reach(mask: MaskRule, context_tokens: int) -> Reach:
    keys = torch.arange(context_tokens, device=mask.device)

    def seen_by(query: int) -> Tensor:
        with _EndlessTables():
            return mask.allows(keys[:1], keys[:1], keys[query : query + 1], keys)

    with _EndlessTables():
        reach = int(mask.allows(keys[:1], keys[:1], keys, keys[:1]).sum())  # queries that see the first key
    edges = (0, 1, reach - 1, reach, reach + 1, context_tokens // 2, context_tokens - 1)
    seen = {query: seen_by(query) for query in edges if 0 <= query < context_tokens}
    if all(torch.equal(row, (keys <= query) & (keys > query - reach)) for query, row in seen.items()):
        return Reach(window=reach if reach < context_tokens else None)
    if reach and all(torch.equal(row, (keys <= at) & (keys >= at - at % reach)) for at, row in seen.items()):
        if reach % BLOCK_TOKENS:
            raise unsupported("attention_chunk_size", reach)
        return Reach(chunk=reach)
    raise unsupported("attention mask", "neither causal nor a sliding window")


class _EndlessTables(TorchFunctionMode):
    """A mask may look up each token's kind in a table of the traced ones. Later ones are like the last."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            args = (
                table,
                tuple(at.clamp(max=size - 1) for at, size in zip(indices, table.shape, strict=False)),
            )
        return function(*args, **(kwargs or {}))
