"""Between a tower's outputs, whose nesting each model chooses, and one table with a row for each token."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_FIELDS = ("pooler_output", "deepstack_features")  # all that a decoder may read of them


def join_features(output: Any) -> Tensor:
    parts = [output["pooler_output"], *(output.get("deepstack_features") or ())]
    return torch.cat([torch.cat([*_tables(part)]) for part in parts], dim=1)


def empty_like(output: Any) -> Any:
    """For `split_features`, which needs its form and not its memory."""
    return split_features(join_features(output)[:0].clone(), output)


def split_features(table: Tensor, like: Any) -> Any:
    """As the output for one picture that has these rows."""
    deep = like.get("deepstack_features") or ()
    parts = table.split([next(_tables(part)).shape[1] for part in (like["pooler_output"], *deep)], dim=1)
    first, *later = map(_nest, parts, (like["pooler_output"], *deep))
    fields = {"pooler_output": first, "deepstack_features": later}
    return type(like)(**{name: fields[name] for name in _FIELDS if like.get(name) is not None})


def _tables(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part.flatten(end_dim=-2)
    elif not isinstance(part, int):
        for one in part:
            yield from _tables(one)


def _nest(rows: Tensor, like: Any) -> Any:
    if isinstance(like, Tensor):
        return rows.reshape(*[1] * (like.dim() - 2), *rows.shape)
    if isinstance(like[0], int):  # the number of a layer, and its features
        return like[0], _nest(rows, like[1])
    return [_nest(rows, like[0])]
