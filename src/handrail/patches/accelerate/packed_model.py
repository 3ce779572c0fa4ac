"""The engine's counterpart of one live model, for as long as that does not change."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.core.specs import Acceleration, Weights
from handrail.engine.budget import divide_cache, refusing_overflow
from handrail.engine.engine import Engine, capacity_within
from handrail.engine.loader import load_drafting
from handrail.engine.models import build_network
from handrail.engine.models.fused import FusedDecoder
from handrail.engine.ops.reference import TorchOps
from handrail.engine.stats import StatsReporter
from handrail.engine.vision_cache import VisionCache
from handrail.patches.accelerate.adapters import LiveAdapters
from handrail.patches.accelerate.fallback import FallbackError, raise_if_signalled, reason_for
from handrail.patches.accelerate.fingerprints import TensorFingerprint
from handrail.patches.accelerate.shared_engine import SharedEngine
from handrail.patches.accelerate.snapshot import ModelSnapshot, check_against_config
from handrail.patches.accelerate.weights import check_room, choose_live_ops, find_device, live_tensors

_RUNNING_ROWS = 256  # all the rows of a call run together, and a handler's batch may be large
_Packed = TypeVar("_Packed")


class PackedModel:
    """A call keeps the one that it began with. It does not keep the user's model alive."""

    def __init__(
        self, model: Any, snapshot: ModelSnapshot, acceleration: Acceleration, stats: StatsReporter
    ) -> None:
        device, options = find_device(snapshot), acceleration.options
        check_against_config(model, snapshot.structure)
        self.dtype = model.get_input_embeddings().weight.dtype
        ops = choose_live_ops(options.weights, device, self.dtype, is_quantised=bool(snapshot.quant_states))
        if device.type == "cpu" and not (isinstance(ops, TorchOps) and ops.weights is Weights.EXACT):
            check_room(snapshot, ops.weights)
        # With --overlap the user's code may edit a weight while the engine is reading it.
        self.is_private = acceleration.overlaps and device.type == "cpu"
        # The class and the layers themselves say these.
        config = model.config.to_dict() | {
            "architectures": [type(model).__name__],
            "quantization_config": None,
        }
        network = build_network(config, live_tensors(snapshot, copies=self.is_private), ops)
        if isinstance(network.decoder, FusedDecoder):  # a cast of the model rounds these too
            frequencies = model.get_decoder().rotary_emb.inv_freq
            network.decoder.rotary.frequencies = frequencies.detach().float().cpu().clone()
        drafting = load_drafting(options, config, str(device))
        kv_bytes, vision_bytes = divide_cache(options.cache_bytes, network, drafting, is_guest=True)
        self.capacity = capacity_within(kv_bytes, network, drafting, _RUNNING_ROWS)
        self.engine = Engine(network, self.capacity, drafting)
        self.shared_engine = SharedEngine(self.engine, stats)
        self.adapters = LiveAdapters(network)
        self.vision_cache = VisionCache(vision_bytes)
        self.is_exact = ops.weights in (Weights.AUTO, Weights.EXACT)
        self.description = f"{ops.weights.value} weights, {ops.description}, {network.description}"


class PackCacheEntry(Generic[_Packed]):
    """A state of a model, and its packed form or the reason why it has none."""

    def __init__(
        self,
        snapshot: ModelSnapshot,
        build: Callable[[Callable[[ModelSnapshot], bool]], _Packed],
        read_live: Sequence[Tensor] = (),
    ) -> None:
        """`build` is given `matches`, to time it. `read_live`: tensors of which it makes no copy."""
        device = find_device(snapshot)
        self._structure = snapshot.structure
        self.fingerprint = TensorFingerprint(snapshot.watched, read_live)
        self._outcome: _Packed | str
        try:
            # Some constructors draw numbers, even for the meta device.
            with refusing_overflow(device), torch.random.fork_rng(devices=[]):
                self._outcome = build(self.matches)
        except HandrailError as error:
            self._outcome = error.clause
        except Exception as error:
            raise_if_signalled(error)
            self._outcome = reason_for(error)

    @property
    def packed(self) -> _Packed:
        if isinstance(self._outcome, str):
            raise FallbackError(self._outcome)
        return self._outcome

    def matches(self, snapshot: ModelSnapshot) -> bool:
        return snapshot.structure == self._structure and self.fingerprint.matches(snapshot.watched)
