"""Whether anything can read an encoder's rows at padded positions, which the engine would rather skip."""

from typing import Any

from torch import Tensor

from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.modifications import check_class, check_module

# Their classifiers read the first row, or a mean under the mask.
_CLASSIFIERS = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert"),
    *("mpnet", "roberta", "xlm-roberta"),
}
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}


def is_pooled(reader: Any, model: Any, mask: Tensor | None) -> bool:
    """Whether `reader` is a library's own model, unchanged, that reads only the rows under the mask."""
    kind = type(reader)
    if kind.__module__.startswith("sentence_transformers."):
        first, *others = (type(one).__name__ for one in reader.children())
        pools = first == "Transformer" and others[:1] == ["Pooling"] and set(others[1:]) <= _AFTER_POOLING
    else:
        classifies = kind.__name__.endswith("ForSequenceClassification")
        has_first_rows = mask is None or bool(mask[:, 0].all())
        pools = classifies and model.config.model_type in _CLASSIFIERS and has_first_rows
    return pools and _is_unchanged(reader, model)


def _is_unchanged(module: Any, encoder: Any) -> bool:
    if module is encoder:
        return True
    kind = type(module)
    if not kind.__module__.startswith(("sentence_transformers.", "torch.", "transformers.")):
        return False
    try:
        check_class(kind)
        check_module("", module)
    except FallbackError:
        return False
    return all(_is_unchanged(child, encoder) for child in module.children())
