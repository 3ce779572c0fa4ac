import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import FinishReason
from handrail.core.requests import GenerationRequest, Grammar, GrammarKind, Message, Sampling
from handrail.engine.batch_sampling import draw_tokens
from handrail.worker.runtimes.generate.chats import ChatTemplate
from handrail.worker.runtimes.generate.replies import constraints, grammars
from tests.support.replies import Heard, ScriptedModel, sentencepiece_tokenizer, wordpiece_tokenizer

PERSON = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["city", "age"],
    "additionalProperties": False,
}
CHAT = (Message("user", ("Ada is 36 years old and lives in Paris. Give her city and age as JSON.",)),)


def regex(source):
    return Grammar(GrammarKind.REGEX, source)


def schema(value):
    return Grammar(GrammarKind.JSON_SCHEMA, json.dumps(value))


def asking(grammar, **options):
    return GenerationRequest("ok", grammar=grammar, **options)


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return ScriptedModel(AutoTokenizer.from_pretrained(smollm2_folder))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def model(request, smollm2):
    return smollm2 if request.param == "byte-level" else ScriptedModel(sentencepiece_tokenizer())


def test_a_real_model_fills_in_a_schema(smollm2, smollm2_folder):
    network = AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32).requires_grad_(False)
    request, cache = GenerationRequest(CHAT, grammar=schema(PERSON), max_new_tokens=40), None

    def next_logits(history):
        nonlocal cache
        output = network(torch.tensor([history[-1:] if cache else history]), cache=cache)
        cache = output.cache
        return output.logits[0, -1]

    heard = smollm2.run(request, next_logits, ChatTemplate(smollm2.tokenizer, sees=False).render(request))
    assert (json.loads(heard.text), heard[-1].reason) == ({"city": "Paris", "age": 36}, FinishReason.EOS)


@pytest.mark.parametrize("seed", range(4))
def test_a_model_that_draws_at_random_still_satisfies_the_grammar(model, seed):
    def draw(grammar):
        request = GenerationRequest(CHAT, Sampling(do_sample=True, seed=seed), grammar=grammar)
        return model.run(request, lambda _: torch.zeros(model.width), prompt="ok").text

    pattern = r" (Iğdır|서울|👩)/\d{2,4}\n[a-c]+"
    assert re.fullmatch(pattern, draw(regex(pattern)), re.ASCII)
    person = json.loads(draw(schema(PERSON)))
    assert (list(person), len(person["city"]) <= 12, person["age"] in range(121)) == (
        ["city", "age"],
        True,
        True,
    )


def test_the_reply_ends_with_the_grammar_even_on_its_last_allowed_token(smollm2):
    heard = smollm2.answer(asking(regex(r"\d{3}"), max_new_tokens=3), "12345")
    assert (heard.text, heard[-1].reason, heard[-1].generated_tokens) == ("123", FinishReason.EOS, 3)
    assert (
        smollm2.answer(asking(regex(r"\d{3}"), max_new_tokens=2), "12345")[-1].reason is FinishReason.LENGTH
    )


def test_a_grammar_that_only_the_empty_text_satisfies_gives_it(smollm2):
    heard = smollm2.answer(asking(regex("")), "Hello")
    assert (heard.text, heard[-1].reason) == ("", FinishReason.EOS)


def test_every_end_token_ends_a_reply_but_only_a_complete_one(smollm2):
    ends = [0, 2, *smollm2.encode("x")]
    model, digits = ScriptedModel(smollm2.tokenizer, ends=ends), smollm2.encode("12")
    for end in ends:
        assert model.answer(asking(regex(r"[0-9x]{2,}")), [*digits, end, *digits]).text == "12"
        assert len(model.answer(asking(regex(r"[0-9x]{3,}")), [*digits, end]).text) >= 3


