"""Files name and arrange weights as their makers did. transformers knows how each becomes its modules'."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import LazyTensors, StoredTensors
from handrail.engine.models.bitsandbytes import read_matrix
from handrail.engine.ops.matrices import as_floats

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Sources = list[tuple[str, str]]  # a stored name, and the pattern of a converter that it matched


def module_tensors(model: "PreTrainedModel", stored: Mapping[str, Tensor]) -> LazyTensors:
    """What `from_pretrained` would load, by the names of `model.state_dict()`, converted when asked for.

    The model's layers may be exchanged afterwards. Tensors that it has no place for are left out.
    """
    from transformers.core_model_loading import dot_natural_key

    names = _Names(model)
    described: dict[str, list[str]] = defaultdict(list)  # a weight -> what describes its quantisation
    for name in stored:
        layer, is_part, part = name.partition(".weight.")
        if is_part and f"{layer}.weight" in stored:
            described[f"{layer}.weight"].append(f".{part}")
        else:
            described[name].append("")
    # A conversion may keep a weight's name, and a live model's weights have been through it.
    is_live = not isinstance(stored, StoredTensors) and described.keys() <= names.held.keys()
    readers: dict[str, Callable[[], Tensor]] = {}
    converted: dict[str, _Sources] = defaultdict(list)
    for name in sorted(described, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = (name, None) if is_live else names.find(name)
        if target in names.held and pattern is not None:
            converted[target].append((name, pattern))
        elif target in names.held and target not in readers:
            readers |= {target + part: partial(stored.__getitem__, name + part) for part in described[name]}
    untouched = copy.deepcopy(model) if converted else model  # a conversion may look up shapes in it
    for first, sources in converted.items():
        patterns = names.converters[sources[0][1]].target_patterns
        for target in (first.replace(patterns[0], pattern) for pattern in patterns):
            readers[target] = partial(_convert, untouched, names, stored, sources, first, target)
    return LazyTensors(readers)


def current_name(model: "PreTrainedModel") -> Callable[[str], str]:
    """For the name of a weight, or that of a layer and a dot, as an older transformers spelled it."""
    names = _Names(model)

    def rename(name: str) -> str:
        ending = "weight" if name.endswith(".") else ""
        if name + ending in names.held:
            return name
        target, pattern = names.find(name + ending)
        return name if pattern is not None else target.removesuffix(ending)

    return rename


class _Names:
    def __init__(self, model: "PreTrainedModel") -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        transforms = get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self.held = dict.fromkeys(model.state_dict(), True)
        self.converters = {pattern: one for one in converters for pattern in one.source_patterns}
        self._rename = partial(
            rename_source_key,
            weight_renamings=renamings,
            weight_converters=converters,
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=self.held,
        )

    def find(self, name: str) -> tuple[str, str | None]:
        """The first weight that a stored one goes into, and the pattern of its converter if it needs one."""
        target, pattern = self._rename(name)
        return (name, None) if target not in self.held and name in self.held else (target, pattern)


def _convert(
    model: "PreTrainedModel",
    names: _Names,
    stored: Mapping[str, Tensor],
    sources: _Sources,
    first: str,
    target: str,
) -> Tensor:
    converter = copy.deepcopy(names.converters[sources[0][1]])
    for name, pattern in sources:
        converter.add_tensor(first, name, pattern, as_floats(read_matrix(stored, name)))  # type: ignore[arg-type]
    try:
        made = converter.convert(first, model=model, config=model.config)[target]
    except (RuntimeError, ValueError, KeyError) as error:
        raise HandrailError(f"The checkpoint's weights do not make up '{target}': {error}") from error
    return cast(Tensor, made[0] if isinstance(made, list) else made)
