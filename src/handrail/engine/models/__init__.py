"""Builds a model for the engine: on fused layers if they implement it, or else on transformers' modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.checkpoint_files import LazyTensors, reader_of
from handrail.engine.models import llava
from handrail.engine.models.checkpoint import Config, LayerInventory, WeightScope, unsupported
from handrail.engine.models.decoder import Decoder
from handrail.engine.models.fused import DECODER_TYPES, FusedDecoder
from handrail.engine.models.pictures import TileEncoder, Tower
from handrail.engine.models.quantised import unpack
from handrail.engine.models.smolvlm import SmolVlmEncoder
from handrail.engine.ops.interface import Ops, Role


@dataclass(frozen=True, slots=True)
class Network:
    decoder: Decoder
    encoder: Tower | None
    inventory: LayerInventory
    current_name: Callable[[str], str]  # of a weight that a file may spell in an older way
    tensors: Mapping[str, Tensor]  # the checkpoint's, by their current names
    ops: Ops
    why_not_fused: str = ""

    @property
    def description(self) -> str:
        return ", as ".join(filter(None, (self.decoder.description, self.why_not_fused)))

    def read_weight(self, name: str) -> Tensor:
        """With the checkpoint's values, however the engine holds it; on the CPU."""
        if name == f"{self.decoder.output_layer}.weight" and name not in self.tensors:
            return self.decoder.embeddings.cpu()
        return self.tensors[name].cpu()


@dataclass(frozen=True, slots=True)
class _ModelDefinition:
    decoder_prefix: str
    encoder: Callable[[Config, WeightScope], TileEncoder] | None = None
    current_name: Callable[[str], str] = str


_DEFINITIONS = {
    **dict.fromkeys(DECODER_TYPES, _ModelDefinition("model")),
    "idefics3": _ModelDefinition("model.text_model", SmolVlmEncoder),
    "smolvlm": _ModelDefinition("model.text_model", SmolVlmEncoder),
    "llava": _ModelDefinition("model.language_model", llava.LlavaEncoder, llava.current_name),
    "llava_next": _ModelDefinition("model.language_model", llava.LlavaNextEncoder, llava.current_name),
}


def has_fused_layers(config: Config) -> bool:
    return str(config.get("model_type")) in _DEFINITIONS


def check_architecture(config: Config) -> None:
    """Needs only what config.json itself says."""
    if not has_fused_layers(config):
        from handrail.engine.models.modules.tree import find_model_class

        find_model_class(config)
        return
    for name in config.get("architectures") or ():
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise unsupported("architecture", name)


def build_network(config: Config, tensors: Mapping[str, Tensor], ops: Ops) -> Network:
    """Raises an error with the code UNSUPPORTED for a model that it would not compute faithfully."""
    check_architecture(config)
    if not has_fused_layers(config):
        reason = f"there are no fused layers for {config['model_type']}"
    else:
        try:
            return build_fused_network(config, tensors, ops)
        except HandrailError as error:
            if error.code is not ErrorCode.UNSUPPORTED:
                raise
            reason = error.clause.replace("the engine does not", "the fused layers do not")
    return replace(build_module_network(config, tensors, ops), why_not_fused=reason)


def build_fused_network(config: Config, tensors: Mapping[str, Tensor], ops: Ops) -> Network:
    definition, tensors = _DEFINITIONS[config["model_type"]], unpack(config, tensors)
    renamed = {definition.current_name(name): reader_of(tensors, name) for name in tensors}
    root = WeightScope(LazyTensors(renamed), ops, LayerInventory())
    text = config["text_config"] if definition.encoder else config
    # The small part first, so that an option of its own is refused before the long wait for the decoder.
    encoder = (
        definition.encoder(config, replace(root, role=Role.VISION) / "model") if definition.encoder else None
    )
    tied = any(part.get("tie_word_embeddings") for part in (config, text))
    decoder = FusedDecoder(text, root / definition.decoder_prefix, root, tied=tied)
    return Network(decoder, encoder, root.inventory, definition.current_name, root.tensors, ops)


def build_module_network(config: Config, tensors: Mapping[str, Tensor], ops: Ops) -> Network:
    """On transformers' own modules. Raises an error with the code UNSUPPORTED if they fail the proof."""
    from handrail.engine.models.modules.loading import load_modules  # it imports transformers' models

    return load_modules(config, unpack(config, tensors), ops)
