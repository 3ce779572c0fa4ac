"""From a checkpoint to a decoder of transformers' modules that has passed its proof, and to its tower."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from handrail.engine.models import Network
from handrail.engine.models.checkpoint import Config, LayerInventory, WeightScope
from handrail.engine.models.modules import tree
from handrail.engine.models.modules.cache import check_cached_kinds
from handrail.engine.models.modules.decoder import ModuleDecoder
from handrail.engine.models.modules.dry_run import stand_in
from handrail.engine.models.modules.picture_proof import prove_pictures, prove_text_types
from handrail.engine.models.modules.proof import prove, prove_no_leak
from handrail.engine.models.modules.seeing import SeeingDecoder
from handrail.engine.models.modules.tower import ModuleTower
from handrail.engine.models.pictures import takes_features
from handrail.engine.models.refusals import refusing_faults
from handrail.engine.models.stored_names import current_name, module_tensors
from handrail.engine.ops.interface import Ops

_Decoder = TypeVar("_Decoder", bound=ModuleDecoder)


def load_modules(config: Config, stored: Mapping[str, Tensor], ops: Ops) -> Network:
    """A tower is proved when it is first given a picture, as that takes a processor's output."""
    with refusing_faults():
        model = tree.build_modules(config, ops.place(torch.empty(0)).dtype)
        root = tree.untangle(model, WeightScope(module_tensors(model, stored), ops, LayerInventory()))
        sees = tree.has_tower(config) and takes_features(model)
        kind, rename = (SeeingDecoder, current_name(model)) if sees else (ModuleDecoder, str)
        dry = _build_dry(kind, config, root)
        prove(dry, dry.score_plainly)
        if isinstance(dry, SeeingDecoder):
            prove_text_types(dry)
        decoder = kind(model, root)
        if dry.length_cache is not None:
            decoder.tell_cache_length()
        prove_no_leak(decoder)
    if ops.is_batch_invariant:  # only our CPU kernels are, and they may not have been compiled
        from handrail.engine.models.lowering import lower

        lower(decoder)
    tower = None
    if isinstance(decoder, SeeingDecoder):
        decoder.is_batch_invariant = False  # a step with a picture is not lowered
        tower = ModuleTower(
            decoder, partial(prove_pictures, partial(_build_dry, SeeingDecoder, config, root))
        )
    return Network(decoder, tower, root.inventory, rename, root.tensors, ops)


def _build_dry(kind: type[_Decoder], config: Config, root: WeightScope) -> _Decoder:
    model = tree.build_modules(config, torch.float32)
    check_cached_kinds(model.config)
    decoder = kind(model, stand_in(model, root))
    if decoder.reads_cache_length():
        decoder.tell_cache_length()
    return decoder
