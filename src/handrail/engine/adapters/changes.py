"""What an adapter's tensors stand for, by the network's own names, as PEFT would load them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters.options import is_copied, rank_and_scale, trained_tokens
from handrail.engine.models import Network
from handrail.engine.models.checkpoint import Config

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.*?)"
    r"(?P<wrappers>(?:\.(?:token_adapter|base_layer|original_module|modules_to_save))*)"
    r"\.(?:lora_(?:embedding_)?(?P<matrix>A|B|magnitude_vector)(?:\.weight)?|(?P<part>lora_B\.bias|\w+))"
)
_LOW_RANK_PARTS = {"A", "B", "magnitude_vector", "lora_B.bias"}
_TOKEN_ROWS = "trainable_tokens_delta"  # despite its name, these rows replace the tokens' own


class LowRank(NamedTuple):
    """float32. The layer's weight becomes `weight + up @ down`, and embeddings count as its columns."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale multiplied in, as in the bias
    bias: Tensor | None = None  # [outputs]
    magnitude: Tensor | None = None  # [outputs]: DoRA stretches each row of the new weight to this length


class TokenRows(NamedTuple):
    tokens: Tensor  # int64 [count]
    rows: Tensor  # [count, width]


@dataclass(frozen=True, slots=True)
class AdapterChanges:
    token_count: int
    weights: dict[str, Tensor] = field(default_factory=dict)  # in place of the base's of the same names
    low_ranks: dict[str, LowRank] = field(default_factory=dict)  # by layer, as below
    token_rows: dict[str, TokenRows] = field(default_factory=dict)

    def digest(self) -> bytes:
        digest = sha256(str(self.token_count).encode())
        weights = [(name, (weight,)) for name, weight in self.weights.items()]
        for name, tensors in (*weights, *self.low_ranks.items(), *self.token_rows.items()):
            for index, tensor in enumerate(tensors):
                if tensor is not None:
                    digest.update(f"{name} {index} {tensor.dtype} {tensor.shape}".encode())
                    digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.digest()


def split_name(name: str) -> tuple[str, str]:
    """The layer and the part of it. The base's own, seen through one of PEFT's wrappers, is `base.PART`."""
    if not (match := _TENSOR_NAME.fullmatch(name)):
        raise HandrailError(f"it holds '{name}', which belongs to no layer")
    is_base = match["wrappers"].endswith(("base_layer", "original_module"))
    return match["layer"], match["matrix"] or f"{'base.' * is_base}{match['part']}"


class _StoredLayer:
    def __init__(
        self, spellings: tuple[str, str], keys: dict[str, str], tensors: Mapping[str, Tensor]
    ) -> None:
        self.name = spellings[0]
        self.spellings = spellings
        self.keys = keys  # by part
        self._tensors = tensors

    def read(self, part: str) -> Tensor:
        tensor = self._tensors[self.keys[part]].detach().cpu().contiguous()
        if not tensor.isfinite().all():
            raise HandrailError(f"'{self.keys[part]}' holds a value that is not finite")
        return tensor

    def floats(self, part: str, *shape: int) -> Tensor:
        """Those of a convolution come with more dimensions."""
        tensor = self.read(part).float()
        if tensor.dim() == 4:
            tensor = tensor.flatten(len(shape) - 1)
        if tensor.shape != shape:
            raise misfit(self.keys[part], tensor, shape)
        return tensor


def misfit(name: str, tensor: Tensor, shape: tuple[int, ...]) -> HandrailError:
    found = f"'{name}' has the shape {list(tensor.shape)}, not {list(shape)}"
    return HandrailError(f"{found}: it was made for another model, or with another rank")


