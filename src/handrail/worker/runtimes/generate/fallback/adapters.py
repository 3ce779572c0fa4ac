"""LoRA adapters through PEFT.

Each gets a copy of the model's modules, which shares the base's tensors until PEFT is about to overwrite
one. So an adapter may resize the vocabulary or bring its own biases, and no other notices.
"""

import copy
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters.changes import split_name
from handrail.engine.adapters.options import ACCEPTED_VALUES, check_rank
from handrail.engine.checkpoint_files import StoredTensors, read_json, reading
from handrail.worker.runtimes.generate.fallback.packed_weight import PackedWeight

# Options that alter the base model, act only through PEFT's own `generate`, or import a module by name.
_ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    **ACCEPTED_VALUES,
    "alora_invocation_tokens": (),
    "arrow_config": (),
    "layer_replication": (),
    "megatron_config": (),
}
# With the embeddings, PEFT saves their trained copy and a tied layer's rows again, and does not read those.
_SAVED_TWICE = (".modules_to_save.", ".token_adapter.trainable_tokens_delta")


def adapt_model(base: Any, folder: Path, tokenizer_size: int) -> Any:
    """transformers' model with PEFT's layers in it. Call this on the model's thread."""
    _check_config(config := read_json(folder / "adapter_config.json"))
    tensors = dict(StoredTensors(folder, "adapter_model"))
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise HandrailError(f"'{name}' holds a value that is not finite")
    model = _share_tensors(base)
    with reading("vocabulary", folder):
        _resize(model, _count_tokens(model, tensors, tokenizer_size))
    try:
        report = _attach(model, config, tensors)
    except HandrailError:
        raise
    except Exception as error:
        logging.getLogger("handrail").warning("PEFT refused the adapter in %s: %s", folder, error)
        if "size mismatch" in str(error):
            raise HandrailError("it was made for another model, or with another rank") from error
        raise HandrailError(str(error).strip().partition("\n")[0].rstrip(".")) from error
    strays = [key for key in report.unexpected_keys if not any(part in key for part in _SAVED_TWICE)]
    if strays or any(".lora_" in key for key in report.missing_keys):
        raise HandrailError("its layers are not this model's, so it was made for another")
    return model.eval()


def _check_config(config: dict[str, Any]) -> None:
    for option, accepted in _ACCEPTED_VALUES.items():
        if (value := config.get(option)) and value not in accepted:
            raise HandrailError(f"its {option} ({value!r}) is not supported", ErrorCode.UNSUPPORTED)
    if not isinstance(ranks := config.get("rank_pattern") or {}, dict):
        raise HandrailError(f"{ranks!r} does not map patterns to numbers")
    for rank in (config.get("r", 8), *ranks.values()):
        check_rank(rank)


def _share_tensors(base: Any) -> Any:
    """A plain parameter is a new object over the same memory, so that its `data` may be exchanged."""
    shared: dict[int, object] = {id(buffer): buffer.detach() for buffer in base.buffers()}
    for parameter in base.parameters():
        if isinstance(parameter, PackedWeight):  # its own copy shares all that is packed
            continue
        is_plain = type(parameter) is nn.Parameter
        shared[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False) if is_plain else parameter
    return copy.deepcopy(base, shared)


def _count_tokens(model: Any, tensors: Mapping[str, Tensor], tokenizer_size: int) -> int:
    embeddings = model.get_input_embeddings()
    tables = (embeddings, model.get_output_embeddings())
    # Only a name's last part is the same in every version of transformers.
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in tables}
    for key, tensor in tensors.items():
        layer, part = split_name(key)
        if part in ("weight", "base.weight") and layer.rpartition(".")[2] in names:
            return len(tensor)
    return max(len(embeddings.weight), tokenizer_size)


@torch.no_grad()
def _resize(model: Any, token_count: int) -> None:
    if token_count == (old_count := len(model.get_input_embeddings().weight)):
        return
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        if isinstance(layer.weight, PackedWeight):
            layer.weight.unpack()
    # transformers would draw new rows from very close to the mean, after a long wait for the covariance.
    model.resize_token_embeddings(token_count, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in layer.parameters():
            parameter[old_count:] = parameter[:old_count].mean(0)


def _attach(model: Any, config: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    import peft  # slow, and most servers have no adapter

    known = {one.name: config[one.name] for one in fields(peft.LoraConfig) if one.name in config}
    # The saved weights follow, and some ways to initialise are slow.
    known.update(inference_mode=True, init_lora_weights=True, runtime_config=peft.LoraRuntimeConfig())
    adapted = peft.PeftModel(model, peft.LoraConfig(**known))
    with ExitStack() as hooks:
        for module in adapted.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(_copy_before_writing))
        return peft.set_peft_model_state_dict(adapted, tensors)


def _copy_before_writing(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, held in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if prefix + name not in state:
            continue
        if isinstance(held, PackedWeight):
            held.unpack()
        if type(held) not in (nn.Parameter, Tensor):
            raise HandrailError(
                f"its '{prefix}{name}' would overwrite a quantised weight", ErrorCode.UNSUPPORTED
            )
        held.data = held.data.clone()
