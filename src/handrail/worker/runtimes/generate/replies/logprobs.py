"""Log-probabilities: the model's own, before any option of the request has changed its logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from handrail.core.events import PromptScores, Token
from handrail.worker.runtimes.generate.replies.text import Detokeniser
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0  # JSON has no infinity


@dataclass(frozen=True, slots=True)
class Score:
    logprob: float | None
    alternatives: tuple[tuple[int, float], ...] = ()


class Scorer:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], alternatives: int) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._alternatives = alternatives

    def score(self, logits: Tensor, tokens: Sequence[int]) -> list[Score]:
        """logits: [tokens, vocabulary]."""
        logprobs = logits.float().log_softmax(-1).nan_to_num_(_IMPOSSIBLE, neginf=_IMPOSSIBLE)
        width = logprobs.shape[1]
        ids = torch.tensor(tokens, dtype=torch.long, device=logprobs.device)[:, None]
        # An image's placeholder may have no logit.
        own = logprobs.gather(1, ids.clamp(max=width - 1)).masked_fill(ids >= width, _IMPOSSIBLE)
        best = logprobs.topk(min(self._alternatives, width))
        rows = zip(own[:, 0].tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
        return [Score(logprob, tuple(zip(*others, strict=True))) for logprob, *others in rows]

    def describe(self, token: int, score: Score, text: Detokeniser, *, generated: bool = True) -> Token:
        """`text` has not yet been given the token."""
        alternatives = tuple(
            self.describe(other, Score(logprob), text, generated=generated)
            for other, logprob in score.alternatives
        )
        utf8 = self._vocabulary.utf8(token)
        special = token in self._vocabulary.special or (generated and token in self._end_tokens)
        spelling = utf8.decode(errors="replace") if special else text.peek(token)
        return Token(token, spelling, utf8, score.logprob, special, alternatives)


class PromptScorer:
    """Describes the tokens as their rows come, so that a long prompt holds up no single step."""

    def __init__(self, scorer: Scorer, text: Detokeniser, prompt: Sequence[int]) -> None:
        self._scorer = scorer
        self._text = text
        self._prompt = tuple(prompt)
        self._tokens: list[Token] = []
        self._describe(self._prompt[:1], [Score(None)])

    def push(self, logits: Tensor) -> None:
        """[rows, vocabulary], where each row predicts the token after its own."""
        tokens = self._prompt[len(self._tokens) :][: len(logits)]
        self._describe(tokens, self._scorer.score(logits[: len(tokens)], tokens))

    def result(self) -> PromptScores:
        assert len(self._tokens) == len(self._prompt), "some of the prompt's rows were not scored"
        return PromptScores(tuple(self._tokens))

    def _describe(self, tokens: Sequence[int], scores: list[Score]) -> None:
        for token, score in zip(tokens, scores, strict=False):
            self._tokens.append(self._scorer.describe(token, score, self._text, generated=False))
            self._text.push(token)
