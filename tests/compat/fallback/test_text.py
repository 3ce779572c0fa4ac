"""Text on transformers: real checkpoints through a server, and tiny ones through the runtime."""

import json
import re
import threading

import pytest
import torch
import transformers

from handrail.core import events
from handrail.core.errors import ErrorCode
from handrail.core.phases import TokenCounts
from handrail.core.requests import (
    GenerationRequest,
    Grammar,
    GrammarKind,
    Sampling,
    TokenIds,
    TokenizeRequest,
)
from handrail.core.specs import EngineOptions, Weights
from tests.support.checkpoints import tiny_decoder
from tests.support.fallbacks import (
    COUNT,
    PROMPT,
    ask,
    download,
    edit_json,
    reference,
    save_tiny,
    send,
    start,
    tokenizer,
)
from tests.support.servers import serve, wait_until
from tests.support.timings import reports_of


def save_bloom(folder):
    """It computes its attention itself, which only the trial at the start shows."""
    words = transformers.AutoTokenizer.from_pretrained(download("google-t5/t5-small"))
    for part in (words, tiny_decoder("bloom", vocab_size=len(words), tie_word_embeddings=False)):
        part.save_pretrained(folder)
    edit_json(folder / "config.json", max_position_embeddings=None)  # as published: the tokenizer has it
    return folder


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("AutoModelForCausalLM", "this model computes attention with its own code"),
        ("AutoModelForSeq2SeqLM", "the engine does not"),
    ],
)
def test_a_model_that_the_engine_refuses_gives_transformers_text_through_the_usual_routes(
    tmp_path, family, reason
):
    folder = save_bloom(tmp_path) if "Causal" in family else download("google-t5/t5-small")
    prompt = "translate English to German: The house is old."
    with serve(folder, wait=False) as server:
        model = getattr(transformers, family).from_pretrained(folder)
        expected = reference(model, transformers.AutoTokenizer.from_pretrained(folder), prompt)
        server.wait_for_log("Ready at")
        assert f"ops: transformers, as {reason}" in server.log
        body = {"inputs": prompt, "parameters": {"max_new_tokens": COUNT}}
        assert server.client.post("/generate", json=body).json()["generated_text"] == expected
        too_long = server.client.post("/generate", json={"inputs": "word " * 1100})
        assert (too_long.is_client_error, "too many for the context" in too_long.text) == (True, True)
        body = {"prompt": prompt, "max_tokens": COUNT, "temperature": 0, "stream": True}
        chunks = re.findall(r"^data: (\{.*)$", server.client.post("/v1/completions", json=body).text, re.M)
        assert "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks) == expected


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 1.6},
        {"forced_eos_token_id": 1, "suppress_tokens": list(range(2, 18))},
        {"watermarking_config": transformers.WatermarkingConfig(bias=3.0)},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "num_return_sequences": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_a_generation_config_apply_once(tmp_path, load, model_type, options):
    plain = reference(save_tiny(tmp_path, model_type))
    expected = reference(save_tiny(tmp_path, model_type, **options))
    assert ask(load(tmp_path)).text == expected != plain


@pytest.mark.parametrize(("model_type", "max_length"), [("gpt2", 27), ("bart", 6)])
def test_an_older_checkpoint_keeps_its_defaults_in_its_config(tmp_path, load, model_type, max_length):
    options = {"max_length": max_length, "repetition_penalty": 3.0, "min_length": max_length}
    model = save_tiny(tmp_path, model_type)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", **options)
    assert ask(load(tmp_path), count=None).text == reference(model, count=None, **options)


def test_a_prompt_past_the_configs_max_length_still_gets_a_whole_answer(tmp_path, load):
    save_tiny(tmp_path)
    unlimited = ask(load(tmp_path), count=None).text
    edit_json(tmp_path / "generation_config.json", max_length=2)
    assert ask(load(tmp_path), count=None).text == unlimited != ask(load(tmp_path), count=1).text


def test_a_request_overrides_the_config_and_a_seed_repeats(tmp_path, load):
    model = save_tiny(tmp_path, do_sample=True, temperature=5.0, repetition_penalty=9.0)
    runtime = load(tmp_path)
    greedy = ask(runtime, sampling=Sampling(top_k=1, repetition_penalty=1.0))
    assert greedy.text == reference(model, do_sample=False, repetition_penalty=1.0)
    first, second = ask(runtime, ignore_eos=True), ask(runtime, ignore_eos=True)
    assert (
        ask(runtime, sampling=Sampling(seed=first[-1].seed), ignore_eos=True).text
        == first.text
        != second.text
    )


def test_the_phases_and_tokens_are_reported_as_on_the_engine(tmp_path, load):
    save_tiny(tmp_path)
    reports = reports_of(load(tmp_path), GenerationRequest(PROMPT, max_new_tokens=3, ignore_eos=True))
    assert reports == (["prepare", "queue", "prefill", "decode"], TokenCounts(21, 0, 3))


