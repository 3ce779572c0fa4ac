"""Turns the config and weights of a PEFT LoRA adapter into updates for one network.

The network itself never changes, so rows of the base and of any adapters share a batch.
"""

from collections.abc import Mapping

from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.adapters.changes import AdapterChanges, LowRank, read_changes
from handrail.engine.adapters.layers import adapt_layers, drop_unchanged
from handrail.engine.adapters.options import check_options
from handrail.engine.adapters.vocabulary import adapt_vocabulary
from handrail.engine.models import Network
from handrail.engine.models.checkpoint import Config
from handrail.engine.models.projection import Adapter
from handrail.engine.ops.interface import Role


def build_adapter(
    config: Config, tensors: Mapping[str, Tensor], network: Network, tokenizer_size: int = 0
) -> Adapter:
    """`tokenizer_size` is that of the adapter's own tokenizer, if it has one."""
    check_options(config)
    changes = read_changes(config, tensors, network, tokenizer_size)
    if not (changes.weights or changes.low_ranks or changes.token_rows):
        raise HandrailError("it changes no layer that this model uses")
    return _apply(changes, network)


def assemble_adapter(matrices: Mapping[str, tuple[Tensor, Tensor]], network: Network) -> Adapter:
    """For each layer, the `down` and `up` of a `LowRankPart`, contiguous and on the CPU."""
    low_ranks = {name: LowRank(*pair) for name, pair in matrices.items()}
    return _apply(AdapterChanges(network.decoder.vocabulary_size, low_ranks=low_ranks), network)


def _apply(changes: AdapterChanges, network: Network) -> Adapter:
    digest, inventory = changes.digest(), network.inventory
    drop_unchanged(changes, network)
    embeddings, output, output_updates = adapt_vocabulary(changes, network)
    updates = adapt_layers(changes, network) | output_updates
    plain = {name: weight.float() for name, weight in changes.weights.items() if name in inventory.plain}
    roles = {projection.role for projection in updates} | {inventory.plain[name] for name in plain}
    return Adapter(digest, updates, embeddings, output, plain, Role.VISION in roles)
