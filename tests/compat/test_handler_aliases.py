"""`--alias` under handlers that name their model in the source."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.servers import run_handrail, serve, write_files

HUB_ID = "example/too-large-70B"
PROMPT = "The capital of France is"
OFFLINE = ("--env", "HF_HUB_OFFLINE=1")  # so that anything the alias misses is an error

TUNED_HANDLER = f"""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    class EndpointHandler:
        def __init__(self, path):
            self.tokenizer = AutoTokenizer.from_pretrained("{HUB_ID}")
            base = AutoModelForCausalLM.from_pretrained("{HUB_ID}", dtype="float32", revision="main")
            self.model = PeftModel.from_pretrained(base, path)

        def __call__(self, data):
            options = dict(data["parameters"], do_sample=False)
            if data.get("untuned"):
                generate = pipeline("text-generation", model="{HUB_ID}", dtype="float32", device="cpu")
                return generate(data["inputs"], **options)
            ids = self.model.generate(**self.tokenizer(data["inputs"], return_tensors="pt"), **options)
            return [{{"generated_text": self.tokenizer.decode(ids[0])}}]
"""

DOWNLOADING_HANDLER = """
    from pathlib import Path
    from huggingface_hub import hf_hub_download, snapshot_download

    class EndpointHandler:
        def __init__(self, path):
            self.copy = Path(path, "copy")

        def __call__(self, data):
            hub_id, name = data["inputs"]
            files = [
                hf_hub_download(hub_id, name, subfolder="extra"),
                hf_hub_download(repo_id=hub_id, filename=f"extra/{name}", local_dir=self.copy),
                f"{snapshot_download(hub_id)}/extra/{name}",
            ]
            return [[file, Path(file).read_text()] for file in files]
"""


def greedy_text(model, tokenizer):
    ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    return tokenizer.decode(ids[0])


def test_an_adapter_beside_the_handler_is_applied_to_the_aliased_base(tmp_path, smollm2_folder):
    tokenizer = AutoTokenizer.from_pretrained(smollm2_folder)
    base = AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype="float32")
    base_text = greedy_text(base, tokenizer)
    torch.manual_seed(0)
    # By default half of a new adapter is zero, and it would pass this test without being loaded.
    config = LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = get_peft_model(base, config)
    tuned_text = greedy_text(tuned, tokenizer)
    assert tuned_text != base_text
    tuned.peft_config["default"].base_model_name_or_path = HUB_ID
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    write_files(tmp_path, {"handler.py": TUNED_HANDLER})

    with serve(tmp_path, "--alias", f"{HUB_ID}={smollm2_folder}", *OFFLINE) as server:
        body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}
        assert server.client.post("/", json=body).json() == [{"generated_text": tuned_text}]
        assert server.client.post("/", json=body | {"untuned": True}).json() == [
            {"generated_text": base_text}
        ]


@pytest.fixture
def download(tmp_path):
    write_files(tmp_path, {"handler.py": DOWNLOADING_HANDLER, "local/extra/labels.txt": "cat"})
    flags = ["--alias", f"{HUB_ID}={tmp_path / 'local'}", *OFFLINE]
    return lambda *inputs: run_handrail("run", tmp_path, *flags, "--data", json.dumps({"inputs": inputs}))


def test_the_hubs_download_functions_read_the_folder(tmp_path, download):
    expected = [[f"{tmp_path}/{folder}/extra/labels.txt", "cat"] for folder in ("local", "copy", "local")]
    assert json.loads(download(HUB_ID, "labels.txt").stdout) == expected


def test_a_file_that_the_folder_lacks_is_named(download):
    assert f"the alias of {HUB_ID}, has no extra/other.txt" in download(HUB_ID, "other.txt").stderr


def test_another_hub_id_is_left_to_the_hub(download):
    result = download("example/other", "labels.txt")
    assert result.returncode == 1
    assert "LocalEntryNotFoundError" in result.stderr
    assert "the alias of" not in result.stderr
