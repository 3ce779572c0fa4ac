import json

import pytest
import torch
from transformers import AutoTokenizer

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, Finished, FinishReason, PromptScores, Text, Token
from handrail.core.requests import GenerationRequest, MarkedText, Message, Sampling, TokenIds
from handrail.worker.runtimes.generate.replies.defaults import check_implemented, read_defaults
from tests.support.checkpoints import tiny_llama
from tests.support.replies import Heard, ScriptedModel, sentencepiece_tokenizer

CHAT = (Message("user", ("Hi",)),)


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return ScriptedModel(AutoTokenizer.from_pretrained(smollm2_folder))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def model(request, smollm2):
    return smollm2 if request.param == "byte-level" else ScriptedModel(sentencepiece_tokenizer())


def configured(folder, **options):
    (folder / "generation_config.json").write_text(json.dumps(options))
    return folder


def added_up(heard):
    return "".join(token.text for token in heard.of(Token) if not token.special)


def test_each_token_is_told_before_the_text_that_it_completes(model):
    script = model.encode(" Iğdır 세계 👩‍👩‍👧")
    heard = model.answer(GenerationRequest("ok", top_tokens=0), script)
    *tokens, end = heard.of(Token)
    assert [token.id for token in tokens] == script
    assert added_up(heard) == heard.text == b"".join(token.utf8 for token in tokens).decode()
    assert heard.text == " Iğdır 세계 👩‍👩‍👧"
    assert (end.special, end.text) == (True, model.tokenizer.eos_token)
    for count in range(len(heard)):
        assert added_up(Heard(heard[:count])).startswith(Heard(heard[:count]).text)
    assert heard[-1] == Finished(FinishReason.EOS, len(model.encode("ok")), len(script) + 1)


@pytest.mark.parametrize("by_length", [True, False])
def test_the_pieces_add_up_when_the_reply_ends_inside_a_character(model, by_length):
    script = model.encode("a 👩")[:-1]
    request = GenerationRequest("ok", top_tokens=0, max_new_tokens=len(script) if by_length else None)
    heard = model.answer(request, script)
    assert added_up(heard) == heard.text
    assert heard.text.endswith("a \ufffd")


def test_a_chat_drops_its_first_space_and_other_prompts_keep_it(smollm2):
    for prompt, text in [(CHAT, "a b"), (TokenIds((500,)), " a b"), (MarkedText("ok", ()), " a b")]:
        heard = smollm2.answer(GenerationRequest(prompt, top_tokens=0), " a b", prompt=[500])
        assert added_up(heard) == heard.text == text


def test_an_echo_of_tokens_reads_as_the_whole_sequence_decoded(model):
    tokenizer = model.tokenizer
    whole = [tokenizer.bos_token_id, *model.encode("ok a"), tokenizer.eos_token_id, *model.encode(" a 👩 ok")]
    for cut in range(1, len(whole)):
        request = GenerationRequest(
            TokenIds(tuple(whole[:cut])), echo_prompt=True, ignore_eos=True, max_new_tokens=len(whole) - cut
        )
        heard = model.answer(request, whole[cut:], prompt=whole[:cut])
        assert heard.text == tokenizer.decode(whole, skip_special_tokens=True)


