"""An adapter is its whole folder, however it is loaded, on the engine and on transformers."""

import io
import json
import shutil
import warnings
from contextlib import closing
from dataclasses import replace

import peft
import pytest
import tokenizers
import transformers
from PIL import Image

from handrail.core import events
from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, LoadAdapter, Media, Message, Modality, TokenizeRequest
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.targets import resolve as targets
from handrail.worker.runtimes.generate.fallback.runtime import load_fallback
from handrail.worker.runtimes.generate.processors import adapt_processor
from handrail.worker.runtimes.generate.runtime import load_generator
from tests.support.acceleration import Bench
from tests.support.adapters import KINDS, load_with_peft, train_adapter
from tests.support.checkpoints import greedy_reference, tiny_llama, tiny_llava
from tests.support.fallbacks import ask, edit_json, send, start
from tests.support.servers import wait_until

COUNT = 10
QUESTION = "one two<a>three"
CHAT = (Message("user", (QUESTION,)),)
EXACT = EngineOptions(Weights.EXACT)
OWN_TEMPLATE = "<c>{{ messages[0].content }}<b>"
RUNTIMES = {"engine": load_generator, "transformers": lambda spec: load_fallback(spec, "the test says so")}

# PEFT's advice to those who train, which a server only logs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")


def make_tokenizer():
    """A token a byte."""
    letters = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: at for at, one in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "Q: {{ messages[0].content }} A:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )


def generate(model, words, **options):
    """The new tokens, and their text."""
    chat = [{"role": "user", "content": QUESTION}]
    inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=COUNT, pad_token_id=0, **options)[0]
    tokens = tokens[inputs["input_ids"].shape[1] :].tolist()
    return tokens, words.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("folders")


