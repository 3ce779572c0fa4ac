"""Adapters on a real server: given at start, as the TARGET, and changed while it runs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.adapters import load_with_peft, train_adapter
from tests.support.checkpoints import greedy_reference, process_chat, save_adapter
from tests.support.servers import run_handrail, serve, wait_until

QUESTION = "Tell me about the sea."
TOKENS = 10


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(smollm2_folder, adapters):
    """What PEFT answers, by the name of the model. This also saves the adapters."""
    base = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
    base.name_or_path = "owner/base"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    inputs = process_chat(tokenizer, QUESTION)

    def answer(model):
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    answers = {
        name: answer(save_adapter(base, adapters / name, seed, r=16)) for seed, name in enumerate("ab")
    }
    answers["base"] = answer(base)
    answers["whole"] = save_as_a_trainer(base, tokenizer, adapters / "whole")
    assert len(set(answers.values())) == 4
    return answers


def save_as_a_trainer(base, tokenizer, folder):
    """DoRA, with new tokens, a template and an end token beside it. Returns PEFT's answer."""
    tokenizer.add_tokens(["<ask>", "<tell>"], special_tokens=True)
    tokenizer.chat_template = "<ask>{{ messages[0].content }}<tell>"
    options = {"use_dora": True, "trainable_token_indices": [-2, -1], "lora_alpha": 0.1}
    model = load_with_peft(base, train_adapter(base, folder, grows=2, **options), grows=2)
    inputs = process_chat(tokenizer, QUESTION)
    tokens, _ = greedy_reference(model, inputs, 5)
    assert tokens[-1] not in tokens[:-1]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tokens[-1])
    tokenizer.save_pretrained(folder)
    return tokenizer.decode(tokens[:-1])


@pytest.fixture(scope="module")
def server(smollm2_folder, adapters, expected):
    flags = [f"--lora={name}={adapters / name}" for name in ("a", "b", "whole")]
    with serve(f"base={smollm2_folder}", *flags, "--weights", "exact", "--allow-lora-changes") as server:
        yield server


def chat(server, model):
    body = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": TOKENS}
    return server.client.post("/v1/chat/completions", json=body)


def answer(server, model):
    return chat(server, model).raise_for_status().json()["choices"][0]["message"]["content"]


def load(server, name, folder, **options):
    body = {"lora_name": name, "lora_path": str(folder), **options}
    return server.client.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.client.post("/v1/unload_lora_adapter", json={"lora_name": name})


def test_the_base_and_its_adapters_in_one_batch_answer_as_in_peft(server, expected):
    names = ["a", "base", "whole", "b"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(lambda name: answer(server, name), names)) == [expected[name] for name in names]
    assert "adapters: a, b" in server.log


def test_an_unknown_name_lists_the_adapters_and_placeholders_mean_the_base(server, expected):
    refusal = chat(server, "c")
    assert refusal.status_code == 404
    assert "a, b" in refusal.text
    assert answer(server, "dummy") == answer(server, "tgi") == expected["base"]


def test_a_name_that_is_used_again_shares_no_cache_with_its_old_adapter(server, adapters, expected):
    for source in ("a", "whole", "b"):
        load(server, "new", adapters / source).raise_for_status()
        assert load(server, "new", adapters / source).status_code == 400
        assert answer(server, "new") == expected[source]
        unload(server, "new").raise_for_status()
        assert chat(server, "new").status_code == unload(server, "new").status_code == 404


def test_an_adapter_is_replaced_in_place_unless_the_new_one_is_refused(server, adapters, expected, tmp_path):
    for source in "ab":
        shutil.copytree(adapters / source, tmp_path / "own", dirs_exist_ok=True)
        load(server, "own", tmp_path / "own", load_inplace=True).raise_for_status()
        assert answer(server, "own") == expected[source]
    (tmp_path / "own/adapter_model.safetensors").write_text("cut short")
    for name in ("own", "base"):
        assert load(server, name, tmp_path / "own", load_inplace=True).status_code == 400
    assert answer(server, "own") == expected["b"]
    unload(server, "own").raise_for_status()


def test_a_refused_adapter_changes_nothing(server, adapters, expected, tmp_path):
    file = shutil.copytree(adapters / "a", tmp_path / "dora") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    for folder, cause in [(file.parent, "use_dora"), (tmp_path, "not a PEFT adapter")]:
        refusal = load(server, "bad", folder)
        assert (refusal.status_code, cause in refusal.text) == (400, True)
    assert chat(server, "bad").status_code == 404
    assert answer(server, "a") == expected["a"]


def test_a_restarted_worker_has_its_adapters_and_one_whose_folder_has_gone_fails_alone(
    server, adapters, expected, tmp_path
):
    load(server, "later", adapters / "b").raise_for_status()
    load(server, "gone", shutil.copytree(adapters / "a", tmp_path / "gone")).raise_for_status()
    (tmp_path / "gone").rename(tmp_path / "away")
    server.workers()[0].kill()
    wait_until(lambda: "being restarted" in server.log)
    assert (answer(server, "later"), answer(server, "base")) == (expected["b"], expected["base"])
    refusal = chat(server, "gone")
    assert (refusal.status_code, server.client.get("/health").status_code) == (503, 200)
    assert "'gone' cannot be used: its folder has gone" in refusal.text
    (tmp_path / "away").rename(tmp_path / "gone")
    assert answer(server, "gone") == expected["a"]
    for name in ("later", "gone"):
        unload(server, name).raise_for_status()


def test_an_adapter_as_the_target_is_its_bases_default_and_cannot_be_changed(
    smollm2_folder, adapters, expected
):
    small_cache = ("--weights", "exact", "--cache-memory", "4MiB")  # exact: tokens are one size on any CPU
    with serve(adapters / "whole", "--alias", f"owner/base={smollm2_folder}", *small_cache) as server:
        assert answer(server, "whole") == answer(server, "tgi") == expected["whole"]
        assert "--allow-lora-changes" in load(server, "b", adapters / "b").text
        assert chat(server, "b").status_code == 404
        body = {"messages": [{"role": "user", "content": "hi"}]}
        assert server.client.post("/chat_tokenize", json=body).json()["templated_text"] == "<ask>hi<tell>"
        refusal = server.client.post("/", json={"inputs": "word " * 64, "options": {"wait_for_model": True}})
        assert "context of 64 (a larger --cache-memory allows up to 8192)" in refusal.text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--lora", "tgi={adapters}/a"], "cannot be named 'tgi'"),
        (["--lora", "a={adapters}"], "not a PEFT adapter"),
        (["--lora", "a={adapters}/a", "--lora", "a={adapters}/b"], "two values"),
        (
            ["other={model}", "--lora", "a={adapters}/a"],
            "made for 'owner/base', which is none of: one, other",
        ),
        (["--cache-memory", "4"], "takes a size"),
        (["--draft", "{adapters}/a"], "--draft takes lookup, none or a checkpoint"),
        (["--media-root", "{adapters}/none"], "takes a folder"),
    ],
)
def test_a_wrong_flag_stops_the_start(smollm2_folder, adapters, expected, arguments, complaint):
    arguments = [text.format(adapters=adapters, model=smollm2_folder) for text in arguments]
    result = run_handrail("serve", f"one={smollm2_folder}", *arguments, "--port", "0")
    assert result.returncode == 1
    assert complaint in result.stderr
