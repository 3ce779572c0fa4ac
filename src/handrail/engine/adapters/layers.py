"""An adapter's updates to linear layers, with the norms before them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters.changes import AdapterChanges, LowRank, misfit
from handrail.engine.models import Network
from handrail.engine.models.projection import Projection
from handrail.engine.ops.interface import LowRankPart, Norm

_ROWS_AT_ONCE = 256


def drop_unchanged(changes: AdapterChanges, network: Network) -> None:
    """Checks the saved weights against the base's. The vocabulary's may have another number of rows."""
    tables = (f"{network.decoder.embedding_layer}.weight", f"{network.decoder.output_layer}.weight")
    for name, saved in [pair for pair in changes.weights.items() if pair[0] not in tables]:
        if name not in network.tensors:
            raise HandrailError(f"it holds '{name}', which this model lacks: it was made for another")
        if name in network.inventory.transposed:
            saved = changes.weights[name] = saved.T.contiguous()
        base = network.read_weight(name)
        if name == f"{network.decoder.output_layer}.bias" and len(base) != changes.token_count:
            raise HandrailError("the engine cannot resize an output layer's bias", ErrorCode.UNSUPPORTED)
        if saved.shape != base.shape:
            raise misfit(name, saved, base.shape)
        if torch.equal(saved.float(), base.float()):
            del changes.weights[name]
        elif not network.inventory.is_adaptable(name):
            raise HandrailError(f"the engine cannot change '{name}' for an adapter", ErrorCode.UNSUPPORTED)


def adapt_layers(changes: AdapterChanges, network: Network) -> dict[Projection, object]:
    """All but the output layer."""
    changed = {*changes.low_ranks, *(name.rpartition(".")[0] for name in changes.weights)}
    updates = {}
    for projection in dict.fromkeys(network.inventory.projections.values()):
        norm, names = own_norm(projection, changes), changed & projection.outputs.keys()
        if projection is network.decoder.output or not (norm or names):
            continue
        parts: list[LowRankPart] = []
        affine = neutral_affine(sum(map(len, projection.outputs.values())))
        for name in sorted(names):
            outputs = projection.outputs[name]
            parts += _adapt_layer(
                name, outputs.start, affine[:, outputs.start : outputs.stop], changes, network
            )
        updates[projection] = projection.linear.prepare_update(parts, unless_neutral(affine), norm)
    return updates


def _adapt_layer(
    name: str, first_output: int, affine: Tensor, changes: AdapterChanges, network: Network
) -> Iterator[LowRankPart]:
    """Fills in `affine`, the layer's own columns of its projection's."""
    weight = changes.weights.get(f"{name}.weight")
    if (low_rank := changes.low_ranks.get(name)) is not None:
        if low_rank.magnitude is not None:
            held = network.read_weight(f"{name}.weight") if weight is None else weight
            affine[0] = dora_factors(held.flatten(1), low_rank)
        if low_rank.bias is not None:
            affine[1] = low_rank.bias * affine[0]
        yield LowRankPart(first_output, low_rank.down, low_rank.up * affine[0, :, None])
    affine[1] += bias_change(name, changes, network)
    if weight is not None:
        # A whole weight passes as parts of full rank, and the base's is multiplied by zero.
        for first in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            yield LowRankPart(first_output + first, weight[rows].flatten(1).float(), affine[0, rows].diag())
        affine[0] = 0


def bias_change(layer: str, changes: AdapterChanges, network: Network) -> Tensor | float:
    saved = changes.weights.get(f"{layer}.bias")
    return 0.0 if saved is None else saved.float() - network.read_weight(f"{layer}.bias").float()


def dora_factors(weight: Tensor, low_rank: LowRank) -> Tensor:
    """[outputs]: what stretches each row of the updated weight to its trained length."""
    assert low_rank.magnitude is not None
    pieces = zip(weight.split(_ROWS_AT_ONCE), low_rank.up.split(_ROWS_AT_ONCE), strict=True)
    lengths = torch.cat([torch.addmm(rows.float(), up, low_rank.down).norm(dim=1) for rows, up in pieces])
    return torch.where(lengths > 0, low_rank.magnitude / lengths, 0)  # a padding token's row may be zeros


def own_norm(projection: Projection, changes: AdapterChanges) -> Norm | None:
    if projection.norm is None:
        return None
    layer, norm = projection.norm
    saved = {part: changes.weights.get(f"{layer}.{part}") for part in ("weight", "bias")}
    own = {part: vector.float() for part, vector in saved.items() if vector is not None}
    return replace(norm, **own) if own else None  # type: ignore[arg-type]


def neutral_affine(outputs: int) -> Tensor:
    return torch.stack([torch.ones(outputs), torch.zeros(outputs)])


def unless_neutral(affine: Tensor) -> Tensor | None:
    return None if torch.equal(affine, neutral_affine(affine.shape[1])) else affine
