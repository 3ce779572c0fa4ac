"""Speculative decoding: guesses at a sequence's next tokens, which one step then computes together.

A guess only decides which rows are computed early. The chooser is still asked for one token at a time, with
the logits that it would have had anyway, so no answer changes.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from handrail.core.errors import HandrailError
from handrail.engine.blocks import Span
from handrail.engine.models import Network
from handrail.engine.scheduler import Scheduler
from handrail.engine.sequence import Sequence
from handrail.engine.speculation.draft_model import DraftModel, step_bytes
from handrail.engine.speculation.lookup import PromptLookup

_MAX_DRAFT_TOKENS = 11  # with the row before them, they fill the widest of the kernels' tiles
# Reading the weights takes a step at least as long as computing so many rows.
_FIXED_COST_ROWS = 4
_LONG_REPEAT = 4  # tokens
_HOPELESS = 0.9  # a batch that asks this chance of a guess is not worth searching for


@dataclass(frozen=True, slots=True)
class Drafting:
    """Where guesses come from."""

    looks_up: bool = True
    model: Network | None = None


@dataclass(slots=True)
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


class Speculator:
    def __init__(
        self, drafting: Drafting, network: Network, scheduler: Scheduler, context_tokens: int
    ) -> None:
        self._scheduler = scheduler
        self._context_tokens = context_tokens
        # Elsewhere a guess would change the rounding of the rows beside it.
        self._looks_up = (
            drafting.looks_up and network.decoder.is_batch_invariant and not network.decoder.state_bytes
        )
        self._lookups: WeakKeyDictionary[Sequence, PromptLookup] = WeakKeyDictionary()
        self._model = None
        if drafting.model is not None:
            _refuse_states(network, "served")
            _refuse_states(drafting.model, "draft")
            cost = step_bytes(drafting.model) / step_bytes(network)
            self._model = DraftModel(drafting.model, scheduler.capacity, cost)

    def extend(self, spans: dict[Sequence, Span]) -> dict[Sequence, Span]:
        """Gives drafts to the sequences that are decoding, and lengthens their spans by them."""
        rows = sum(span.length for span in spans.values())
        # A guess pays if its chance is above the cost of one more row, over that of an average row.
        least_chance = rows / (rows + _FIXED_COST_ROWS)
        if self._model is None and (least_chance > _HOPELESS or not self._looks_up):
            return spans
        decoding = [one for one, span in spans.items() if span.start == len(one.tokens) - 1]
        if least_chance > _HOPELESS:
            decoding = []
        share = min(_MAX_DRAFT_TOKENS, (self._scheduler.capacity.step_tokens - rows) // max(len(decoding), 1))
        limits = {one: min(share, self._context_tokens - len(one.tokens)) for one in decoding}
        drafts = self._look_up(limits, least_chance) if self._looks_up else {}
        if self._model is not None:
            # A long repeat is a better guess than the model's, and costs nothing.
            unsure = (one for one in decoding if len(drafts.get(one, ())) < min(_LONG_REPEAT, limits[one]))
            room = {one: self._scheduler.reserve(one, limits[one]) for one in unsure}
            drafts |= self._model.propose(spans, room, least_chance)
        if not drafts:
            return spans
        for sequence, tokens in drafts.items():
            sequence.drafts.extend(tokens)
        return spans | {
            one: Span(spans[one].start, 1 + len(tokens), tuple(one.blocks)) for one, tokens in drafts.items()
        }

    def _look_up(self, limits: dict[Sequence, int], least_chance: float) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, limit in limits.items():
            if (lookup := self._lookups.get(sequence)) is None:
                lookup = self._lookups[sequence] = PromptLookup()
            if tokens := lookup.propose(sequence.tokens, limit, least_chance):
                drafts[sequence] = tokens[: self._scheduler.reserve(sequence, len(tokens))]
        return drafts


def _refuse_states(network: Network, role: str) -> None:
    if network.decoder.state_bytes:
        raise HandrailError(
            f"The {role} model has recurrent layers, whose state cannot take back a wrong guess. "
            "Leave out --draft."
        )
