"""Tiny checkpoints that run on transformers, their expected text, and calls to their runtime."""

import functools
import json
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from handrail.core.requests import (
    GenerationRequest,
)
from handrail.core.runtime import Call
from tests.support import checkpoints
from tests.support.replies import Heard
from tests.support.servers import wait_until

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
