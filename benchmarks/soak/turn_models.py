"""Six models of mixed kinds and about one size, each in two versions that answer differently."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.soak.models import ALPHABET, PIECES, TRITON_CONFIG, write_checkpoint
from benchmarks.soak.requests import NEW_TOKENS, HttpRequest, generations, make_prompts

NAMES = ("engine", "fallback", "pipeline", "handler", "unary", "decoupled")
VERSIONS = (0, 1)
_PROMPTS = 8

# Each fills as many bytes as the variable BALLAST says, and signs its answers with its folder.
_HANDLER = """
import os, pathlib

class EndpointHandler:
    def __init__(self, path):
        self.ballast = b"x" * int(os.environ["BALLAST"])
        self.signature = "/".join(pathlib.Path(path).parts[-2:])

    def __call__(self, data):
        return {"text": self.signature + data["inputs"]}
"""
_TRITON = f"""
import os, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.ballast = b"x" * int(os.environ["BALLAST"])
        self.signature = "/".join(pathlib.Path(args["model_repository"]).parts[-2:]).encode()

    def answer(self, request):
        text = self.signature + request.inputs()[0].as_numpy()[0]
        return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([text], object))])

    def execute(self, requests):
        if self.signature.endswith(b"unary"):
            return [self.answer(request) for request in requests]
        for request in requests:
            sender = request.get_response_sender()
            for _ in range({PIECES}):
                sender.send(self.answer(request))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_ENSEMBLE = """
platform: "ensemble"
ensemble_scheduling { step {
  model_name: "unary" model_version: -1
  input_map { key: "text_input" value: "text_input" } output_map { key: "text_output" value: "text_output" }
} }
"""


@dataclass(frozen=True, slots=True)
class TurnModels:
    folder: Path
    continuations: dict[
        tuple[str, str], list[str]
    ]  # transformers' own, by model and prompt, for each version

    def target(self, name: str, version: int) -> str:
        return str(self.folder / str(version) / name)

    def choose_request(self, name: str, chance: random.Random) -> tuple[HttpRequest, list[str]]:
        """With the right answer of each version."""
        if prompts := [prompt for model, prompt in self.continuations if model == name]:
            request = chance.choice(generations(name, prompt := chance.choice(prompts), ""))
            assert isinstance(request, HttpRequest)
            return request, self.continuations[name, prompt]
        text = "".join(chance.choices(ALPHABET, k=24))
        signed = [f"{version}/{name}{text}" for version in VERSIONS]
        if name == "pipeline":
            request = HttpRequest(name, "/models/pipeline", {"inputs": text}, _label, "")
            return request, [f"{version}/pipeline" for version in VERSIONS]
        if name == "handler":
            return HttpRequest(name, "/models/handler", {"inputs": text}, lambda one: one["text"], ""), signed
        path = (
            "decoupled/generate_stream"
            if name == "decoupled"
            else chance.choice(["unary", "chain"]) + "/generate"
        )
        request = HttpRequest(
            path, f"/v2/models/{path}", {"text_input": text}, lambda one: one["text_output"], ""
        )
        return request, [one * (PIECES if name == "decoupled" else 1) for one in signed]


def write_turn_models(folder: Path) -> TurnModels:
    """The ensemble `chain` passes its requests to `unary`."""
    files = {"chain/config.pbtxt": TRITON_CONFIG + _ENSEMBLE, "chain/1/.keep": ""}
    continuations: dict[tuple[str, str], list[str]] = {}
    for version in VERSIONS:
        files[f"{version}/handler/handler.py"] = _HANDLER
        for name, policy in (("unary", ""), ("decoupled", "model_transaction_policy { decoupled: true }")):
            files[f"{version}/{name}/config.pbtxt"] = TRITON_CONFIG + policy
            files[f"{version}/{name}/1/model.py"] = _TRITON
        # The engine leaves a Llama with a window to generate().
        for seed, name, options in ((0, "engine", {}), (2, "fallback", {"sliding_window": 8})):
            write_checkpoint(checkpoint := folder / str(version) / name, seed + version, **options)
            for prompt in make_prompts(random.Random(0), _PROMPTS):
                continuations.setdefault((name, prompt), []).append(_continue(checkpoint, prompt))
        _write_classifier(folder / f"{version}/pipeline", f"{version}/pipeline", folder / "0/engine")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return TurnModels(folder, continuations)


def _continue(checkpoint: Path, prompt: str) -> str:
    import torch
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    ids = model.generate(torch.tensor([[*map(ALPHABET.index, prompt)]]), max_new_tokens=NEW_TOKENS)
    return "".join(ALPHABET[id_] for id_ in ids[0, len(prompt) :])


def _write_classifier(folder: Path, label: str, tokenizer_folder: Path) -> None:
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("bert", vocab_size=len(ALPHABET), id2label={0: label}, **sizes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder, pad_token="a").save_pretrained(folder)


def _label(answer: Any) -> str:
    while isinstance(answer, list):
        answer = answer[0]
    return str(answer["label"])
