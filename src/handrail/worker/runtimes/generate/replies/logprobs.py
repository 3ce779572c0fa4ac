"""Tells a client of tokens and their log-probabilities."""

from collections.abc import Sequence

from torch import Tensor

from handrail.core.events import PromptScores, Token
from handrail.engine.sampling import Score, score_tokens
from handrail.worker.runtimes.generate.replies.text import Detokeniser
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary


class Scorer:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], alternatives: int) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self.alternatives = alternatives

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
        self._describe(self._prompt[:1], [Score()])

    def push(self, logits: Tensor) -> None:
        """[rows, vocabulary], where each row predicts the token after its own."""
        tokens = self._prompt[len(self._tokens) :][: len(logits)]
        self._describe(tokens, score_tokens(logits[: len(tokens)], tokens, self._scorer.alternatives))

    def result(self) -> PromptScores:
        assert len(self._tokens) == len(self._prompt), "some of the prompt's rows were not scored"
        return PromptScores(tuple(self._tokens))

    def _describe(self, tokens: Sequence[int], scores: list[Score]) -> None:
        for token, score in zip(tokens, scores, strict=False):
            self._tokens.append(self._scorer.describe(token, score, self._text, generated=False))
            self._text.push(token)