def test_white_space_is_not_endless_whatever_the_schema_asks(smollm2):
    logits = torch.zeros(smollm2.width).index_fill(0, torch.tensor(smollm2.encode("\n")), 9.0)
    lax = {"const": [1, 2], "x-guidance": {"whitespace_pattern": r"\s+"}}
    assert json.loads(smollm2.run(asking(schema(lax)), lambda _: logits).text) == [1, 2]


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        (regex("(a"), "unclosed group"),
        (regex("a\\"), "incomplete escape"),
        (regex("(?=a)b"), "look-around"),
        (regex(r"[^\s\S]"), "no text can satisfy"),
        (regex("\ud800"), "not valid Unicode"),
        (regex("(" * 3000 + ")" * 3000), "nested"),
        (regex("a?" * 4000), "cannot be used"),
        (Grammar(GrammarKind.JSON_SCHEMA, "{"), "not valid JSON"),
        (Grammar(GrammarKind.JSON_SCHEMA, "[" * 100_000), "not valid JSON"),
        (schema([]), "must be an object"),
        (schema({"type": "objet"}), "Invalid type: objet"),
        (schema({"maximum": float("nan")}), "cannot be used"),
        (schema({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (schema({"$ref": "other.json"}), "does not fetch"),
        (
            schema(
                {"allOf": [{"anyOf": [{"required": [f"{n}a"]}, {"required": [f"{n}b"]}]} for n in range(40)]}
            ),
            "large",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_the_client_s_error(smollm2, grammar, complaint):
    with pytest.raises(HandrailError, match=complaint) as refusal:
        smollm2.answer(asking(grammar), "")
    assert refusal.value.code is ErrorCode.INVALID
    assert len(refusal.value.message) < 400
    assert "rule0" not in refusal.value.message


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def chained(total_depth):
    """Each link is at depth 3. The rest of the depth goes to a reference that leads to the first."""
    links = total_depth // 3 - 1
    start = {"$ref": "#/$defs/0"}
    for _ in range(total_depth - 3 * links - 1):
        start = {"items": start}
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(links)}
    return start | {"$defs": chain | {str(links): {}}}


@pytest.mark.parametrize(
    ("make", "limit", "complaint"),
    [
        (lambda size: schema(nested(size)), grammars.MAX_SCHEMA_DEPTH, "nested too deeply"),
        (lambda size: schema({"examples": [0] * (size - 2)}), grammars.MAX_SCHEMA_VALUES, "too large"),
        (lambda size: schema(chained(size)), grammars.MAX_REFERENCE_DEPTH, "too many references"),
    ],
)
def test_each_limit_holds_at_its_boundary(smollm2, make, limit, complaint):
    with pytest.raises(HandrailError, match=complaint):
        smollm2.answer(asking(make(limit + 1)), "")
    assert smollm2.answer(asking(make(limit), max_new_tokens=1), "").failure is None


def test_a_reply_that_the_model_cannot_continue_fails_alone(smollm2):
    heard = smollm2.run(asking(regex("세")), lambda _: torch.zeros(20))
    assert "no token that the grammar allows" in heard.failure.message


def test_replies_that_are_drawn_as_a_batch_are_those_chosen_alone(smollm2):
    sampling = Sampling(True, 0.9, top_k=9, repetition_penalty=1.5, frequency_penalty=0.5, seed=1)
    requests = [
        asking(regex("[a-z]{40}"), sampling=sampling, max_new_tokens=6, top_tokens=2),
        GenerationRequest("ok", sampling, 6),
        asking(regex("세")),
    ]
    wide = 3 * torch.randn(smollm2.width, generator=torch.Generator().manual_seed(0))
    logits, prompt = [wide, wide, wide[:20]], wide.topk(2).indices.tolist()
    heard, histories = [Heard() for _ in requests], [list(prompt) for _ in requests]
    replies = [one.open(smollm2.replies, asked, prompt) for one, asked in zip(heard, requests, strict=True)]
    for _ in range(6):
        draws = [reply.describe_draw(own) for reply, own in zip(replies, histories, strict=True)]
        for reply, own, drawn in zip(replies, histories, draw_tokens(logits, draws).wait(), strict=True):
            own.append(reply.accept(drawn))
            reply.push(own[-1])
    for together, request, row in zip(heard, requests, logits, strict=True):
        assert together == smollm2.run(request, lambda _, row=row: row, prompt)
    assert [bool(one.failure) for one in heard] == [False, False, True]


def test_what_a_grammar_cannot_go_with_is_refused(smollm2):
    with pytest.raises(HandrailError, match="ignore_eos"):
        smollm2.answer(asking(regex("a"), ignore_eos=True), "")
    with pytest.raises(HandrailError, match="byte-level or byte-fallback"):
        ScriptedModel(wordpiece_tokenizer()).answer(asking(regex("one")), "", prompt="one")


def test_the_vocabulary_is_indexed_once_and_only_for_a_grammar(monkeypatch):
    built, build = [], constraints.from_tokenizer
    monkeypatch.setattr(constraints, "from_tokenizer", lambda *a, **k: built.append(1) or build(*a, **k))
    model = ScriptedModel(sentencepiece_tokenizer())
    model.answer(asking(None), "a")
    assert not built
    assert [model.answer(asking(regex(text)), "").text for text in "ab"] == ["a", "b"]
    assert len(built) == 1