@pytest.fixture(scope="module")
def base(root):
    model = tiny_llama(vocab_size=257, attention_bias=True, bos_token_id=None, eos_token_id=0)
    model.save_pretrained(root / "base")
    make_tokenizer().save_pretrained(root / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(root / "base")


@pytest.fixture(scope="module")
def expected(root, base):
    """PEFT's answer by the adapter's name. This also saves the adapters."""
    answers = {None: generate(base, make_tokenizer())}
    for name, options in KINDS.items():
        folder, words, grows = (
            train_adapter(base, root / name, **options),
            make_tokenizer(),
            options.get("grows", 0),
        )
        if grows > 0:
            words.add_tokens(["<a>", "<b>", "<c>"])
            words.chat_template = OWN_TEMPLATE
            words.save_pretrained(folder)
        answers[name] = generate(load_with_peft(base, folder, grows), words)
    answers.update(save_text_files(root, base))
    assert len({text for _, text in answers.values()}) == len(answers)
    return answers


def save_text_files(root, base):
    """Adapters that differ in the files beside their weights."""
    answers, words = {}, make_tokenizer()
    names = ("end token", "generation config", "template only", "unsaved rows", "remarks")
    ends, configured, templated, unsaved, remarked = (root / name for name in names)
    for rank, folder in enumerate((ends, configured, templated, remarked), 1):
        train_adapter(base, folder, r=rank, lora_alpha=10**rank / 9**rank)

    endless, _ = generate(model := load_with_peft(base, ends), words)
    ending = make_tokenizer()
    ending.eos_token = ending.convert_ids_to_tokens(endless[4])
    ending.save_pretrained(ends)
    ending = transformers.AutoTokenizer.from_pretrained(ends)
    answers[ends.name] = generate(model, ending, eos_token_id=[0, ending.eos_token_id])
    assert len(answers[ends.name][0]) < COUNT

    plain = generate(model := load_with_peft(base, configured), words)
    config = transformers.GenerationConfig(repetition_penalty=0.2, eos_token_id=[0, 1])
    config.save_pretrained(configured)
    answers[configured.name] = generate(model, words, repetition_penalty=0.2, eos_token_id=[0, 1])
    assert answers[configured.name] != plain

    words.chat_template = OWN_TEMPLATE
    (templated / "chat_template.jinja").write_text(OWN_TEMPLATE, encoding="utf-8-sig")
    answers[templated.name] = generate(load_with_peft(base, templated), words)

    answers[remarked.name] = generate(load_with_peft(base, remarked), make_tokenizer())
    edit_json(remarked / "adapter_config.json", unsloth_training_method="lora", remarks="the best so far")

    # The rows of <a> and <b> are nowhere, so PEFT makes them up.
    words.add_tokens(["<a>", "<b>", "<c>"])
    options = {"grows": 3, "trainable_token_indices": [-1], "task_type": "CAUSAL_LM"}
    words.save_pretrained(train_adapter(base, unsaved, saves_tables=False, **options))
    with warnings.catch_warnings(action="ignore"):
        answers[unsaved.name] = generate(peft.AutoPeftModelForCausalLM.from_pretrained(unsaved), words)
    return answers


def answer_together(runtime, names):
    requests = (GenerationRequest(CHAT, max_new_tokens=COUNT, top_tokens=0, adapter=name) for name in names)
    calls = [start(runtime, request) for request in requests]
    wait_until(lambda: all(call.ended for call, _ in calls))
    assert not [heard.failure for _, heard in calls if heard.failure]
    return [([token.id for token in heard.of(events.Token)], heard.text) for _, heard in calls]


def assert_answers(runtime, expected):
    for (name, (tokens, text)), answer in zip(
        expected.items(), answer_together(runtime, expected), strict=True
    ):
        assert answer == (tokens, text.removeprefix(" ")), name


@pytest.mark.parametrize("runner", RUNTIMES)
def test_adapters_that_are_given_at_the_start_or_loaded_later_answer_as_in_peft(root, expected, runner):
    folders = {name: str(root / name) for name in expected if name}
    with closing(RUNTIMES[runner](EngineSpec(str(root / "base"), EXACT, folders))) as runtime:
        assert runtime.details["ops"].startswith("transformers") == (runner == "transformers")
        for name, folder in folders.items():
            assert send(runtime, LoadAdapter(f"{name} later", folder)) == [events.Done()]
        assert_answers(runtime, expected | {f"{name} later": expected[name] for name in folders})
        (split,) = send(runtime, TokenizeRequest(GenerationRequest(CHAT, adapter="grown")))
        assert (split.text, split.ids[0]) == (f"<c>{QUESTION}<b>", 259)


@pytest.mark.parametrize("runner", RUNTIMES)
def test_an_adapter_as_the_target_answers_as_in_peft(root, expected, runner):
    for name in filter(None, expected):
        with closing(RUNTIMES[runner](identify(root / name))) as runtime:
            assert_answers(runtime, {None: expected[name]})


def identify(folder, **aliases):
    return targets.identify_target(str(folder), EXACT, aliases, {}).spec


@pytest.mark.parametrize("runner", RUNTIMES)
def test_weights_beside_an_adapter_get_it_once(root, base, expected, runner, tmp_path):
    merged, whole = (shutil.copytree(root / "DoRA", tmp_path / name) for name in ("merged", "whole"))
    load_with_peft(base, merged).merge_and_unload().save_pretrained(merged)
    make_tokenizer().save_pretrained(merged)
    shutil.copytree(root / "base", whole, dirs_exist_ok=True)
    edit_json(whole / "adapter_config.json", base_model_name_or_path=None)
    for folder in (merged, whole):
        with closing(RUNTIMES[runner](identify(folder))) as runtime:
            assert_answers(runtime, {None: expected["DoRA"]})
    edit_json(merged / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(HandrailError, match="if the weights beside it have the adapter merged in"):
        identify(merged)


@pytest.mark.parametrize(("saved", "fetched"), [("v1", "v1"), (None, None), ("unsloth", None)])
def test_the_base_is_fetched_at_the_adapters_revision(root, base, saved, fetched, tmp_path, monkeypatch):
    repositories = {("owner/base", fetched): root / "base"}
    monkeypatch.setattr(targets, "download_repository", lambda *place: repositories[place])
    config = {"base_model_name_or_path": "owner/base", "revision": saved}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert identify(tmp_path).folder == str(root / "base")


def test_a_generation_config_beyond_the_engine_moves_the_model_or_is_refused_later(root, base, tmp_path):
    model = load_with_peft(base, train_adapter(base, tmp_path))
    banned = generate(model, make_tokenizer())[0][:1]
    transformers.GenerationConfig(suppress_tokens=banned).save_pretrained(tmp_path)
    spec = EngineSpec(str(root / "base"), EXACT)
    with closing(load_generator(replace(spec, adapters={"own": str(tmp_path)}))) as runtime:
        assert_answers(runtime, {"own": generate(model, make_tokenizer(), suppress_tokens=banned)})
    with closing(load_generator(spec)) as runtime:
        assert "suppress_tokens" in send(runtime, LoadAdapter("own", str(tmp_path))).failure.message
        (tmp_path / "generation_config.json").unlink()
        (tmp_path / "tokenizer.json").write_text("{")
        refusal = send(runtime, LoadAdapter("own", str(tmp_path))).failure
        assert "tokenizer or processor in its folder cannot be read" in refusal.message
        assert ask(runtime, adapter="own").failure


def test_the_end_token_of_a_saved_tokenizer_counts_where_the_base_runs_past_it(root, base, tmp_path):
    model = load_with_peft(base, train_adapter(base, tmp_path / "adapter"))
    words = make_tokenizer()
    words.eos_token = words.convert_ids_to_tokens(generate(model, words)[0][4])
    for folder in (shutil.copytree(root / "base", tmp_path / "base"), tmp_path / "adapter"):
        words.save_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    with closing(load_generator(EngineSpec(str(tmp_path / "base"), EXACT, {}, str(folder)))) as runtime:
        assert_answers(runtime, {None: generate(model, words, eos_token_id=[0, words.eos_token_id])})


def test_what_an_adapters_tokenizer_lacks_is_the_bases(root, base, tmp_path):
    words = make_tokenizer()
    words.add_tokens(["<a>"])
    words.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    joined = adapt_processor(make_tokenizer(), root / "base", tmp_path, sees=False)
    assert (len(joined), joined.eos_token, joined.chat_template) == (258, "<end>", words.chat_template)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "!"}))
    joined = adapt_processor(make_tokenizer(), root / "base", tmp_path, sees=False)
    assert (len(joined), joined.eos_token) == (257, "!")


