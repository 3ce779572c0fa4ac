"""What a text task has in place of a pipeline, where transformers 5 has none."""

import threading
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class TextModel:
    model: Any
    tokenizer: Any
    task: str  # as it was given, such as translation_en_to_de
    # A tokenizer keeps a call's truncation and language as its own state.
    tokenizing: threading.Lock = field(default_factory=threading.Lock)
