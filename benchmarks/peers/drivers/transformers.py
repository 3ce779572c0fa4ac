"""transformers in float32: `generate()`, the vision tower, and a handler that is called directly."""

import runpy
import time
from functools import cache
from typing import Any

import torch
import transformers
from transformers.generation.streamers import BaseStreamer

from benchmarks.peers.drivers.jobs import Streams, normalise, random_frame, serve, time_tower


class Recorder(BaseStreamer):
    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # the prompts come first, as a matrix
            self._streams.record(dict(enumerate(value.tolist())))

    def end(self) -> None:
        pass


@cache
def load(model: str, kind: Any) -> Any:
    return kind.from_pretrained(model, dtype=torch.float32)


def generate(model: str, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
    network, tokens = load(model, transformers.AutoModelForCausalLM), torch.tensor(prompts)
    streams = Streams(len(prompts))
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": []}
    network.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=Recorder(streams), **options)
    return streams.answer()


@torch.inference_mode()
def see(model: str, seed: int, side: int) -> dict[str, Any]:
    network = load(model, transformers.AutoModel)
    pixels = torch.from_numpy(normalise(random_frame(seed, side)))[None]
    return time_tower(lambda: network.connector(network.vision_model(pixels).last_hidden_state))


def watch(model: str, clip: str, frames: int, question: str, new_tokens: int) -> dict[str, Any]:
    """From the clip's file to the last token."""
    network = load(model, transformers.AutoModelForImageTextToText)
    processor = transformers.AutoProcessor.from_pretrained(model)
    network.generate(torch.tensor([[5]]), max_new_tokens=1)  # this reads the weights from the disk
    chat = [
        {"role": "user", "content": [{"type": "video", "path": clip}, {"type": "text", "text": question}]}
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    started = time.perf_counter()
    inputs = processor.apply_chat_template(
        chat, **options, processor_kwargs={"num_frames": frames, "fps": None}
    )
    tokens = network.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    seconds, count = time.perf_counter() - started, inputs["input_ids"].shape[1]
    return {"seconds": seconds, "prompt_tokens": count, "new_tokens": tokens.shape[1] - count}


@cache
def load_handler(folder: str) -> Any:
    return runpy.run_path(f"{folder}/handler.py")["EndpointHandler"](folder)


def handle(folder: str, request: dict[str, Any]) -> dict[str, Any]:
    handler = load_handler(folder)
    started = time.perf_counter()
    transcript = handler(request)["generated_text"]
    return {"seconds": time.perf_counter() - started, "reply": transcript.rpartition("Assistant: ")[2]}


if __name__ == "__main__":
    serve(f"{transformers.__version__} on torch {torch.__version__}", generate, see, watch, handle)
