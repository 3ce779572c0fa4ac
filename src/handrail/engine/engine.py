"""The step loop: plan, compute, sample. One thread uses an engine, and decides when a sequence ends.

On a GPU, tokens are drawn on the device, and the next step is launched before the host has read them. So the
device computes while the host plans, and while the caller turns tokens into text.
"""

from time import monotonic
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.engine.batch_sampling import draw_tokens
from handrail.engine.blocks import BLOCK_TOKENS, Span, blocks_for
from handrail.engine.models import Network
from handrail.engine.models.projection import Adapter
from handrail.engine.ops.devices import is_broken, size_steps
from handrail.engine.runner import ModelRunner, Scorer, SequenceState
from handrail.engine.runner import Prompt as Prompt
from handrail.engine.sampling import DrawingChooser
from handrail.engine.saved_states import SPARE_STATES
from handrail.engine.scheduler import Scheduler, SchedulerCapacity
from handrail.engine.sequence import PlaceholderRange, Sequence
from handrail.engine.speculation import DraftCounts, Drafting, Speculator
from handrail.engine.step_costs import StepCosts
from handrail.engine.visual import encode_tiles, locate_visuals

CACHE_BYTES = 2 * 2**30
DEFAULT_DRAFTING = Drafting()


class TooLongError(HandrailError):
    """A prompt does not fit in the context."""


class SequenceError(HandrailError):
    """The GPU had no memory for a step, or the model failed on this sequence. Remove it; the others go on."""

    def __init__(self, sequence: Sequence, cause: Exception) -> None:
        if isinstance(cause, torch.OutOfMemoryError):
            remedy = "Try again, or leave more free with a smaller --cache-memory"
            super().__init__(f"The GPU ran out of memory for this request. {remedy}.", ErrorCode.UNAVAILABLE)
        else:
            failure = reportable(cause)
            super().__init__(failure.message, failure.code)
        self.sequence = sequence
        self.__cause__ = cause.with_traceback(None)  # its frames hold the step's tensors


class TokenChooser(Protocol):
    """On a GPU, one that is also a `DrawingChooser` is asked in that way."""

    def choose(self, logits: Tensor, history: list[int]) -> int | None:
        """logits: float32 [vocabulary], on the network's device.

        None pauses the sequence until a token is appended to it. The same logits may come again meanwhile.
        """