def test_log_probabilities_are_those_of_transformers_whatever_the_options():
    model = ScriptedModel(sentencepiece_tokenizer())
    network, prompt = tiny_llama(vocab_size=model.width).requires_grad_(False), model.encode("ok a 세계")
    sampling = Sampling(True, 0.5, top_k=9, repetition_penalty=2.0, logit_bias={7: 3.0}, seed=1)
    request = GenerationRequest("ok a 세계", sampling, 5, ignore_eos=True, top_tokens=3, score_prompt=True)
    heard, history = Heard(), list(prompt)
    reply = heard.open(model.replies, request, prompt)
    for rows in network(torch.tensor([prompt])).logits[0, :-1].split(2):
        reply.score(rows)
    while not reply.call.ended:
        history.append(reply.choose(network(torch.tensor([history])).logits[0, -1], history))
        reply.push(history[-1])
    assert [type(event) for event in heard[:3]] == [Accepted, PromptScores, Token]
    (scores,) = heard.of(PromptScores)
    first, *tokens = [*scores.tokens, *heard.of(Token)]
    assert (first.id, first.logprob) == (prompt[0], None)
    assert "".join(token.text for token in scores.tokens) == request.prompt
    expected = network(torch.tensor([history])).logits[0, :-1].log_softmax(-1)
    for token, token_id, row in zip(tokens, history[1:], expected, strict=True):
        assert (token.id, token.logprob) == (token_id, pytest.approx(float(row[token_id]), abs=1e-4))
        assert [other.id for other in token.alternatives] == row.topk(3).indices.tolist()
        assert [other.logprob for other in token.alternatives] == pytest.approx(row.topk(3)[0], abs=1e-4)


def test_no_new_tokens_scores_the_prompt_and_no_more(smollm2):
    heard = smollm2.answer(GenerationRequest("ok", max_new_tokens=0, top_tokens=1, score_prompt=True), "a")
    scores = PromptScores((Token(smollm2.encode("ok")[0], "ok", b"ok", None),))
    assert heard == [Accepted(), scores, Finished(FinishReason.LENGTH, 1, 0)]


def test_a_token_beyond_the_tokenizer_has_no_text_and_an_impossible_one_a_finite_score(smollm2):
    logits = torch.full((smollm2.width,), -torch.inf).index_fill(0, torch.tensor([smollm2.width - 1]), 0)
    heard = smollm2.run(GenerationRequest("ok", max_new_tokens=1, top_tokens=2), lambda _: logits)
    (token,) = heard.of(Token)
    assert (token.text, token.utf8, [one.logprob for one in token.alternatives]) == ("", b"", [0, -9999])


def test_a_stop_string_ends_the_reply_with_its_last_token_told(smollm2):
    heard = smollm2.answer(GenerationRequest("ok", stop=("o th",), top_tokens=0), " one two three four")
    assert (heard.text, added_up(heard)) == (" one tw", " one two three")
    assert heard[-1] == Finished(FinishReason.STOP_STRING, 1, 3, "o th")


def test_the_seed_that_is_reported_repeats_the_reply(smollm2):
    def sample(seed):
        request = GenerationRequest("ok", Sampling(do_sample=True, seed=seed), 6, ignore_eos=True)
        return smollm2.run(request, lambda _: torch.zeros(smollm2.width))

    first = sample(None)
    assert sample(first[-1].seed) == first != sample(first[-1].seed + 1)
    assert smollm2.answer(GenerationRequest("ok", Sampling(True, 0.0, seed=3)), "")[-1].seed is None


def test_penalties_count_the_reply_and_not_the_prompt(smollm2):
    (ok,), (no,) = smollm2.encode("ok"), smollm2.encode("no")
    logits = torch.zeros(smollm2.width).index_put((torch.tensor([ok, no]),), torch.tensor([9.0, 8.5]))
    request = GenerationRequest("ok", Sampling(frequency_penalty=1.0), 4)
    assert smollm2.run(request, lambda _: logits).text == "oknookno"


def test_the_cached_tokens_are_reported(smollm2):
    heard = Heard()
    reply = heard.open(smollm2.replies, GenerationRequest("ok", max_new_tokens=1), [5, 6, 7])
    reply.cached_tokens = 2
    reply.push(500)
    assert heard[-1].cached_tokens == 2


@pytest.mark.parametrize("method", ["choose", "score"])
def test_a_fault_fails_its_own_call_and_raises_nothing(smollm2, method, caplog):
    heard = Heard()
    reply = heard.open(smollm2.replies, GenerationRequest("ok", score_prompt=True), [5, 6])
    reply.choose(torch.zeros(0), [5, 6]) if method == "choose" else reply.score(torch.zeros(1))
    reply.push(500)
    assert (heard.failure.code, heard.of(Text)) == (ErrorCode.INTERNAL, [])
    assert "failed inside Handrail" in caplog.text


