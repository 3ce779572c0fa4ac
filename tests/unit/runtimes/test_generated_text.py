import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from handrail.runtimes.generate.replies.text import Detokeniser, StopFilter


@pytest.mark.parametrize("text", [" Iğdır'da şöyle", "안녕하세요 세계", "ok 👩‍👩‍👧 done", "a \ufffd b"])
def test_no_piece_splits_a_character(smollm2_folder, text):
    tokenizer = AutoTokenizer.from_pretrained(smollm2_folder)
    detokeniser = Detokeniser(tokenizer.decode, tokenizer.encode("A prompt that ends in 세계"))
    pieces = [detokeniser.push(token) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert sum(map(bool, pieces)) > 2
    assert detokeniser.rest() == ""


def test_a_space_that_the_tokenizer_drops_at_the_start_is_kept_after_a_prompt():
    words = [" one", " two", " three"]
    detokeniser = Detokeniser(lambda tokens: "".join(words[token] for token in tokens).lstrip(), [0])
    assert [detokeniser.push(1), detokeniser.push(2)] == [" two", " three"]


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
