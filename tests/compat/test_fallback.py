"""Checkpoints that run on transformers: real ones through a server, and tiny ones through the runtime."""

import functools
import io
import json
import re
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from transformers.video_utils import load_video

from handrail.core import events, limits
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import (
    GenerationRequest,
    Grammar,
    GrammarKind,
    LoadAdapter,
    MarkedText,
    Media,
    Message,
    Modality,
    Sampling,
    TokenIds,
    TokenizeRequest,
    UnloadAdapter,
)
from handrail.core.runtime import Call
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.runtimes.generate.fallback import load_fallback
from handrail.runtimes.generate.runtime import load_generator
from tests.support import checkpoints
from tests.support.clips import make_clip, make_picture
from tests.support.replies import Heard
from tests.support.servers import serve, wait_until

PROMPT = "one two one two one"
COUNT = 12


def download(repository):
    return Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))


@functools.cache
def tokenizer():
    letters = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    return transformers.T5Tokenizer([(letter, -1.0) for letter in letters], extra_ids=0)


def save_tiny(folder, model_type="gpt2", **generation):
    shared = {"vocab_size": len(tokenizer()), "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
    shared["tie_word_embeddings"] = False  # or a random model would only repeat its last token
    if model_type == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        config = transformers.BartConfig(d_model=32, max_position_embeddings=40, **sizes, **shared)
        model = transformers.BartForConditionalGeneration(config)
    else:
        config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=40, **shared)
        model = transformers.GPT2LMHeadModel(config)
    model.generation_config.update(**generation)
    checkpoints.randomise(model).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def reference(model, words=None, prompt=PROMPT, count=COUNT, **options):
    """The text that transformers adds."""
    words = words or tokenizer()
    inputs = words(prompt, return_tensors="pt") if isinstance(prompt, str) else prompt
    tokens = model.generate(**inputs, **({"max_new_tokens": count} if count else {}), **options)[0]
    decode = functools.partial(words.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return decode(tokens)[len(decode(tokens[:start])) :]


@pytest.fixture
def load():
    with ExitStack() as loaded:
        yield lambda folder, **spec: loaded.enter_context(
            closing(load_fallback(EngineSpec(str(folder), **spec), "the test says so"))
        )


def start(runtime, request, on_event=lambda event: None):
    heard = Heard()
    call = Call(1, request, lambda frame: (heard.append(frame.content), on_event(frame.content)))
    runtime.execute([call])
    return call, heard


def send(runtime, request):
    call, heard = start(runtime, request)
    wait_until(lambda: call.ended)
    return heard


def ask(runtime, prompt=PROMPT, count=COUNT, **options):
    return send(runtime, GenerationRequest(prompt, max_new_tokens=count, **options))


@pytest.mark.parametrize(
    ("repository", "family", "prompt"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "The lighthouse keeper opened the"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: The house is old."),
    ],
)
def test_a_real_model_gives_transformers_text_through_the_usual_routes(repository, family, prompt):
    folder = download(repository)
    with serve(folder, wait=False) as server:
        model = getattr(transformers, family).from_pretrained(folder)
        expected = reference(model, transformers.AutoTokenizer.from_pretrained(folder), prompt)
        server.wait_for_log("Ready at")
        assert "ops: transformers, as " in server.log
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


def test_a_grammar_holds_even_against_a_token_that_the_config_bans(tmp_path, load):
    vocabulary = tokenizer().get_vocab()
    save_tiny(tmp_path, suppress_tokens=[vocabulary["q"]])
    vocabulary["Ġ"] = vocabulary.pop("▁")
    special = {"unk_token": "<unk>", "bos_token": "</s>", "eos_token": "</s>"}
    transformers.GPT2Tokenizer(vocabulary, [], **special).save_pretrained(tmp_path)
    assert ask(load(tmp_path), grammar=Grammar(GrammarKind.REGEX, "qq")).text == "qq"


def test_log_probabilities_are_the_models_own(tmp_path, load):
    model, runtime = save_tiny(tmp_path), load(tmp_path)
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


def test_each_adapter_gives_pefts_text_and_leaves_the_base_alone(tmp_path, load):
    model = save_tiny(tmp_path)
    options = {
        "a.1": {"target_modules": ["c_attn"], "lora_alpha": 30},
        "b": {"target_modules": ["c_fc"], "lora_alpha": 30, "use_dora": True, "modules_to_save": ["ln_f"]},
    }
    expected = {None: reference(model)}
    for name, own in options.items():
        adapted = checkpoints.save_adapter(model, tmp_path / name, fan_in_fan_out=True, **own)
        expected[name] = reference(adapted)
    assert len(set(expected.values())) == 3
    runtime = load(tmp_path, adapters={"a.1": str(tmp_path / "a.1")})
    assert send(runtime, LoadAdapter("b", str(tmp_path / "b"))) == [events.Done()]
    for name in ("b", None, "a.1", "b"):
        assert ask(runtime, adapter=name).text == expected[name]
    (unknown,) = ask(runtime, adapter="c")
    assert (unknown.code, unknown.message.endswith("has: a.1, b.")) == (ErrorCode.NOT_FOUND, True)
    for name, kept in (("b", "a.1"), ("a.1", None)):
        assert send(runtime, UnloadAdapter(name)) == [events.Done()]
        assert ask(runtime, adapter=name).failure.code is ErrorCode.NOT_FOUND
        assert ask(runtime, adapter=kept).text == expected[kept]
    assert ask(load(tmp_path, default_adapter=str(tmp_path / "b"))).text == expected["b"]


def test_an_unfit_adapter_is_refused_and_changes_nothing(tmp_path, load):
    model, runtime, folder = save_tiny(tmp_path), load(tmp_path), tmp_path / "adapter"
    for change, cause in [
        ({"r": 5}, "another rank"),
        ({"r": 10**6}, "its rank"),
        ({"target_modules": ["c_fc"]}, "made for another"),
        ({"target_modules": ["q_proj"]}, "q_proj"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        (None, "no adapter_model.safetensors"),
    ]:
        adapted = checkpoints.save_adapter(model, folder, target_modules=["c_attn"], fan_in_fan_out=True)
        edit_json(folder / "adapter_config.json", **change or {})
        if change is None:
            (folder / "adapter_model.safetensors").unlink()
            adapted.save_pretrained(folder, safe_serialization=False, save_embedding_layers=False)
        assert cause in send(runtime, LoadAdapter("bad", str(folder))).failure.message
        assert ask(runtime).text == reference(model)


def test_nf4_gives_the_text_of_bitsandbytes(tmp_path, load):
    exact = reference(save_tiny(tmp_path))
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    runtime = load(tmp_path, options=EngineOptions(Weights.NF4, "cpu"))
    assert runtime.details == {
        "weights": "nf4",
        "ops": "transformers, as the test says so",
        "context": "40 tokens",
    }
    assert ask(runtime).text == reference(model) != exact


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({}, {"weights": Weights.INT8}, "but not int8"),
        ({}, {"cache_bytes": 2**30}, "--cache-memory"),
        ({}, {"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"n_layer": 3}, {}, "'transformer.h.2.* is missing"),
        ({"n_positions": 50}, {}, "'transformer.wpe.weight'.* does not fit"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "--trust-remote-code"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, {}, "not generate text.*handler.py"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "not generate text"),
        ({"model_type": "bert", "architectures": None}, {}, "not generate text"),
        ({"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}, {}, "not generate"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path, load, config, options, cause):
    save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(HandrailError, match=cause):
        load(tmp_path, options=EngineOptions(**options))


def test_a_pickle_is_never_loaded(tmp_path, load):
    weights = save_tiny(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(HandrailError, match=r"no model\.safetensors"):
        load(tmp_path)
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(HandrailError, match=r"pytorch_model\.bin .* cannot be read"):
        load(tmp_path)


def test_images_and_video_give_transformers_text(tmp_path, load, monkeypatch, caplog):
    runtime = load(checkpoints.save_tiny_smolvlm(tmp_path))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    picture, clip = make_picture(), make_clip(40)
    (tmp_path / "clip.mp4").write_bytes(clip)

    def check(media, part, **options):
        content = [
            {"type": "text", "text": "What?"},
            {"type": media.modality.value, media.modality.value: part},
        ]
        inputs = checkpoints.process_chat(processor, content, processor_kwargs=options)
        heard = ask(runtime, (Message("user", ("What?", media)),), 4)
        assert heard.text == reference(model, processor.tokenizer, inputs, 4).removeprefix(" ")
        assert heard[-1].prompt_tokens == inputs["input_ids"].shape[1]

    image = Image.open(io.BytesIO(picture))
    check(Media(Modality.IMAGE, picture), image)
    check(Media(Modality.IMAGE, picture, one_tile=True), image, do_image_splitting=False)
    frames, metadata = load_video(str(tmp_path / "clip.mp4"), backend="pyav")
    for own, theirs in (({}, {}), ({"fps": 5.0, "max_frames": 3}, {"num_frames": 3})):
        sampling = {"video_metadata": [metadata], "do_sample_frames": True, **theirs}
        check(Media(Modality.VIDEO, clip, **own), frames, **sampling)
    media = (Media(Modality.IMAGE, picture),)
    assert "refused the prompt" in ask(runtime, MarkedText("<image><image>", media)).failure.message
    assert "refused" not in caplog.text
    inward = (Media(Modality.IMAGE, b"", (tmp_path / "clip.mp4").as_uri()),)
    assert "--media-root" in ask(runtime, MarkedText("<image>", inward)).failure.message
    monkeypatch.setattr(limits, "MAX_FALLBACK_PIXEL_BYTES", 3 * 64 * 48)
    assert ask(runtime, MarkedText("<image>", media), 1).failure is None
    assert ask(runtime, MarkedText("<image><image>", media * 2)).failure.code is ErrorCode.TOO_LARGE


def test_low_detail_is_refused_where_the_processor_always_tiles(tmp_path, load):
    runtime = load(checkpoints.save_tiny_llava(tmp_path, "llava_next"))
    for media, cause in [
        (Media(Modality.IMAGE, make_picture(), one_tile=True), "detail 'low'"),
        (Media(Modality.IMAGE, make_picture((402, 2))), "at most 200 times"),
        (Media(Modality.VIDEO, make_clip(2)), "has a video"),
    ]:
        assert cause in ask(runtime, MarkedText("<image>", (media,))).failure.message


def test_a_config_cannot_choose_the_attention_kernel(tmp_path, load):
    model = save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", attn_implementation="no_such_kernel")
    assert ask(load(tmp_path)).text == reference(model)


def test_the_limits_of_a_request_hold_here_too(tmp_path, load):
    lowered = limits.RequestLimits(max_image_pixels=64 * 48, max_frames=2, max_total_tokens=300)
    runtime = load(checkpoints.save_tiny_smolvlm(tmp_path), limits=lowered)
    assert "300 tokens, which must also hold the reply (--max-total-tokens)" in (
        ask(runtime, TokenIds((5,) * 300)).failure.message
    )
    assert ask(runtime, TokenIds((5,) * 299))[-1].generated_tokens == 1
    larger, largest = (Media(Modality.IMAGE, make_picture((64, height))) for height in (49, 48))
    assert "--max-pixels" in ask(runtime, MarkedText("<image>", (larger,))).failure.message
    assert ask(runtime, MarkedText("<image>", (largest,)), 1).failure is None
    for options in ({}, {"fps": 10.0}):
        clip = Media(Modality.VIDEO, make_clip(40), **options)
        assert ask(runtime, MarkedText("<video>", (clip,)), 1, echo_prompt=True).text.count("Frame from") == 2


REMOTE_CODE = """
import transformers

class Config(transformers.GPT2Config):
    model_type = "own"

class Model(transformers.GPT2LMHeadModel):
    config_class = Config

class Tokenizer(transformers.T5Tokenizer):
    pass
"""


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (
            "config.json",
            {
                "model_type": "own",
                "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
            },
        ),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "Tokenizer", "auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}},
        ),
    ],
)
def test_remote_code_runs_only_when_it_is_trusted(tmp_path, load, monkeypatch, file, changes):
    folder, mark = tmp_path / file.removesuffix(".json"), tmp_path / "ran"
    expected = reference(save_tiny(folder))
    (folder / "own.py").write_text(f"{REMOTE_CODE}\nopen({str(mark)!r}, 'w').close()")
    edit_json(folder / file, **changes)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.delenv("HF_TRUST_REMOTE_CODE", raising=False)
    with pytest.raises(HandrailError, match=r"^This checkpoint needs remote code.*--trust-remote-code.$"):
        load(folder)
    assert not mark.exists()
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    assert ask(load(folder)).text == expected
    assert mark.exists()


def test_the_engine_never_stands_in_for_a_familys_remote_variant(tmp_path, monkeypatch):
    checkpoints.tiny_llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\nclass OwnForCausalLM(transformers.LlamaForCausalLM): ..."
    )
    auto_map = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(tmp_path / "config.json", architectures=["OwnForCausalLM"], auto_map=auto_map)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "0")
    with pytest.raises(HandrailError, match="--trust-remote-code"):
        load_generator(EngineSpec(str(tmp_path)))
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    # transformers remembers a remote class for its config, which would reach the tests that follow.
    monkeypatch.setattr(transformers.AutoModelForCausalLM._model_mapping, "_extra_content", {})
    with closing(load_generator(EngineSpec(str(tmp_path)))) as runtime:
        assert runtime.details["ops"] == "transformers, as its model is remote code"
