"""Model definitions. They read weights by their Hub names and compute only through `ops`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.models.checkpoint import Config, Parameters, require
from handrail.engine.models.decoder import Decoder
from handrail.engine.models.smolvlm import SmolVlmEncoder
from handrail.engine.ops.interface import Ops


class TileEncoder(Protocol):
    placeholder: int  # the token whose embeddings a tile replaces
    tile_pixels: int
    tile_tokens: int

    def __call__(self, tile: Tensor) -> Tensor:
        """[3, tile_pixels, tile_pixels] -> [tile_tokens, the decoder's width]"""


@dataclass(frozen=True, slots=True)
class Network:
    decoder: Decoder
    encoder: TileEncoder | None = None


def build_network(config: Config, tensors: Mapping[str, Tensor], ops: Ops) -> Network:
    require(config, quantization_config=None)
    root = Parameters(tensors)
    match config["model_type"]:
        case "llama":
            return Network(_decoder(config, root, root / "model", ops))
        case "smolvlm":
            decoder = _decoder(config["text_config"], root, root / "model.text_model", ops)
            return Network(decoder, SmolVlmEncoder(config, root / "model", ops))
        case other:
            message = (
                f"The engine runs 'llama' and 'smolvlm' models, not '{other}'; serve it with a handler.py."
            )
            raise HandrailError(message, ErrorCode.UNSUPPORTED)


def _decoder(config: Config, root: Parameters, own: Parameters, ops: Ops) -> Decoder:
    # As in transformers, an output layer that the checkpoint holds is used whatever the config says.
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in root.tensors
    return Decoder(config, own, own / "embed_tokens" if tied else root / "lm_head", ops)
