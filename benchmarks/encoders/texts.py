"""The models, and the texts that every side embeds."""

import random
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "bert": "google-bert/bert-base-uncased"}
MAX_TOKENS = 256  # MiniLM's limit, at which every side cuts

_FEWEST_WORDS, _MOST_WORDS = 5, 160


@cache
def checkpoint(model: str) -> Path:
    files = ["*.json", "vocab.txt", "model.safetensors"]
    return Path(snapshot_download(MODELS[model], allow_patterns=files, ignore_patterns="coreml/*"))


def load_tokenizer(model: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


def make_texts(count: int, seed: int = 0) -> list[str]:
    """Runs of words from Python's own manual, from queries to passages: their lengths are log-uniform."""
    words = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
    chance, ratio = random.Random(seed), _MOST_WORDS / _FEWEST_WORDS
    lengths = [round(_FEWEST_WORDS * ratio ** (index / (count - 1))) for index in range(count)]
    chance.shuffle(lengths)
    starts = (chance.randrange(len(words) - _MOST_WORDS) for _ in lengths)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]