def read_changes(
    config: Config, tensors: Mapping[str, Tensor], network: Network, tokenizer_size: int
) -> AdapterChanges:
    layers, decoder = _group_by_layer(tensors, network), network.decoder
    tables = _read_tables(config, layers, network)
    # PEFT grows the vocabulary for a longer tokenizer, whether or not the new rows were saved.
    count = next((len(one) for one in tables.values()), max(decoder.vocabulary_size, tokenizer_size))
    changes = AdapterChanges(count, tables)
    for name, layer in layers.items():
        if layer.keys.keys() & _LOW_RANK_PARTS:
            changes.low_ranks[name] = _read_low_rank(config, layer, *_measure(layer, network, count))
        if _TOKEN_ROWS in layer.keys and name in (decoder.embedding_layer, decoder.output_layer):
            tokens = trained_tokens(config, layer.spellings, count)
            rows = layer.floats(_TOKEN_ROWS, len(tokens), decoder.width)
            changes.token_rows[name] = TokenRows(torch.tensor(tokens, dtype=torch.int64), rows)
            del layer.keys[_TOKEN_ROWS]
        for part in sorted(layer.keys.keys() - _LOW_RANK_PARTS):
            # Where both are saved, a trained copy is used in place of the base's.
            if (bare := part.removeprefix("base.")) == part or bare not in layer.keys:
                changes.weights[f"{name}.{bare}"] = layer.read(part)
    if decoder.is_tied and decoder.embedding_layer in changes.token_rows:
        changes.token_rows.setdefault(
            network.decoder.output_layer, changes.token_rows[decoder.embedding_layer]
        )
    return changes


def _group_by_layer(tensors: Mapping[str, Tensor], network: Network) -> dict[str, _StoredLayer]:
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(tensors):
        stored_name, part = split_name(key)
        keys[stored_name][part] = key
    layers = {}
    for stored_name, parts in keys.items():
        name = network.current_name(f"{stored_name}.").removesuffix(".")
        if not network.inventory.is_unused(f"{name}."):
            layers[name] = _StoredLayer((name, stored_name), parts, tensors)
    return layers


def _read_tables(config: Config, layers: dict[str, _StoredLayer], network: Network) -> dict[str, Tensor]:
    """Takes the whole embeddings and output weights out of `layers`. Tied ones may be saved as one."""
    names, tables, shared = (network.decoder.embedding_layer, network.decoder.output_layer), {}, None
    for layer in (layers[name] for name in names if name in layers):
        for part in ("base.weight", "weight"):
            if part in layer.keys:
                tables[f"{layer.name}.weight"] = table = layer.read(part)
                if shared is None and (part != "weight" or not is_copied(config, layer.spellings)):
                    shared = table
                shape = (*next(iter(tables.values())).shape[:1], network.decoder.width)
                if table.shape != shape or not len(table):
                    raise misfit(layer.keys[part], table, shape)
                del layer.keys[part]
    if network.decoder.is_tied and shared is not None:
        return {f"{name}.weight": shared for name in names} | tables
    return tables


def _measure(layer: _StoredLayer, network: Network, token_count: int) -> tuple[int, int]:
    """Its outputs and its inputs."""
    if layer.name == network.decoder.embedding_layer:
        return network.decoder.width, token_count
    if not network.inventory.takes_updates(layer.name):
        message = f"it changes '{layer.spellings[1]}', which is no plain linear layer of this model"
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    if layer.name == network.decoder.output_layer:
        return token_count, network.decoder.width
    projection = network.inventory.projections[layer.name]
    return len(projection.outputs[layer.name]), projection.inputs


def _read_low_rank(config: Config, layer: _StoredLayer, outputs: int, inputs: int) -> LowRank:
    parts, name = layer.keys.keys(), layer.spellings[1]
    if not {"A", "B"} <= parts:
        raise HandrailError(f"it has only one of the two matrices of '{name}'")
    if (is_dora := "magnitude_vector" in parts) != bool(config.get("use_dora")):
        raise HandrailError(f"its use_dora is {not is_dora}, but '{name}' was not saved so")
    rank, scale = rank_and_scale(config, layer.spellings)
    return LowRank(
        layer.floats("A", rank, inputs),
        layer.floats("B", outputs, rank) * scale,
        layer.floats("lora_B.bias", outputs) * scale if "lora_B.bias" in parts else None,
        layer.floats("magnitude_vector", outputs) if is_dora else None,
    )
