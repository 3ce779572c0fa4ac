import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from handrail.worker.runtimes.generate.replies.text import Detokeniser, StopFilter
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary
from tests.support.replies import sentencepiece_tokenizer, wordpiece_tokenizer


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return AutoTokenizer.from_pretrained(smollm2_folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "bytes"])
def tokenizer(request, smollm2):
    return {"byte-level": smollm2, "sentencepiece": sentencepiece_tokenizer(), "bytes": ByT5Tokenizer()}[
        request.param
    ]


@pytest.mark.parametrize("text", [" Iğdır'da şöyle", "안녕하세요 세계", "ok 👩‍👩‍👧 done", "a \ufffd b"])
def test_no_piece_splits_a_character(tokenizer, text):
    prompt = "A prompt that ends in 세계👩"
    context, whole = (tokenizer.encode(one, add_special_tokens=False) for one in (prompt, prompt + text))
    assert whole[: len(context)] == context
    vocabulary, tokens = Vocabulary(tokenizer), whole[len(context) :]
    detokeniser = Detokeniser(vocabulary, context)
    pieces = [detokeniser.push(token) for token in tokens]
    assert "".join(pieces) == text
    assert sum(map(bool, pieces)) > 2
    assert detokeniser.rest() == ""
    assert b"".join(map(vocabulary.utf8, tokens)) == text.encode()


def test_a_character_that_the_prompt_leaves_open_is_completed_by_the_reply(tokenizer):
    *context, last = tokenizer.encode("ok 👩", add_special_tokens=False)
    assert Detokeniser(Vocabulary(tokenizer), context).push(last) == "👩"


def test_any_tokens_read_as_the_tokenizer_reads_them(smollm2):
    vocabulary = Vocabulary(smollm2)

    @settings(derandomize=True, database=None, deadline=None)
    @given(st.lists(st.integers(0, 300) | st.integers(0, len(smollm2) + 500), max_size=12))
    def check(tokens):
        detokeniser = Detokeniser(vocabulary)
        text = "".join(map(detokeniser.push, tokens)) + detokeniser.rest()
        assert text == smollm2.decode(tokens, skip_special_tokens=True)

    check()


@pytest.mark.parametrize(
    ("make", "words"),
    [(sentencepiece_tokenizer, ["▁a", "▁ok", "e"]), (wordpiece_tokenizer, ["one", "two", "##s"])],
)
def test_a_space_that_the_tokenizer_drops_at_the_start_is_kept_after_a_prompt(make, words):
    tokenizer = make()
    vocabulary, ends = Vocabulary(tokenizer), [tokenizer.eos_token_id] * 9
    first, *rest = tokenizer.convert_tokens_to_ids(words)
    continued = "".join(map(Detokeniser(vocabulary, [first, *ends]).push, rest))
    assert continued == " " + tokenizer.decode(rest)
    assert "".join(map(Detokeniser(vocabulary, ends).push, rest)) == tokenizer.decode(rest)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("abc", max_size=4), min_size=1), st.text("abc", min_size=1, max_size=4))
def test_text_is_cut_at_the_stop_string_wherever_the_pieces_break(pieces, stop):
    stops, sent = StopFilter([stop, "never"]), ""
    for index, piece in enumerate(pieces):
        if stops.found is None:
            sent += stops.push(piece, last=index == len(pieces) - 1)
    assert (sent, stops.found or "") == "".join(pieces).partition(stop)[:2]


def test_only_what_may_become_a_stop_string_is_held_back():
    stops = StopFilter(["END"])
    assert [stops.push(piece) for piece in ["the E", "N", "T"]] == ["the ", "", "ENT"]
