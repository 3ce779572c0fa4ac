"""Two questions about a clip, to Qwen3-VL-2B's shape with random weights. Its tower is transformers' own.

Each side reads 8 frames and the question, and writes 16 tokens; a longer reply lowers the second question's
ratio. It writes a checkpoint of 4.6 GB, and needs about 14 GB of memory.
"""

import base64
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.harness import served
from benchmarks.peers.models import TEXT_MODELS, checkpoint
from benchmarks.peers.processes import TRANSFORMERS, Drivers
from benchmarks.peers.rows import OURS, SECONDS, Group, Inputs, Lineup, Reading, Row, Side, SideError
from benchmarks.peers.vision import QUESTIONS

FRAMES, NEW_TOKENS = 8, 16
ROWS = (
    Row("video-first-qwen-int8", "video, the whole request, Qwen3-VL-2B's shape, int8", SECONDS, 2),
    Row("video-second-qwen-int8", "video, a second question, Qwen3-VL-2B's shape, int8", SECONDS, 12),
)
_TEXT = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    "eos_token_id": 2,
}
_VISION = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "deepstack_visual_indexes": [5, 11, 17],
}
_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def groups() -> Iterator[Group]:
    yield Group(ROWS, _open)


def write_shape(folder: Path) -> None:
    """With Qwen3-VL's processor around SmolLM2's tokenizer."""
    import transformers

    from benchmarks.random_weights import write_checkpoint

    library: Any = transformers
    words = library.AutoTokenizer.from_pretrained(
        checkpoint(TEXT_MODELS["135m"]), extra_special_tokens=_TOKENS
    )
    numbers = {f"{name}_id": words.convert_tokens_to_ids(token) for name, token in _TOKENS.items()}
    config = library.Qwen3VLConfig(text_config=_TEXT, vision_config=_VISION, **numbers)
    write_checkpoint(config, folder, kind=library.AutoModelForImageTextToText)
    images = library.Qwen2VLImageProcessor(patch_size=16)
    sizes = {"shortest_edge": 2**12, "longest_edge": 3 * 2**23}  # in pixels; a short clip keeps its size
    videos = library.Qwen3VLVideoProcessor(size=sizes)
    library.Qwen3VLProcessor(images, words, videos, _TEMPLATE).save_pretrained(folder)


def _open(inputs: Inputs, stack: ExitStack) -> Callable[[Row], Lineup]:
    """A round serves both rows. transformers keeps nothing between calls, so it is asked only once."""
    if (clip := inputs.clip) is None:
        return lambda row: Lineup([], dict.fromkeys((OURS, TRANSFORMERS), "give --clip"))
    if not ((folder := inputs.peers / "shapes/qwen3-vl") / "tokenizer.json").exists():
        write_shape(folder)
    drivers, client = (
        Drivers(inputs.peers, stack),
        stack.enter_context(served(str(folder), "--weights", "int8")),
    )
    url = f"data:video/mp4;base64,{base64.b64encode(clip.read_bytes()).decode()}"
    video, lengths = {"type": "video_url", "video_url": {"url": url, "max_frames": FRAMES}}, dict[str, int]()

    def read(question: str, seconds: float, prompt_tokens: int, new_tokens: int) -> Reading:
        if (prompt_tokens, new_tokens) != (lengths.setdefault(question, prompt_tokens), NEW_TOKENS):
            raise SideError(f"it read {prompt_tokens} tokens and wrote {new_tokens}, unlike the other side")
        return Reading(seconds, f"{FRAMES} frames, {prompt_tokens} tokens read and {new_tokens} written")

    @cache
    def ask_server(number: int, question: str) -> Reading:
        messages = [{"role": "user", "content": [video, {"type": "text", "text": question}]}]
        body = {"messages": messages, "max_tokens": NEW_TOKENS, "temperature": 0, "cache_salt": str(number)}
        started = time.perf_counter()
        usage = client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        return read(
            question, time.perf_counter() - started, usage["prompt_tokens"], usage["completion_tokens"]
        )

    @cache
    def ask_transformers(number: int) -> Reading:
        work = {"clip": clip, "frames": FRAMES, "question": QUESTIONS[0], "new_tokens": NEW_TOKENS}
        answer = drivers.ask(TRANSFORMERS, "watch", model=folder, **work)
        return read(QUESTIONS[0], answer["seconds"], answer["prompt_tokens"], answer["new_tokens"])

    def ask_in_turn(number: int, row: Row) -> Reading:
        return [ask_server(number, question) for question in QUESTIONS][ROWS.index(row)]

    def line_up(row: Row) -> Lineup:
        own, other = count(), count()
        ours = Side(OURS, "", lambda seed: ask_in_turn(next(own), row))
        return Lineup([ours, Side(TRANSFORMERS, "float32", lambda seed: ask_transformers(next(other)))])

    return line_up
