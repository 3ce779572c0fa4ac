"""Extractive question answering, with the answers and scores of transformers 4's pipeline."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta

from handrail.core.errors import HandrailError
from handrail.worker.runtimes.pipeline.lengths import check_windows, reading_whole, token_limit
from handrail.worker.runtimes.pipeline.media import each
from handrail.worker.runtimes.pipeline.queries import Count, Options, Query, Task, read_texts
from handrail.worker.runtimes.pipeline.text_model import TextModel

_WINDOW_TOKENS = 384
_OVERLAP_TOKENS = 128
_ANSWER_TOKENS = 15
_WINDOWS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Passage:
    """A question and its whole context as one sequence, which the model reads through windows."""

    context: str
    encoding: Any
    part: int  # which of the pair's two sequences is the context
    before: list[int]  # the positions that every window has before its piece of the context
    pieces: list[range]
    after: list[int]
    is_cut: bool  # its question

    def window(self, piece: range) -> list[int]:
        return [*self.before, *piece, *self.after]

    def characters(self, first: int, last: int, *, whole_words: bool) -> tuple[int, int]:
        encoding = self.encoding
        words = encoding.token_to_word(first), encoding.token_to_word(last)
        if whole_words and None not in words:
            start, end = (encoding.word_to_chars(word, sequence_index=self.part) for word in words)
        else:
            start, end = encoding.token_to_chars(first), encoding.token_to_chars(last)
        return start[0], end[1]


def _answer_questions(reader: TextModel, query: Query) -> Any:
    pairs = _read_pairs(query)
    with reading_whole(query, reader.tokenizer, [text for pair in pairs for text in pair]) as tokenizer:
        passages = [_split(tokenizer, *pair, query.options) for pair in pairs]
    check_windows(sum(len(passage.pieces) for passage in passages), "doc_stride")
    top_k = query.options.get("top_k") or 1
    tokens = sum(len(passage.window(piece)) for passage in passages for piece in passage.pieces)
    query.count(tokens, cut=(at for at, passage in enumerate(passages) if passage.is_cut))
    ranked = query.map(lambda passage: _rank_answers(reader, passage, top_k, query), passages)
    results = [answers if top_k > 1 else answers[0] for answers in ranked]
    is_list = isinstance(query.inputs, list) or isinstance(query.options.get("question"), list)
    return results if is_list else results[0]


def _read_pairs(query: Query) -> list[tuple[str, str]]:
    questions, contexts = query.options.get("question", query.options.get("prompt")), query.inputs
    if questions is None:
        items = each(query.inputs)
        if not all(isinstance(item, dict) and item.keys() == {"question", "context"} for item in items):
            raise HandrailError(
                "'inputs' must be an object with 'question' and 'context', or a list of them."
            )
        questions, contexts = ([item[key] for item in items] for key in ("question", "context"))
    questions = read_texts(questions, "question")
    contexts = read_texts([contexts] * len(questions) if isinstance(contexts, str) else contexts, "context")
    if len(questions) != len(contexts):
        raise HandrailError(f"There are {len(questions)} questions for {len(contexts)} contexts.")
    return list(zip(questions, contexts, strict=True))


def _split(tokenizer: Any, question: str, context: str, options: Options) -> _Passage:
    limit = token_limit(tokenizer)
    length = options.get("max_seq_len", min(limit or _WINDOW_TOKENS, _WINDOW_TOKENS))
    if limit and length > limit:
        raise HandrailError(f"'max_seq_len' is {length}, and the model reads at most {limit} tokens.")
    part = int(tokenizer.padding_side == "right")  # XLNet, which pads on the left, reads the context first
    encoding = tokenizer(*((question, context) if part else (context, question)), verbose=False)
    parts = encoding.sequence_ids()
    asking, inside = ([at for at, one in enumerate(parts) if one == which] for which in (1 - part, part))
    if not (asking and inside):
        raise HandrailError(f"The {'context' if asking else 'question'} is empty.")
    dropped = set(asking[options.get("max_question_len", len(asking)) :])
    first, end = inside[0], inside[-1] + 1
    before, after = (
        [at for at in side if at not in dropped] for side in (range(first), range(end, len(parts)))
    )
    room = length - len(before) - len(after)
    if len(inside) <= room:
        return _Passage(context, encoding, part, before, [range(first, end)], after, bool(dropped))
    overlap = options.get("doc_stride", min(length // 2, _OVERLAP_TOKENS))
    if overlap >= room:
        raise HandrailError(
            f"The question leaves {max(room, 0)} of a window's {length} tokens for the context, and windows "
            f"overlap by {overlap}. Lower 'doc_stride' or 'max_question_len', or raise 'max_seq_len'."
        )
    pieces = [range(start, min(start + room, end)) for start in range(first, end - overlap, room - overlap)]
    return _Passage(context, encoding, part, before, pieces, after, bool(dropped))


def _rank_answers(reader: TextModel, passage: _Passage, top_k: int, query: Query) -> list[dict[str, Any]]:
    """Spans with the same text are one answer, with the sum of their scores."""
    whole_words = query.options.get("align_to_words", True)
    longest = query.options.get("max_answer_len", _ANSWER_TOKENS)
    spans_a_window = 2 * top_k + 10 if whole_words else top_k  # several may widen to the same words
    answers: dict[str, dict[str, Any]] = {}
    no_answer = 1.0
    for piece, starts, ends, unanswered in _read_windows(reader, passage, query):
        no_answer = min(no_answer, unanswered)
        for first, last, score in _best_spans(starts, ends, longest, spans_a_window):
            if len(passage.pieces) > _WINDOWS_AT_ONCE:  # finding a word takes a pass over the context
                query.threads.give_way()
            start, end = passage.characters(piece[first], piece[last], whole_words=whole_words)
            text = passage.context[start:end]
            found = answers.setdefault(text.lower(), {"score": 0, "start": start, "end": end, "answer": text})
            found["score"] += score
    candidates = list(answers.values())
    if query.options.get("handle_impossible_answer"):
        candidates.append({"score": no_answer, "start": 0, "end": 0, "answer": ""})
    return sorted(candidates, key=lambda answer: -answer["score"])[:top_k]


def _read_windows(
    reader: TextModel, passage: _Passage, query: Query
) -> Iterator[tuple[range, torch.Tensor, torch.Tensor, float]]:
    """Each piece, its tokens' probabilities to start and to end the answer, and that of no answer in it."""
    columns = {name: torch.tensor(values) for name, values in passage.encoding.items()}
    for _, alike in itertools.groupby(passage.pieces, len):  # so nothing is padded
        while pieces := list(itertools.islice(alike, _WINDOWS_AT_ONCE)):
            query.threads.check_wanted()
            windows = torch.tensor([passage.window(piece) for piece in pieces])  # [windows, tokens]
            inputs = {name: column[windows].to(reader.model.device) for name, column in columns.items()}
            with torch.no_grad():
                output = reader.model(**inputs)
            logits = torch.stack([output.start_logits, output.end_logits], 1).float().cpu()
            inside = slice(len(passage.before), len(passage.before) + len(pieces[0]))
            # The model points at the class token to say that there is no answer.
            marks = [
                at
                for at, token in enumerate(inputs["input_ids"][0].tolist())
                if token == reader.tokenizer.cls_token_id and not inside.start <= at < inside.stop
            ][:1]
            chances = torch.cat([logits[..., inside], logits[..., marks]], -1).softmax(-1)
            for piece, (starts, ends) in zip(pieces, chances, strict=True):
                count = len(piece)
                yield piece, starts[:count], ends[:count], float(starts[count:] @ ends[count:])


def _best_spans(
    starts: torch.Tensor, ends: torch.Tensor, longest: int, count: int
) -> list[tuple[int, int, float]]:
    """First token, last token and score."""
    longest = min(longest, len(ends))
    beyond = torch.full((longest - 1,), -1.0)
    lasts = torch.cat([ends, beyond]).unfold(0, longest, 1)  # [first token, the span's length - 1]
    scores = torch.where(lasts < 0, lasts, starts[:, None] * lasts).flatten()
    best = scores.topk(min(count, int((lasts >= 0).sum())))
    places = (divmod(index, longest) for index in best.indices.tolist())
    return [(at, at + more, score) for (at, more), score in zip(places, best.values.tolist(), strict=True)]


TASKS = {
    "question-answering": Task(
        _answer_questions,
        {
            "question": str | list[str],
            "prompt": str,  # the question, as `handrail run --input` asks it about each file
            "top_k": Annotated[int, Meta(ge=1, le=1024)],
            "doc_stride": Annotated[int, Meta(ge=0)],
            **dict.fromkeys(("max_answer_len", "max_question_len", "max_seq_len"), Count),
            **dict.fromkeys(("handle_impossible_answer", "align_to_words"), bool),
        },
        ("context",),
    )
}
