"""Writes the checkpoints of benchmarks/peers/families.py, and each in Q8_0 through llama.cpp's converter."""

import sys
from pathlib import Path
from typing import Any

import convert_hf_to_gguf as converter  # type: ignore[import-not-found]
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig

from benchmarks.peers.families import FAMILIES
from benchmarks.random_weights import random_tensors, without_weights


def write_shape(fields: dict[str, Any], folder: Path) -> None:
    """transformers saves the weights under the names that published checkpoints have."""
    model = without_weights(AutoConfig.for_model(**fields, tie_word_embeddings=True))
    tensors = random_tensors(model, "cpu")
    model.load_state_dict({name: tensors[name] for name in tensors if "lm_head" not in name}, False, True)
    model.tie_weights()
    model.save_pretrained(folder)
    words = {str(token): token for token in range(fields["vocab_size"])}
    Tokenizer(WordLevel(words, "0")).save(str(folder / "tokenizer.json"))


@torch.inference_mode()
def convert(folder: Path, file: Path) -> None:
    """With no tokenizer, as the rows pass tokens' numbers, and with one matrix for q, k and v."""
    fields = converter.ModelBase.load_hparams(folder, False)
    kind = converter.get_model_class(fields["architectures"][0])
    kind.set_vocab, kind.no_mtp = kind._set_vocab_none, True
    part, q8 = file.with_suffix(".part"), converter.gguf.LlamaFileType.MOSTLY_Q8_0
    # With fewer tensors, llama.cpp reserves too little for the graph of a mixture of experts, and aborts.
    writer = kind(folder, q8, part, fuse_qkv=not fields.get("num_local_experts"))
    writer.gguf_writer.add_vocab_size(fields["vocab_size"])
    writer.write()
    part.rename(file)


def main(peers: Path) -> None:
    for family in FAMILIES:
        folder, file = family.folder(peers), peers / f"llama.cpp/models/{family.key}-Q8_0.gguf"
        if isinstance(family.source, dict) and not (folder / "tokenizer.json").exists():
            write_shape(family.source, folder)
        if not file.exists():
            convert(folder, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
