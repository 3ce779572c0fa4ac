"""Fills a model on the meta device from a checkpoint, one tensor at a time, and packs its matrices."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import reader_of
from handrail.engine.models.checkpoint import WeightScope
from handrail.engine.models.modules.experts import find_experts, name_stacks, pack_experts
from handrail.engine.models.modules.tree import initialise_absent, match_precise, read_like, set_tensor
from handrail.engine.models.quantised import QuantisedReader
from handrail.engine.ops.interface import Role
from handrail.engine.ops.matrices import Matrix, as_floats
from handrail.engine.ops.reference import TorchOps
from handrail.worker.runtimes.generate.fallback.packed_weight import (
    PACKED_EXPERTS,
    PackedForms,
    PackedWeight,
)

_ROUTER = re.compile(r"\.(router(\.\w+)?|gate)\.weight$")
_MOST_EXPERTS = 1024  # a wider layer that is called a gate is an MLP's
_TOWER = re.compile(r"vision|visual|projector|connector")


def fill_model(model: Any, root: WeightScope, *, keeps_codes: bool) -> None:
    """keeps_codes: the checkpoint has matrices that stay in four bits."""
    like = root.ops.place(torch.empty(0))
    sources = _find_sources(model, root)
    optional = re.compile("|".join(model._keys_to_ignore_on_load_missing or ()) or "$^")
    absent = {
        name for name, source in sources.items() if source not in root.tensors and optional.search(name)
    }
    initialise_absent(model, sources.keys() - absent)
    # torch would multiply by the same floats, so there is nothing to gain.
    packs = keeps_codes or not (isinstance(root.ops, TorchOps) and root.ops.weights is Weights.EXACT)
    if packs:
        _fill_experts(model, root, like)
    tied, precise = defaultdict(list), match_precise(model, like.dtype)
    for name, source in sources.items():
        if (empty := model.get_parameter_or_buffer(name)).is_meta:
            tied[source].append((name, empty))
    # The largest first, while there is room beside them.
    for source, uses in sorted(tied.items(), key=lambda item: -item[1][0][1].numel()):
        names, empty = [name for name, _ in uses], uses[0][1]
        empty = empty.float() if precise.search(source) else empty
        tensor = _pack(model, root, source, names, empty) if packs and empty.dtype is like.dtype else None
        if tensor is None:
            tensor = _read(root, source, empty)
        for name in names:
            set_tensor(model, name, tensor)
            tensor = model.get_parameter_or_buffer(name)
    for name, tensor in [*model.named_parameters(), *model.named_buffers(remove_duplicate=False)]:
        if tensor.device != like.device:
            set_tensor(model, name, tensor.to(like.device))


def _find_sources(model: Any, root: WeightScope) -> dict[str, str]:
    """For each weight, the name to read. As in transformers, weights whose values differ are not tied."""
    sources, stored = {name: name for name in model.state_dict()}, root.tensors
    groups = defaultdict(list)
    for name, first in model.all_tied_weights_keys.items():
        groups[first].append(name)
    for first, others in groups.items():
        source = next((name for name in (first, *others) if name in stored), first)
        for name in (first, *others):
            if name == source or name not in stored or torch.equal(stored[name], stored[source]):
                sources[name] = source
            else:
                model.all_tied_weights_keys.pop(name)
    return sources


def _fill_experts(model: Any, root: WeightScope, like: Tensor) -> None:
    for layer, module in find_experts(model):
        experts = pack_experts(module, root / layer)
        for part in name_stacks(module):
            name, empty = f"{layer}.{part}", getattr(module, part)
            forms = PackedForms(partial(_read, root, name, empty), experts=experts)
            set_tensor(model, name, PackedWeight.wrap(forms, empty.shape, like))
        module.config._experts_implementation = PACKED_EXPERTS


def _pack(model: Any, root: WeightScope, source: str, names: list[str], empty: Tensor) -> Tensor | None:
    """None for what is neither a linear layer's matrix nor the tokens' embeddings."""
    owners = [model.get_submodule(name.removesuffix(".weight")) for name in names if name.endswith(".weight")]
    layer = next((one for one in owners if isinstance(one, nn.Linear | Conv1D)), None)
    # Models cut up and resize their tables of positions, which are small.
    is_large = 2 * empty.shape[:1].numel() > model.config.get_text_config(decoder=True).vocab_size
    is_table = any(isinstance(one, nn.Embedding) for one in owners) and (is_large or layer is not None)
    if empty.dim() != 2 or not (layer or is_table):
        return None
    is_transposed, is_coded = isinstance(layer, Conv1D), isinstance(_reader(root, source), QuantisedReader)
    outputs, inputs = empty.shape[:: -1 if is_transposed else 1]
    forms = PackedForms(partial(_read, root, source, empty), is_transposed=is_transposed)
    if is_transposed and is_coded:  # codes are [outputs, inputs] for every kind of layer
        forms.read = lambda: _read(root, source, empty.T).T
    if is_table:
        forms.table = (forms.read() if is_coded else root.read(source, *empty.shape)).to(root.ops.device)

    def read() -> list[Matrix]:
        if is_transposed and not is_coded:
            return [root.read(source, inputs, outputs).T.contiguous()]
        return [root.read_matrix(source, outputs, inputs) if forms.table is None else forms.table]

    if layer:
        own = replace(root, role=_choose_role(model, layer, source, outputs))
        forms.linear = own.register(
            read, inputs, None, None, {source.removesuffix(".weight"): outputs}
        ).linear
    weight: Tensor = PackedWeight.wrap(forms, empty.shape, root.ops.place(torch.empty(0)))
    return weight


def _reader(root: WeightScope, name: str) -> object:
    return reader_of(root.tensors, name) if name in root.tensors else None


def _read(root: WeightScope, name: str, empty: Tensor) -> Tensor:
    with torch.inference_mode(False):  # it may be needed first inside such a block, and is kept
        if isinstance(_reader(root, name), QuantisedReader):
            return as_floats(root.read_matrix(name, *empty.shape)).to(root.ops.device, empty.dtype)
        return read_like(root, name, empty).to(root.ops.device)


def _choose_role(model: Any, layer: nn.Module, name: str, outputs: int) -> Role:
    if layer is model.get_output_embeddings():
        return Role.OUTPUT
    if _ROUTER.search(name) and outputs <= _MOST_EXPERTS:
        return Role.ROUTER
    return Role.VISION if _TOWER.search(name) else Role.DECODER
