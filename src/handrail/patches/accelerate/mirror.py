"""The engine's counterpart of one live model, for as long as that does not change."""

from dataclasses import replace
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.specs import Acceleration, Weights
from handrail.engine.budget import divide_cache
from handrail.engine.engine import Engine, capacity_within
from handrail.engine.meter import Meter
from handrail.engine.models import build_network
from handrail.engine.networks import load_drafting
from handrail.engine.ops.reference import TorchOps
from handrail.engine.vision_cache import VisionCache
from handrail.engine.visual import Visual
from handrail.patches.accelerate.adapters import LiveAdapters
from handrail.patches.accelerate.imprints import Imprint
from handrail.patches.accelerate.reasons import UnfitError, raise_if_signalled, reason_for
from handrail.patches.accelerate.relay import Relay
from handrail.patches.accelerate.survey import Survey, check_against_config
from handrail.patches.accelerate.weights import LiveTensors, check_room, choose_live_ops, find_device

_RUNNING_ROWS = 256  # all the rows of a call run together, and a handler's batch may be large


class Mirror:
    """A call keeps the mirror that it began with. No mirror keeps its model alive."""

    def __init__(self, model: Any, survey: Survey, acceleration: Acceleration, meter: Meter) -> None:
        device, options = find_device(survey), acceleration.options
        check_against_config(model, survey.outline)
        self.dtype = model.get_input_embeddings().weight.dtype
        ops = choose_live_ops(options.weights, device, self.dtype, is_quantised=bool(survey.quant_states))
        if device.type == "cpu" and not (isinstance(ops, TorchOps) and ops.weights is Weights.EXACT):
            check_room(survey, ops.weights)
        # With --overlap the user's code may edit a weight while the engine is reading it.
        self.is_private = acceleration.overlaps and device.type == "cpu"
        config = {**survey.outline.config, "quantization_config": None}  # the layers themselves say that
        network = build_network(config, LiveTensors(survey, copies=self.is_private), ops)
        # A cast of the model rounds these too.
        frequencies = model.get_decoder().rotary_emb.inv_freq
        network.decoder.rotary.frequencies = frequencies.detach().float().cpu().clone()
        drafting = load_drafting(options, config, str(device))
        kv_bytes, vision_bytes = divide_cache(options.cache_bytes, network, drafting)
        self.capacity = replace(capacity_within(kv_bytes, network, drafting), running_sequences=_RUNNING_ROWS)
        self.engine = Engine(network, self.capacity, drafting)
        self.relay = Relay(self.engine, meter)
        self.adapters = LiveAdapters(network)
        self.seen: VisionCache[Visual] = VisionCache(vision_bytes)
        self.is_exact = ops.weights in (Weights.AUTO, Weights.EXACT)
        self.description = f"{ops.weights.value} weights, {ops.description}"


class Reflection:
    """A state of a model, and its mirror or the reason why it has none."""

    def __init__(self, model: Any, survey: Survey, acceleration: Acceleration, meter: Meter) -> None:
        find_device(survey)
        self._outline = survey.outline
        self.imprint = Imprint(survey.watched)
        self._outcome: Mirror | str
        try:
            self._outcome = Mirror(model, survey, acceleration, meter)
        except HandrailError as error:
            self._outcome = error.message[0].lower() + error.message[1:].removesuffix(".")
        except Exception as error:
            raise_if_signalled(error)
            self._outcome = reason_for(error)

    @property
    def mirror(self) -> Mirror:
        if isinstance(self._outcome, str):
            raise UnfitError(self._outcome)
        return self._outcome

    def shows(self, survey: Survey) -> bool:
        return survey.outline == self._outline and self.imprint.matches(survey.watched)
