"""A long text gets transformers' tokens, for the work of those that the model can read."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest, Message, RequestGroup
from handrail.core.runtime import Call
from handrail.engine.engine import TooLongError
from handrail.worker.runtimes.generate.preparation import Preparation, RequestGroups
from handrail.worker.runtimes.generate.tokens import TextEncoder
from tests.support import fallbacks
from tests.support.checkpoints import smolvlm2_folder

WORDS = ["the", "keeper", "climbed", "1234567", "naïve", "灯台", "\n\n", "    ", "===", "<|im_end|>"]
PROSE = " ".join(random.Random(0).choices(WORDS, k=20_000))
TEXTS = {
    "prose": PROSE,
    "one word": "x" + "ab" * 30_001,
    "long tokens": ("=" * 640 + "\n") * 100,
    "swallowed spaces": "a <end>" + " " * 100_000 + "b",
}


@pytest.fixture(scope="module", params=["bytes", "unigram"])
def tokenizer(request):
    if request.param == "unigram":
        return fallbacks.tokenizer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm2_folder())
    tokenizer.add_tokens([transformers.AddedToken("<end>", rstrip=True)])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


@pytest.fixture
def reads(tokenizer, monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, read = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, text, **options: lengths.append(len(text)) or read(self, text, **options),
    )
    return lengths


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_text_that_just_fits_or_is_truncated_has_transformers_tokens(tokenizer, text):
    whole = tokenizer(text, return_offsets_mapping=True)
    encoder = TextEncoder(tokenizer, len(whole["input_ids"]), sees=False)
    assert encoder.encode(Preparation(GenerationRequest(text))) == whole["input_ids"]
    for count in (1, 5000):
        truncated = GenerationRequest(text, truncate=count)
        assert encoder.encode(Preparation(truncated)) == whole["input_ids"][-count:]
        tokenized = encoder.tokenize(Preparation(truncated))
        assert list(zip(tokenized.starts, tokenized.stops, strict=True)) == whole["offset_mapping"][-count:]


def test_only_the_end_of_a_text_that_is_far_too_long_is_read(tokenizer, reads):
    encoder, text = TextEncoder(tokenizer, 2000, sees=False), PROSE * 50
    with pytest.raises(TooLongError):
        encoder.encode(Preparation(GenerationRequest(text)))
    kept = encoder.encode(Preparation(GenerationRequest(text, truncate=100)))
    assert sum(reads) < len(PROSE)
    assert kept == tokenizer(PROSE)["input_ids"][-100:]


def test_counting_stops_when_the_client_has_left(tokenizer, reads):
    with pytest.raises(HandrailError) as refusal:
        TextEncoder(tokenizer, 100_000, sees=False).encode(
            Preparation(GenerationRequest(PROSE * 50), lambda: len(reads) == 2)
        )
    assert (refusal.value.code, len(reads)) == (ErrorCode.CANCELLED, 2)


@pytest.mark.parametrize("tokenizer", ["bytes"], indirect=True)
def test_rendering_stops_when_the_client_has_left(tokenizer):
    chat, is_gone = (Message("user", ("a",)),) * 100, iter([False] * 50 + [True])
    with pytest.raises(HandrailError, match="cancelled"):
        TextEncoder(tokenizer, 1000, sees=False).text_of(
            Preparation(GenerationRequest(chat), is_gone.__next__)
        )


def test_a_family_is_tokenised_once_and_one_that_never_fills_is_forgotten(tokenizer, reads):
    encoder, groups = TextEncoder(tokenizer, 100_000, sees=False), RequestGroups()
    calls = [Call(at, GenerationRequest(PROSE, group=RequestGroup("f", 5)), print) for at in range(4)]
    members = [groups.join(call, lambda: False) for call in calls]
    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(encoder.encode, members)
    assert (reads, others) == ([len(PROSE)], [first] * 3)
    step = weakref.ref(members[0].once("step", set))
    del calls, members
    gc.collect()
    assert step() is None
