"""What a tokenizer is given to cut."""

import json
import random
from contextlib import closing
from itertools import product

import pytest
import transformers as hf

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_PIPELINE_CHARACTERS
from handrail.core.requests import ClassifyRequest, HandlerRequest, Truncation
from handrail.worker.runtimes.pipeline import lengths
from tests.support.pipelines import answer, ask, bert, load


@pytest.mark.parametrize("task", ["text-ranking", "text-classification"])
def test_long_texts_are_trimmed_before_the_cut_which_stays_the_same(tmp_path, monkeypatch, task):
    generator, trim, kept = random.Random(0), lengths._trim, []
    short, long, longer = (" ".join(generator.choices("abc12", k=count)) for count in (9, 300, 301))
    items = ((long,), *product((short, long, longer), repeat=2))
    requests = [ClassifyRequest(items, Truncation(*how)) for how in product((False, True), (None, 8))]
    requests.append(HandlerRequest(json.dumps({"inputs": [[longer, long]], "truncate": True}).encode()))

    def record(*arguments, **options):
        kept.append(trim(*arguments, **options))
        return kept[-1]

    with closing(load(bert(tmp_path, hf.BertForSequenceClassification, num_labels=1), task)) as runtime:
        monkeypatch.setattr(lengths, "_trim", lambda tokenizer, item, *_, **__: item)
        expected = [answer(runtime, request) for request in requests]
        monkeypatch.setattr(lengths, "_trim", record)
        assert [answer(runtime, request) for request in requests] == expected
    assert len(kept) == 4 * 9 + 1
    assert max(len(text.split()) for item in kept if isinstance(item, tuple) for text in item) == 160


@pytest.mark.parametrize(
    ("task", "repeated", "others", "named"),
    [
        ("text-ranking", "query", "texts", "query"),
        ("zero-shot-classification", "text", "candidate_labels", "inputs"),
    ],
)
def test_a_text_counts_once_for_each_pair_that_it_is_in(tmp_path, task, repeated, others, named):
    folder = bert(tmp_path, hf.BertForSequenceClassification, num_labels=1)
    inputs = {repeated: "a " * (MAX_PIPELINE_CHARACTERS // 4), others: ["a", "b", "c"]}
    with pytest.raises(HandrailError, match=f"'{named}' has 6,291,456 characters"):
        ask(folder, inputs, task)


def test_a_text_that_fits_but_would_hold_up_other_calls_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "MAX_SPARSE_CHARACTERS", 2**16)
    folder = bert(tmp_path, hf.BertForMaskedLM)
    assert ask(folder, "[MASK]".ljust(2**16)) == ask(folder, "[MASK]")
    with pytest.raises(HandrailError, match="65,536 characters in a row with hardly a token"):
        ask(folder, "[MASK]".ljust(2**16 + 1))
    with pytest.raises(HandrailError, match="'top_k' are 5,000; the limit is 4,096"):
        ask(folder, "[MASK]" * 5, top_k=1000)