def test_the_ids_and_values_of_a_bias_are_checked(smollm2):
    def answer(bias):
        return smollm2.answer(GenerationRequest("ok", Sampling(logit_bias=bias), 1, top_tokens=0), "")

    assert answer({smollm2.width - 1: 100.0}).of(Token)[0].id == smollm2.width - 1
    for bias in [{smollm2.width: 1.0}, {-1: 1.0}, {5: float("nan")}]:
        with pytest.raises(HandrailError, match="logit_bias"):
            answer(bias)


def test_a_separate_prompt_takes_none_of_the_context_and_is_not_continued():
    model = ScriptedModel(sentencepiece_tokenizer(), context_tokens=3, separate_prompt=True)
    heard = model.answer(GenerationRequest("a a a a a"), "ok ok ok ok")
    assert (heard.text, heard[-1]) == ("ok ok ok", Finished(FinishReason.LENGTH, 5, 3))
    with pytest.raises(HandrailError, match="encoder-decoder"):
        model.answer(GenerationRequest("a", score_prompt=True), "")


def test_the_generation_config_holds_where_the_request_is_silent(tmp_path):
    configured(tmp_path, do_sample=True, temperature=0.6, min_p=0.1, typical_p=0.9, top_k=None, max_length=9)
    defaults = read_defaults(tmp_path, {"text_config": {"eos_token_id": [3, 4]}})
    sampler, seed = defaults.sampler(Sampling(min_p=0.0, seed=4))
    assert (sampler.temperature, sampler.min_p, sampler.typical_p, sampler.top_k, seed) == (0.6, 0, 0.9, 0, 4)
    assert defaults.sampler(Sampling(do_sample=False))[0].temperature == 0
    assert [defaults.token_limit(asked, 4, 20) for asked in (None, 7, 99)] == [5, 7, 16]
    assert [defaults.token_limit(None, prompt, 20) for prompt in (8, 9, 12)] == [1, 11, 8]
    assert defaults.end_tokens == {3, 4}


def test_an_older_checkpoint_has_its_defaults_in_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"repetition_penalty": 1.5, "max_length": 20, "num_beams": 1}')
    defaults = read_defaults(tmp_path, {})
    assert (defaults.sampling, defaults.max_length) == ({"repetition_penalty": 1.5}, None)
    (tmp_path / "config.json").write_text('{"no_repeat_ngram_size": 3, "text_config": {"num_beams": 2}}')
    with pytest.raises(HandrailError, match=r"model's no_repeat_ngram_size \(3\), num_beams \(2\)\.$"):
        check_implemented(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": "hot"},
        {"top_k": 1.5},
        {"stop_strings": ["a", 1]},
        {"top_p": 1.01},
        {"do_sample": "no"},
        {"eos_token_id": [2, "3"]},
        {"max_new_tokens": True},
        {"repetition_penalty": 0},
        {"min_p": float("nan")},
    ],
)
def test_an_ill_typed_generation_config_is_named_at_load(tmp_path, options):
    with pytest.raises(HandrailError, match=f"generation_config.json, {next(iter(options))} must be"):
        read_defaults(configured(tmp_path, **options), {})


@pytest.mark.parametrize("content", ["{", "7", "[]", '[["top_k", 1]]'])
def test_a_damaged_generation_config_is_named_at_load(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(HandrailError, match=r"generation_config\.json"):
        read_defaults(tmp_path, {})


def test_an_option_that_we_lack_is_refused_unless_transformers_will_apply_it(tmp_path):
    check_implemented(tmp_path)
    configured(tmp_path, num_beams=4, min_length=0, min_p=0.1)
    with pytest.raises(HandrailError, match=r"model's num_beams \(4\)\.$"):
        check_implemented(tmp_path)
    model = ScriptedModel(sentencepiece_tokenizer(), folder=tmp_path)
    assert model.answer(GenerationRequest("a"), "ok").text == " ok"
