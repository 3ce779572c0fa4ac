"""Writes a checkpoint as OpenVINO's files: a language model at each width, or a vision tower."""

import shutil
import sys
from pathlib import Path
from typing import Any

import nncf  # type: ignore[import-not-found]
import openvino  # type: ignore[import-not-found]
import torch
from optimum.exporters.openvino import main_export  # type: ignore[import-not-found]
from optimum.intel import OVConfig  # type: ignore[import-not-found]
from transformers import AutoConfig, AutoModel

MODEL_FILE = "openvino_model.xml"
INT8 = {"mode": nncf.CompressWeightsMode.INT8_ASYM}
# Its usual groups of 128 do not divide these models' widths; 64 is the largest that does.
INT4 = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": 64, "ratio": 1.0}


class Tower(torch.nn.Module):
    """From a tile's pixels to the decoder's embeddings, with no mask since a frame has no padding."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision, self.connector = model.vision_model, model.connector

    def forward(self, pixels: torch.Tensor) -> Any:
        embeddings = self.vision.embeddings
        hidden = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        hidden = self.vision.encoder(hidden + embeddings.position_embedding.weight).last_hidden_state
        return self.connector(self.vision.post_layernorm(hidden))


def export_tower(source: str, folder: Path) -> None:
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    side = model.config.vision_config.image_size
    pixels = torch.zeros(1, 3, side, side)
    with torch.no_grad():
        tower = openvino.convert_model(Tower(model).eval(), example_input=pixels, input=list(pixels.shape))
    openvino.save_model(tower, folder / MODEL_FILE)


def compress(source: Path, folder: Path, options: dict[str, Any]) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    model = nncf.compress_weights(openvino.Core().read_model(source / MODEL_FILE), **options)
    openvino.save_model(model, folder / MODEL_FILE)


def main(source: str, folder: Path) -> None:
    whole = folder / "16bit"
    sees = hasattr(AutoConfig.from_pretrained(source), "vision_config")
    if not (whole / MODEL_FILE).exists():
        if sees:
            export_tower(source, whole)
        else:
            main_export(source, whole, task="text-generation-with-past", ov_config=OVConfig(dtype="fp16"))
    for width, options in ({"int8": INT8} if sees else {"int8": INT8, "int4": INT4}).items():
        if not (folder / width / MODEL_FILE).exists():
            compress(whole, folder / width, options)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
