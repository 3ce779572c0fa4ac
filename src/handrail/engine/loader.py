"""Loads a checkpoint's folder for the engine: the model that is served, or one that drafts for it."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, cast

import transformers

from handrail.core.errors import HandrailError
from handrail.core.specs import LOOKUP, EngineOptions, Weights
from handrail.engine import calibration
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.models import Network, build_network
from handrail.engine.models.checkpoint import Config
from handrail.engine.models.context import TRAINED_LENGTH, read_trained_length
from handrail.engine.models.quantised import check_quantisation
from handrail.engine.ops import choose_ops, fitting
from handrail.engine.ops.interface import Ops
from handrail.engine.speculation import Drafting
from handrail.system.caches import cache_folder

if TYPE_CHECKING:
    from handrail.engine.ops.native import NativeOps

DRAFT_WEIGHTS = Weights.NF4
_LEAST_CACHED_BYTES = 10**9  # a smaller checkpoint is packed in a few seconds
_VOCABULARY_SLACK = 0.02  # the sizes of one family pad the same tokens differently


def open_weights(folder: Path, ops: Ops, options: EngineOptions, *, fits: bool = False) -> StoredTensors:
    """What `ops` packs from them may come from the disk's cache, and goes there."""
    tensors = StoredTensors(folder)
    least_bytes = _LEAST_CACHED_BYTES // (10 if fits else 1)  # fitting takes about ten times as long
    if options.weight_cache_bytes and tensors.stored_bytes >= least_bytes:
        identity = f"{tensors.identity} {transformers.__version__}"  # which converts some stored weights
        if fits:
            identity += inspect.getsource(calibration) + inspect.getsource(fitting)
        ops.cache_weights(cache_folder("weights"), identity, options.weight_cache_bytes)
    return tensors


def load_network(folder: Path, config: Config, ops: Ops, options: EngineOptions) -> Network:
    """Matrices that are rounded to four bits for our CPU kernels are also calibrated."""
    is_native = ops.is_batch_invariant  # only those kernels are, and they may not have been compiled
    fits = is_native and ops.weights in (Weights.INT4, Weights.NF4) and not check_quantisation(config)
    tensors = open_weights(folder, ops, options, fits=fits)
    config = {**config, TRAINED_LENGTH: read_trained_length(folder)}
    if not fits:
        return build_network(config, tensors, ops)
    with cast("NativeOps", ops).collecting_fittable() as matrices:
        network = build_network(config, tensors, ops)
    first_token = (config.get("text_config") or config).get("bos_token_id")
    calibration.calibrate(network.decoder, matrices, first_token)
    return network


def load_drafting(options: EngineOptions, served: Config, device: str) -> Drafting:
    if options.draft_model is None:
        return Drafting(looks_up=options.draft == LOOKUP)
    try:
        config = read_config(folder := Path(options.draft))
        _check_vocabulary(config, served)
        ops = choose_ops(DRAFT_WEIGHTS, device, stored_quantised=check_quantisation(config))
        return Drafting(model=load_network(folder, config, ops, options))
    except HandrailError as error:  # with another code, or the served model would go to transformers for it
        raise HandrailError(f"The model in {options.draft} cannot draft. {error.message}") from error


def _check_vocabulary(draft: Config, served: Config) -> None:
    own, wanted = ((one.get("text_config") or one).get("vocab_size", 0) for one in (draft, served))
    if abs(own - wanted) > _VOCABULARY_SLACK * wanted:
        raise HandrailError(f"It needs the served model's tokenizer, but has {own:,} tokens, not {wanted:,}.")
