"""An adapter's embeddings and output layer.

A resized vocabulary is saved whole, though few of its rows may be new. Only the rows that differ from the
base's are kept, and the others' logits come from the product that the whole batch shares.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters.changes import AdapterChanges, LowRank, TokenRows
from handrail.engine.adapters.layers import (
    bias_change,
    dora_factors,
    neutral_affine,
    own_norm,
    unless_neutral,
)
from handrail.engine.models import Network
from handrail.engine.models.projection import OwnOutput, Projection
from handrail.engine.ops.interface import Linear, LowRankPart, Norm, Role

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class OwnEmbeddings:
    base: Tensor  # [the base's tokens, width], on any device
    places: Tensor  # int64 [tokens]: a row of `rows`, or -1 for the base's
    rows: Tensor
    low_rank: LowRank | None
    factors: Tensor | None  # [width]

    @property
    def token_count(self) -> int:
        return len(self.places)

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.base[tokens.clamp(max=len(self.base) - 1)].to("cpu", torch.float32)
        places = self.places[tokens]
        rows[places >= 0] = self.rows[places[places >= 0]].float()
        if self.low_rank is not None:
            # Rank by rank, as a matrix product's rounding would depend on the number of rows.
            for down, up in zip(self.low_rank.down[:, tokens], self.low_rank.up.T, strict=True):
                rows += down[:, None] * up
        return rows if self.factors is None else rows * self.factors


def adapt_vocabulary(
    changes: AdapterChanges, network: Network
) -> tuple[OwnEmbeddings | None, OwnOutput | None, dict[Projection, object]]:
    """With the update to the base's output layer, if there is one."""
    if network.decoder.has_other_tables and changes.token_count > network.decoder.vocabulary_size:
        message = "the engine cannot add tokens to a model that has several tables of embeddings"
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    return _adapt_embeddings(changes, network), *_adapt_output(changes, network)


def _adapt_embeddings(changes: AdapterChanges, network: Network) -> OwnEmbeddings | None:
    name, base = network.decoder.embedding_layer, network.decoder.embeddings
    low_rank = changes.low_ranks.get(name)
    if low_rank is None and not _may_have_own_rows(name, changes, network):
        return None
    own = _find_own_rows(name, base.cpu(), changes)
    places = torch.full((changes.token_count,), -1)
    places[own.tokens] = torch.arange(len(own.tokens))
    factors = None
    if low_rank is not None and low_rank.magnitude is not None:
        factors = dora_factors(_whole_table(base.cpu(), own, changes.token_count).T, low_rank)
    return OwnEmbeddings(base, places, own.rows, low_rank, factors)


def _adapt_output(
    changes: AdapterChanges, network: Network
) -> tuple[OwnOutput | None, dict[Projection, object]]:
    shared, count, base_count = network.decoder.output, changes.token_count, network.decoder.vocabulary_size
    low_rank, norm = changes.low_ranks.get(network.decoder.output_layer), own_norm(shared, changes)
    affine = neutral_affine(count)
    is_dora, own = low_rank is not None and low_rank.magnitude is not None, None
    if is_dora or _may_have_own_rows(network.decoder.output_layer, changes, network):
        base = network.read_weight(f"{network.decoder.output_layer}.weight")
        own = _find_own_rows(network.decoder.output_layer, base, changes)
        if 2 * len(own.tokens) > count:
            own = TokenRows(torch.arange(count), _whole_table(base, own, count))
        if is_dora and low_rank is not None:
            affine[0] = dora_factors(_whole_table(base, own, count), low_rank)
    if low_rank is not None and low_rank.bias is not None:
        affine[1] = low_rank.bias * affine[0]
    affine[1] += bias_change(network.decoder.output_layer, changes, network)
    output = None
    if own is not None and len(own.tokens):
        if f"{network.decoder.output_layer}.bias" in network.tensors:
            message = "the engine cannot change the rows of an output layer that has a bias"
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        linear = network.ops.linear(own.rows, None, norm or (shared.norm and shared.norm.norm), Role.OUTPUT)
        output = OwnOutput(count, own.tokens, linear, _prepare(linear, own.tokens, low_rank, affine, None))
    elif count != base_count:
        output = OwnOutput(count, torch.arange(0), None, None)
    if (output and output.is_whole) or not (low_rank or norm or affine[1].any()):
        return output, {}
    tokens = torch.arange(base_count).clamp(max=count - 1)  # logits beyond `count` are dropped
    return output, {shared: _prepare(shared.linear, tokens, low_rank, affine, norm)}


def _prepare(
    linear: Linear, tokens: Tensor, low_rank: LowRank | None, affine: Tensor, norm: Norm | None
) -> object:
    """For a layer whose outputs are the logits of `tokens`."""
    affine = affine[:, tokens]
    parts = [LowRankPart(0, low_rank.down, low_rank.up[tokens] * affine[0, :, None])] if low_rank else []
    return linear.prepare_update(parts, unless_neutral(affine), norm)


def _may_have_own_rows(layer: str, changes: AdapterChanges, network: Network) -> bool:
    is_resized = changes.token_count != network.decoder.vocabulary_size
    return is_resized or f"{layer}.weight" in changes.weights or layer in changes.token_rows


def _find_own_rows(layer: str, base: Tensor, changes: AdapterChanges) -> TokenRows:
    table, trained = changes.weights.get(f"{layer}.weight", base), changes.token_rows.get(layer)
    is_own = torch.ones(changes.token_count, dtype=torch.bool)
    common = min(len(base), changes.token_count)
    pieces = zip(table[:common].split(_ROWS_AT_ONCE), base[:common].split(_ROWS_AT_ONCE), strict=True)
    is_own[:common] = torch.cat([(saved != held).any(1) for saved, held in pieces])
    if trained is not None:
        is_own[trained.tokens] = True
    tokens = is_own.nonzero()[:, 0]
    rows = table[tokens.clamp(max=len(table) - 1)]
    if len(table) < changes.token_count:
        # transformers draws a new token's row from very close to the mean of the others.
        rows = rows.float()
        rows[tokens >= len(table)] = table.mean(0, dtype=torch.float32)
    if trained is not None:
        rows = rows.float()
        rows[torch.searchsorted(tokens, trained.tokens)] = trained.rows
    return TokenRows(tokens, rows)


def _whole_table(base: Tensor, own: TokenRows, token_count: int) -> Tensor:
    if len(own.tokens) == token_count:
        return own.rows
    table = base[torch.arange(token_count).clamp(max=len(base) - 1)]
    table = table.to(torch.promote_types(base.dtype, own.rows.dtype))
    table[own.tokens] = own.rows.to(table.dtype)
    return table