def test_a_cutoff_in_the_config_narrows_sampling(tmp_path, load):
    model = save_tiny(tmp_path, do_sample=True, temperature=5.0, epsilon_cutoff=0.9)
    assert ask(load(tmp_path)).text == reference(model, do_sample=False)


def test_stops_and_end_tokens_behave_as_on_the_engine(tmp_path, load):
    text = reference(save_tiny(tmp_path))
    save_tiny(tmp_path, stop_strings=[text[5:7]])
    runtime = load(tmp_path)
    assert ask(runtime).text == text[: text.index(text[5:7])]
    assert ask(runtime, stop=(text[2:4],)).text == text[: text.index(text[2:4])]
    ending = Sampling(logit_bias={1: 100.0})
    assert ask(runtime, sampling=ending)[-1] == events.Finished(events.FinishReason.EOS, 21, 1)
    assert ask(runtime, sampling=ending, ignore_eos=True)[-1].generated_tokens == COUNT


def test_the_end_token_can_be_ignored_by_a_model_with_no_padding_token(tmp_path, load):
    save_tiny(tmp_path)
    for file in ("config.json", "generation_config.json"):
        edit_json(tmp_path / file, pad_token_id=None)
    heard = ask(load(tmp_path), sampling=Sampling(logit_bias={1: 100.0}), ignore_eos=True)
    assert heard.failure is None
    assert heard[-1].generated_tokens == COUNT


def test_a_grammar_holds_even_against_a_token_that_the_config_bans(tmp_path, load):
    vocabulary = tokenizer().get_vocab()
    save_tiny(tmp_path, suppress_tokens=[vocabulary["q"]])
    vocabulary["Ġ"] = vocabulary.pop("▁")
    special = {"unk_token": "<unk>", "bos_token": "</s>", "eos_token": "</s>"}
    transformers.GPT2Tokenizer(vocabulary, [], **special).save_pretrained(tmp_path)
    assert ask(load(tmp_path), grammar=Grammar(GrammarKind.REGEX, "qq")).text == "qq"


def test_log_probabilities_are_the_models_own(tmp_path, load):
    model, runtime = save_tiny(tmp_path), load(tmp_path, options=EngineOptions(Weights.EXACT, "cpu"))
    heard = ask(runtime, sampling=Sampling(repetition_penalty=2.0), top_tokens=0, score_prompt=True)
    tokens = [*heard.of(events.PromptScores)[0].tokens, *heard.of(events.Token)]
    ids = torch.tensor([token.id for token in tokens])
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=1e-4)
    assert list(send(runtime, TokenizeRequest(GenerationRequest(PROMPT)))[0].ids) == ids[:21].tolist()


def test_beam_search_samples_as_transformers_does_and_refuses_what_it_cannot_honour(tmp_path, load):
    model, runtime = save_tiny(tmp_path, num_beams=3), load(tmp_path)
    torch.manual_seed(7)
    expected = reference(model, do_sample=True, temperature=3.0, top_k=9)
    assert ask(runtime, sampling=Sampling(True, 3.0, 9, seed=7)).text == expected != reference(model)
    for name, options in {
        "grammar": {"grammar": Grammar(GrammarKind.REGEX, "a")},
        "log-probabilities": {"top_tokens": 0},
        "ignore_eos": {"ignore_eos": True},
        "presence_penalty": {"sampling": Sampling(presence_penalty=1.0)},
    }.items():
        (refusal,) = ask(runtime, **options)
        assert re.search(f"beam search.*{name}", refusal.message)


@pytest.mark.parametrize(("model_type", "most", "room"), [("gpt2", 39, 1), ("bart", 40, 40)])
def test_a_prompt_may_fill_the_context_but_not_pass_it(tmp_path, load, model_type, most, room):
    save_tiny(tmp_path, model_type)
    runtime = load(tmp_path)
    for ids, cause in [((5,) * (most + 1), "context of 40 tokens"), ((5, 30), "token 30"), ((), "empty")]:
        (refusal,) = ask(runtime, TokenIds(ids))
        assert cause in refusal.message
    finished = ask(runtime, TokenIds((5,) * most), 99, ignore_eos=True)[-1]
    assert finished == events.Finished(events.FinishReason.LENGTH, most, room)


def test_a_waiting_call_and_a_running_one_can_be_cancelled(tmp_path, load):
    model, runtime = save_tiny(tmp_path), load(tmp_path)
    request, resumed = GenerationRequest(PROMPT, max_new_tokens=COUNT), threading.Event()
    running, ran = start(runtime, request, lambda event: isinstance(event, events.Text) and resumed.wait(60))
    wait_until(lambda: ran.text)
    (waiting, waited), (last, heard) = start(runtime, request), start(runtime, request)
    wait_until(lambda: waited and heard)
    waiting.cancelled = True
    wait_until(lambda: waiting.ended, 30)
    assert (waited.failure.code, waited.text, heard.text) == (ErrorCode.CANCELLED, "", "")
    running.cancelled = True
    resumed.set()
    wait_until(lambda: running.ended and last.ended)
    assert (ran.failure.code, len(ran.of(events.Text))) == (ErrorCode.CANCELLED, 1)
    assert heard.text == reference(model)