class Engine:
    def __init__(
        self,
        network: Network,
        capacity: SchedulerCapacity | None = None,
        drafting: Drafting = DEFAULT_DRAFTING,
        *,
        times_steps: bool = False,
    ) -> None:
        """`times_steps`: on a CPU, bound each step by time as well as by tokens."""
        decoder = network.decoder
        capacity = capacity or capacity_within(CACHE_BYTES, network, drafting)
        self.network = network
        self.context_tokens = min(decoder.context_tokens, capacity.sequence_tokens)
        self._states: dict[Sequence, SequenceState] = {}
        self._choosers: dict[Sequence, TokenChooser] = {}
        self._drawers: dict[Sequence, DrawingChooser] = {}
        self._runner = ModelRunner(network, capacity, self._states)
        if network.ops.is_asynchronous:
            self._runner.warm_up(min(capacity.step_tokens, self.context_tokens))
        self._costs = None
        if times_steps and not network.ops.is_asynchronous:
            # Where pieces change the rounding, a lone request must get the same ones every time.
            self._costs = StepCosts(decoder.width, cuts_alone=decoder.is_batch_invariant)
        self._choice_s = 0.0  # how long the last choice of a token took
        self._scheduler = Scheduler(capacity, is_recurrent=decoder.state_bytes > 0, costs=self._costs)
        self._speculator = Speculator(drafting, network, self._scheduler, self.context_tokens)
        self._looks_ahead = drafting.model is None  # a draft model reads the tokens on the host
        self._ahead: list[Sequence] = []  # their logits were launched during the last step
        self._failure: SequenceError | None = None  # of the last launch, whose other results still count
        self.drafts = DraftCounts()

    @property
    def free_blocks(self) -> int:
        return self._scheduler.pool.free_count

    @property
    def waiting_sequences(self) -> int:
        return self._scheduler.waiting_count

    def check(self, tokens: list[int], adapter: Adapter | None = None) -> None:
        """Any thread may call this."""
        if not tokens:
            raise HandrailError("The prompt is empty.")
        check_length(len(tokens), self.context_tokens)
        if min(tokens) < 0 or max(tokens) >= self.network.decoder.count_vocabulary(adapter):
            raise HandrailError("The prompt has a token that is outside the model's vocabulary.")

    def add(self, prompt: Prompt, chooser: TokenChooser, scorer: Scorer | None = None) -> Sequence:
        """A prompt that would fail a step is refused here, so that it fails alone."""
        self.check(prompt.tokens, prompt.adapter)
        places = self._locate_visuals(prompt)
        placeholders = (
            PlaceholderRange(one, at[0], at[-1] + 1) for one, at in zip(prompt.visuals, places, strict=True)
        )
        scope = (prompt.adapter.digest if prompt.adapter else bytes(32)) + prompt.salt
        sequence = Sequence(list(prompt.tokens), tuple(placeholders), scope, scorer is None, prompt.owner)
        sequence.short_tokens = self.network.decoder.short_tokens
        sequence.unsplit = tuple(prompt.layout.both_ways) if prompt.layout else ()
        self._states[sequence] = SequenceState(prompt, places, scorer)
        self._choosers[sequence] = chooser
        if self.network.ops.is_asynchronous and isinstance(chooser, DrawingChooser):
            self._drawers[sequence] = chooser
        self._scheduler.add(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        """Due at the latest when the sequence has `context_tokens` tokens."""
        del self._states[sequence], self._choosers[sequence]
        self._drawers.pop(sequence, None)
        if sequence in self._ahead:
            self._ahead.remove(sequence)
        self._scheduler.remove(sequence)

    def clear_prefix_cache(self) -> None:
        self._scheduler.clear_prefix_cache()

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Returns the sequences whose choosers were asked.

        If it raises anything but a `SequenceError`, remove every sequence.
        """
        failure, self._failure = self._failure, None
        if failure is not None and failure.sequence in self._states:
            raise failure
        ready, self._ahead = self._ahead, []
        if not ready:
            ready = self._scheduler.accept_drafts()
            self.drafts.accepted += len(ready)
        ready = ready or self._launch()
        if ready and self._drawers and all(sequence in self._drawers for sequence in ready):
            self._draw(ready)
        else:
            self._choose(ready)
        return ready

    def _launch(self, drawn: Tensor | None = None) -> list[Sequence]:
        """Plans and computes a step. Returns the sequences that then have logits."""
        started_s = monotonic()
        plan = self._scheduler.plan()
        ready: list[Sequence] = []
        if spans := plan.spans:
            try:
                spans = self._speculator.extend(spans)
                ready = self._runner.compute(spans, drawn)
            except BaseException as error:
                self._fail(self._find_cause(spans, drawn, error), error)
            if spans is not plan.spans:
                self.drafts.drafted += sum([len(sequence.drafts) for sequence in ready])
            if self._costs:
                self._costs.observe(spans.values(), monotonic() - started_s + self._choice_s * len(ready))
        if plan.tile_owner is not None:
            self._encode_tiles(plan.tile_owner, plan.tile_s)
        return ready

    def _find_cause(
        self, spans: dict[Sequence, Span], drawn: Tensor | None, error: BaseException
    ) -> Sequence | None:
        """Of a step that failed. A model's own code may raise on a token, a picture or an adapter."""
        longest_first = sorted(spans, key=lambda sequence: -spans[sequence].length)
        if isinstance(error, torch.OutOfMemoryError):
            return longest_first[0]
        if not isinstance(error, Exception):
            return None
        return next((one for one in longest_first if self._runner.fails_alone(one, spans[one], drawn)), None)

    def _fail(self, sequence: Sequence | None, error: BaseException) -> NoReturn:
        """This sequence fails, and the others are computed again. With none, all fail."""
        self.clear_prefix_cache()  # the plan has published blocks that were never filled
        if sequence is None or not isinstance(error, Exception) or is_broken(self.network.ops.device):
            raise error
        self._scheduler.preempt_all()
        raise SequenceError(sequence, error) from error

    def _choose(self, sequences: list[Sequence]) -> None:
        started_s = monotonic()
        for sequence in sequences:
            token = self._choosers[sequence].choose(self._logits_of(sequence), sequence.tokens)
            if token is not None:
                sequence.tokens.append(token)
        if sequences:
            self._choice_s = (monotonic() - started_s) / len(sequences)

    def _draw(self, sequences: list[Sequence]) -> None:
        try:
            draws = [self._drawers[sequence].describe_draw(sequence.tokens) for sequence in sequences]
            pending = draw_tokens([self._logits_of(sequence) for sequence in sequences], draws)
        except BaseException as error:
            self._fail(sequences[-1] if isinstance(error, torch.OutOfMemoryError) else None, error)
        for index, sequence in enumerate(sequences):
            self._scheduler.expect_token(sequence, index)
        adapters = (self._states[sequence].prompt.adapter for sequence in sequences)
        if self._looks_ahead and not any(adapter and adapter.embeddings for adapter in adapters):
            try:
                self._ahead = self._launch(pending.tokens)
            except SequenceError as failure:  # the tokens that were drawn still count
                self._failure = failure
        for sequence, drawn in zip(sequences, pending.wait(), strict=True):
            self._scheduler.settle_token(sequence, self._drawers[sequence].accept(drawn))

    def _logits_of(self, sequence: Sequence) -> Tensor:
        return self._states[sequence].logits[-1 - len(sequence.drafts)]

    def _encode_tiles(self, sequence: Sequence, seconds: float | None) -> None:
        """For so long, or one batch. It stops with a picture, or the clock would decide the next piece."""
        prompt, encoder, awaited = self._states[sequence].prompt, self.network.encoder, sequence.awaited
        assert encoder is not None
        started_s, patches = monotonic(), self._scheduler.capacity.step_tokens

        def is_late() -> bool:
            return seconds is not None and monotonic() >= started_s + seconds

        try:
            encode_tiles(prompt.visuals, encoder, prompt.adapter, patches, is_late)
            while seconds is not None and sequence.awaited is awaited and not is_late():
                encode_tiles(prompt.visuals, encoder, prompt.adapter, patches, is_late)
        except torch.OutOfMemoryError as error:
            self._fail(sequence, error)
        except Exception as error:  # a tower touches no block, so the others lose nothing
            if is_broken(self.network.ops.device):
                raise
            self._failure = SequenceError(sequence, error)

    def _locate_visuals(self, prompt: Prompt) -> list[list[int]]:
        encoder = self.network.encoder
        if encoder is None:
            if prompt.visuals:
                raise HandrailError("This model reads text only.")
            return []
        for visual in prompt.visuals:
            for tile in visual.tiles:
                encoder.check(tile)
        return locate_visuals(prompt.tokens, prompt.visuals, encoder)


def check_length(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise TooLongError(
            f"The prompt has {prompt_tokens} tokens, which leaves no room in the context of {context_tokens}."
        )


def block_bytes(network: Network, drafting: Drafting = DEFAULT_DRAFTING) -> int:
    own = network.decoder.token_bytes * BLOCK_TOKENS
    return own + (block_bytes(drafting.model) if drafting.model else 0)


def state_bytes(network: Network, running_sequences: int = 1) -> int:
    return SchedulerCapacity(0, 0, running_sequences).state_count * network.decoder.state_bytes


def capacity_within(
    cache_bytes: int, network: Network, drafting: Drafting = DEFAULT_DRAFTING, most_running: int | None = None
) -> SchedulerCapacity:
    """Recurrent states get up to half of it, and that limits the number of running sequences."""
    decoder, size = network.decoder, block_bytes(network, drafting)
    if cache_bytes < (least := size + state_bytes(network)):
        what = f"{BLOCK_TOKENS} tokens{' and the recurrent states' if decoder.state_bytes else ''}"
        raise HandrailError(f"The cache memory is too small: {what} take {least:,} bytes.")
    step_tokens, running = size_steps(network.ops.device)
    running = most_running or running
    if decoder.state_bytes:
        slots = (cache_bytes - size) // 2 // decoder.state_bytes
        running = max(min(running, (slots - SPARE_STATES) // 2), 1)
        cache_bytes -= state_bytes(network, running)
    block_count = min(cache_bytes // size, blocks_for(decoder.context_tokens) * running)
    return SchedulerCapacity(block_count, step_tokens, running)
