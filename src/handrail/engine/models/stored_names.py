"""Files name and arrange weights as their makers did. transformers knows how each becomes its modules'."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.engine.checkpoint_files import LazyTensors, is_from_files, reader_of
from handrail.engine.models.quantised.readers import ExpertsReader, read_matrix
from handrail.engine.ops.matrices import Matrix, stack_matrices

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

_Sources = list[tuple[str, str]]  # a stored name, and the pattern of a converter that it matched


def module_tensors(model: "PreTrainedModel", stored: Mapping[str, Tensor]) -> LazyTensors:
    """What `from_pretrained` would load, by the names of `model.state_dict()`, converted when asked for.

    stored: with its quantised weights unpacked. Tensors that the model has no place for are left out.
    Its layers may be exchanged afterwards.
    """
    from transformers.core_model_loading import dot_natural_key

    names = _Names(model)
    buffers = dict(model.named_buffers(remove_duplicate=False))  # files lack some that a live model has
    # A conversion may keep a weight's name, and a live model's weights have been through it.
    is_live = not is_from_files(stored) and stored.keys() <= {*names.held, *buffers}
    readers: dict[str, Callable[[], Tensor]] = {}
    converted: dict[str, _Sources] = defaultdict(list)
    for name in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = (name, None) if is_live else names.find(name)
        if target in names.held and pattern is not None:
            converted[target].append((name, pattern))
        elif is_live or target in names.held:
            readers.setdefault(target, reader_of(stored, name))
    untouched = copy.deepcopy(model) if converted else model  # a conversion may look up shapes in it
    for first, sources in converted.items():
        converter = names.converters[sources[0][1]]
        if _stacks_experts(converter) and names.held[first] == 3 and sources[0][0].endswith(".weight"):
            readers[first] = ExpertsReader(partial(_open_experts, stored, converter, sources, first))
            continue
        patterns = converter.target_patterns
        for target in (first.replace(patterns[0], pattern) for pattern in patterns):
            readers[target] = partial(_convert, untouched, converter, stored, sources, first, target)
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
        self.held = {name: tensor.dim() for name, tensor in model.state_dict().items()}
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


def _stacks_experts(converter: "WeightConverter") -> bool:
    """Whether it only stacks the experts' matrices, with the outputs of those of one expert joined."""
    steps = [(type(one).__name__, getattr(one, "dim", None)) for one in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _open_experts(
    stored: Mapping[str, Tensor], converter: "WeightConverter", sources: _Sources, target: str
) -> tuple[int, Callable[[int], Matrix]]:
    """As the converter would, but an expert at a time, which keeps its codes."""
    kinds = [[name for name, matched in sources if matched == one] for one in converter.source_patterns]
    kinds = [kind for kind in kinds if kind]
    if len({*map(len, kinds)}) > 1:
        raise _misfit(target, "an expert lacks a matrix")

    def read(index: int) -> Matrix:
        try:
            return stack_matrices([read_matrix(stored, kind[index]) for kind in kinds])
        except (IndexError, RuntimeError) as error:
            raise _misfit(target, f"expert {index}: {error}") from error

    return len(kinds[0]), read


def _misfit(target: str, cause: object) -> HandrailError:
    return HandrailError(f"The checkpoint's weights do not make up '{target}': {cause}")


def _convert(
    model: "PreTrainedModel",
    converter: "WeightConverter",
    stored: Mapping[str, Tensor],
    sources: _Sources,
    first: str,
    target: str,
) -> Tensor:
    converter = copy.deepcopy(converter)
    for name, pattern in sources:
        converter.add_tensor(first, name, pattern, stored[name])  # type: ignore[arg-type]
    try:
        made = converter.convert(first, model=model, config=model.config)[target]
    except (RuntimeError, ValueError, KeyError) as error:
        raise _misfit(target, error) from error
    return cast(Tensor, made[0] if isinstance(made, list) else made)
