"""One request's answer: it takes tokens, sends events, and decides when the generation is over."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from handrail.core.errors import HandrailError, reportable
from handrail.core.events import Accepted, Event, Finished, FinishReason, Text, Token
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.engine.sampling import Draw, Drawn, Sampler, Score, draw_token
from handrail.worker.runtimes.generate.replies.budget import ReasoningBudget
from handrail.worker.runtimes.generate.replies.constraints import Constraint
from handrail.worker.runtimes.generate.replies.logprobs import PromptScorer, Scorer
from handrail.worker.runtimes.generate.replies.output_parser import OutputParser
from handrail.worker.runtimes.generate.replies.template_parser import TemplateParser


@dataclass(frozen=True, slots=True)
class DecodingRules:
    """How a reply's tokens are chosen, and when they end."""

    sampler: Sampler
    seed: int | None
    constraint: Constraint | None
    budget: ReasoningBudget
    end_tokens: frozenset[int]
    stop_tokens: frozenset[int]
    token_limit: int
    generates: bool  # if not, the one token that is chosen is thrown away


class ReplyStream:
    """In order: `begin`, `score` if it is wanted, then `choose` and `push` in turn until the call ends.

    `describe_draw` and `accept` may stand in for `choose`.
    After `begin` nothing raises, as that would fail the whole batch: each fails its own call instead.
    """

    def __init__(
        self,
        call: Call,
        prompt_tokens: int,
        rules: DecodingRules,
        parser: OutputParser | TemplateParser,
        scorer: Scorer | None,
        prompt_scorer: PromptScorer | None,
    ) -> None:
        self.call = call
        self.cached_tokens = 0  # set before the first `push`
        self.scores_prompt = prompt_scorer is not None
        self._prompt_tokens = prompt_tokens
        self.rules = rules
        self._parser = parser
        self._scorer = scorer
        self._prompt_scorer = prompt_scorer
        self._history = array("i")
        self._generated = array("i")
        self._score = Score()  # of the token last chosen
        self._unsent: list[Event] = []

    def begin(self) -> None:
        self.call.count_tokens(prompt=self._prompt_tokens)
        self.call.send(Accepted(self._prompt_tokens))
        if self._parser.echo:
            self.call.send(Text(self._parser.echo))

    def score(self, logits: Tensor) -> None:
        """[rows, vocabulary] for the prompt's next rows. Over all calls, each but the last comes once."""
        try:
            if self._prompt_scorer:
                self._prompt_scorer.push(logits)
        except Exception as error:
            self.call.fail(reportable(error))

    def choose(self, logits: Tensor, history: Sequence[int]) -> int:
        """logits: float32 [vocabulary]."""
        try:
            return self.accept(draw_token(logits, self.describe_draw(history)))
        except Exception as error:
            self.call.fail(reportable(error))
            return 0

    def describe_draw(self, history: Sequence[int]) -> Draw:
        self._history.extend(history[len(self._history) :])
        if (allowed := self.rules.budget.allowed) is None and self.rules.constraint:
            allowed = self.rules.constraint.allowed
        alternatives = self._scorer.alternatives if self._scorer else None
        return Draw(self.rules.sampler, self._history, self._generated, allowed, alternatives)

    def accept(self, drawn: Drawn) -> int:
        if drawn.is_dead_end:
            self.call.fail(HandrailError("The model can write no token that the grammar allows."))
        self._score = drawn.score
        return drawn.token

    def push(self, token: int) -> None:
        if self.call.ended:
            return
        cached = 0 if self._generated else self.cached_tokens
        self.call.count_tokens(cached=cached, generated=int(self.rules.generates))
        self.call.enter(Phase.DECODE)
        try:
            if self._prompt_scorer:
                self.call.send(self._prompt_scorer.result())
                self._prompt_scorer = None
            if reason := self._take(token) if self.rules.generates else FinishReason.LENGTH:
                self._finish(reason)
        except Exception as error:
            self.call.fail(reportable(error))

    def _take(self, token: int) -> FinishReason | None:
        self._generated.append(token)
        reason = FinishReason.STOP_STRING if token in self.rules.stop_tokens else None
        reason = FinishReason.EOS if token in self.rules.end_tokens else reason
        ends, constraint = reason is not None, self.rules.constraint
        if not ends and constraint and constraint.push(token):
            reason = FinishReason.EOS
        if not reason and len(self._generated) >= self.rules.token_limit:
            reason = FinishReason.LENGTH
        if self._scorer:
            self._queue_token(self._scorer.describe(token, self._score, self._parser.text))
        self._parse(token, ends=ends)
        if reason and self._parser.stop_string is None:
            self._amend_last_token(self._parser.text.rest())
            self._unsent += self._parser.close()
        if not (self._scorer and self._parser.text.rest()):
            self._flush()
        return reason if self._parser.stop_string is None else FinishReason.STOP_STRING

    def _parse(self, token: int, *, ends: bool) -> None:
        parser = self._parser
        was_thinking = parser.thinking_closer is not None
        self._unsent += parser.push_end(token) if ends else parser.push(token)
        if was_thinking or parser.thinking_closer is not None:
            self.rules.budget.spend(parser.thinking_closer, may_close=not parser.text.rest())

    def _queue_token(self, event: Token) -> None:
        if not event.special:
            self._flush()
        self._unsent.append(event)

    def _amend_last_token(self, rest: str) -> None:
        """A token that leaves a character open waits for the next, since the reply may end in its stead."""
        if rest and self._unsent and isinstance(event := self._unsent[0], Token) and not event.special:
            self._unsent[0] = replace(event, text=event.text + rest)

    def _flush(self) -> None:
        for event in self._unsent:
            self.call.send(event)
        self._unsent.clear()

    def _finish(self, reason: FinishReason) -> None:
        self._flush()
        counts = self._prompt_tokens, len(self._generated)
        stop_string = self._parser.stop_string or ""
        seed, reasoning_tokens = self.rules.seed, self.rules.budget.spent_tokens
        self.call.finish(Finished(reason, *counts, stop_string, self.cached_tokens, seed, reasoning_tokens))
