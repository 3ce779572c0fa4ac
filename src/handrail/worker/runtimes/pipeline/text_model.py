"""What a text task has in place of a pipeline, where transformers 5 has none."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class TextModel:
    model: Any
    tokenizer: Any
    task: str  # as it was given, such as translation_en_to_de
