"""One request's answer: it takes tokens, sends text, and decides when the generation is over."""

from collections.abc import Callable, Sequence

from torch import Tensor

from handrail.core.events import Accepted, Finished, FinishReason, Text
from handrail.core.requests import GenerationRequest
from handrail.core.runtime import Call
from handrail.engine.sampling import Sampler
from handrail.runtimes.generate.replies.text import Detokeniser, StopFilter


class Reply:
    """In order: `begin`, `score` if it is wanted, then `choose` and `push` in turn until the call ends."""

    def __init__(
        self,
        call: Call,
        request: GenerationRequest,
        prompt: list[int],
        decode: Callable[[list[int]], str],
        end_tokens: frozenset[int],
        token_limit: int,
        sampler: Sampler,
    ) -> None:
        self.call = call
        self.cached_tokens = 0  # set before the first `push`
        self.scores_prompt = False
        self._sampler = sampler
        self._prompt_tokens = len(prompt)
        self._generated_tokens = 0
        self._end_tokens = frozenset() if request.ignore_eos else end_tokens
        self.token_limit = token_limit
        self._text = Detokeniser(decode, prompt)
        self._stops = StopFilter(request.stop)
        self._echo = ""
        if request.echo_prompt:
            self._echo = request.prompt if isinstance(request.prompt, str) else decode(prompt)
        # After a template's "Assistant:" comes a space that is no part of the answer.
        self._drops_space = not isinstance(request.prompt, str) and not request.echo_prompt

    def begin(self) -> None:
        self.call.send(Accepted())
        self._send(self._echo)

    def score(self, logits: Tensor) -> None:
        """[rows, vocabulary] for the prompt's next rows. Over all calls, each but the last comes once."""

    def choose(self, logits: Tensor, history: Sequence[int]) -> int:
        """logits: float32 [vocabulary], on the CPU. It never raises, as that would fail the whole batch."""
        return self._sampler.choose(logits, history)

    def push(self, token: int) -> None:
        self._generated_tokens += 1
        reason = FinishReason.LENGTH if self._generated_tokens >= self.token_limit else None
        if token in self._end_tokens:
            reason, text = FinishReason.EOS, self._text.rest()
        else:
            text = self._text.push(token) + (self._text.rest() if reason else "")
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        self._send(self._stops.push(text, last=reason is not None))
        if self._stops.found is not None:
            reason = FinishReason.STOP_STRING
        if reason is not None:
            self.call.finish(
                Finished(reason, self._prompt_tokens, self._generated_tokens, self._stops.found or "")
            )

    def _send(self, text: str) -> None:
        if text:
            self.call.send(Text(text))