@pytest.mark.parametrize("tied", [False, True])
def test_under_accelerate_each_kind_answers_as_in_peft(tied, tmp_path, monkeypatch):
    """The engine takes those that only overwrite the model's weights."""
    bench, model = (
        Bench(monkeypatch),
        tiny_llama(tie_word_embeddings=tied, attention_bias=True, eos_token_id=None),
    )
    for name, options in KINDS.items():
        adapted = load_with_peft(
            model, train_adapter(model, tmp_path / name, **options), options.get("grows", 0)
        )
        bench.generate(adapted, "engine" if name in ("grown", "shrunk", "all biases") else "transformers")


def test_an_adapter_names_no_code_even_where_the_bases_is_trusted(root, base, tmp_path, monkeypatch):
    monkeypatch.setattr("handrail.worker.runtimes.generate.processors.trusts_remote_code", lambda: True)
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise RuntimeError('The adapter ran its own code.')")
    named = {"auto_map": {"AutoTokenizer": ["own.Words", "own.Words"]}}
    edit_json(tmp_path / "tokenizer_config.json", **named)
    assert len(adapt_processor(make_tokenizer(), root / "base", tmp_path, sees=False)) == 257


@pytest.mark.parametrize("runner", RUNTIMES)
def test_a_vision_adapter_has_the_processors_template_and_its_own_pixels(runner, tmp_path):
    """The files are laid out as transformers 4 saves them."""
    model, words = tiny_llava(258, 257), make_tokenizer()
    words.add_tokens(["<image>"], special_tokens=True)
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(pictures, words, 8, "default", num_additional_image_tokens=1)
    model.save_pretrained(tmp_path / "base")
    processor.save_pretrained(tmp_path / "base")
    folders = {name: train_adapter(model, tmp_path / name) for name in ("tokenizer", "processor")}
    photo = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").save(photo, "PNG")

    def answer(folder, opening):
        template = opening + "<image>{{ messages[0].content[1].text }}"
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
        inputs = processor(Image.open(photo), f"{opening}<image>{QUESTION}", return_tensors="pt")
        tokens, _ = greedy_reference(load_with_peft(model, folders["tokenizer"]), inputs, COUNT)
        return tokens

    for folder in (tmp_path / "base", *folders.values()):
        words.save_pretrained(folder)  # with its template for text
    expected = {"tokenizer": answer(tmp_path / "base", "Look: ")}
    pictures.image_mean = [0.9, 0.1, 0.2]
    pictures.save_pretrained(folders["processor"])
    expected["processor"] = answer(folders["processor"], "See! ")

    chat = (Message("user", (Media(Modality.IMAGE, photo.getvalue()), QUESTION)),)
    spec = EngineSpec(str(tmp_path / "base"), EXACT, {name: str(one) for name, one in folders.items()})
    with closing(RUNTIMES[runner](spec)) as runtime:
        for name, tokens in expected.items():
            heard = ask(runtime, chat, COUNT, adapter=name, top_tokens=0, ignore_eos=True)
            assert [token.id for token in heard.of(events.Token)] == tokens, name
