"""Decoding, prefill and adapters. Each engine gets the same tokens in its own process, with no server.

Each peer is shown with the fastest of the settings tried. OpenVINO's int8 has one scale for each channel,
which is coarser than Handrail's.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.harness import describe_processor
from benchmarks.peers.models import TEXT_MODELS, checkpoint
from benchmarks.peers.processes import LLAMA, NOT_INSTALLED, OPENVINO, TRANSFORMERS, Drivers
from benchmarks.peers.rows import OURS, Cost, Group, Inputs, Lineup, Reading, Row, Side, SideError

UNADAPTED = "Handrail with no adapter"
WORDS = range(1000, 20000)  # ordinary tokens of SmolLM2's vocabulary
CUE = [198, 504, 2704, 359, 4450, 28, 5096, 28, 3903, 28, 4124, 28]  # "The months are January, ... April,"
REPLY = [2405, 28, 4019, 28]  # " May, June,"


@dataclass(frozen=True, slots=True)
class Width:
    weights: str
    openvino_folder: str
    gguf_types: tuple[str, ...]
    bits: float
    output_bits: float


@dataclass(frozen=True, slots=True)
class Work:
    key: str
    title: str
    streams: int
    prompt_tokens: int
    new_tokens: int  # with 1, it is the prompt that is timed
    required: dict[str, float | None]  # for each width that has this row
    adapter_count: int = 0


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    setting: str
    ask: Callable[..., dict[str, Any]]


_AUTO_BITS = 12 if "avx512" in describe_processor() else 16
WIDTHS = (
    Width("auto", "16bit", ("BF16", "F16"), _AUTO_BITS, _AUTO_BITS),
    Width("int8", "int8", ("Q8_0",), 8, 8),
    Width("int4", "int4", ("Q4_0",), 4.5, 8),
)
WORKS = (
    Work("decode1", "decode, 1 stream", 1, 64, 64, {"auto": 1.2, "int8": 1.2, "int4": 1}),
    Work("decode16", "decode, 16 streams", 16, 64, 64, {"auto": 1.2, "int8": 2, "int4": 1.5}),
    Work("prefill256", "prefill, 256 tokens", 1, 256, 1, {"auto": 1.2, "int8": 1.5, "int4": 1.2}),
    Work("prefill2048", "prefill, 2,048 tokens", 1, 2048, 1, {"auto": 1.2, "int8": 1.5, "int4": 1.2}),
    Work("adapters", "16 streams over 4 adapters", 16, 64, 64, {"int8": 0.75}, adapter_count=4),
)


def groups() -> Iterator[Group]:
    for width, size in product(WIDTHS, TEXT_MODELS):
        works = {
            Row(
                f"{work.key}-{size}-{width.weights}",
                f"{work.title}, {size.upper()}, {width.weights}",
                "tokens/s",
                work.required[width.weights],
                asides=(TRANSFORMERS,),
            ): work
            for work in WORKS
            if width.weights in work.required
        }
        yield Group(list(works), partial(_open, TEXT_MODELS[size], width, works))


def _open(
    model: str, width: Width, works: dict[Row, Work], inputs: Inputs, stack: ExitStack
) -> Callable[[Row], Lineup]:
    drivers, folder = Drivers(inputs.peers, stack), checkpoint(model)
    ours = partial(drivers.ask, OURS, "generate", model=folder, weights=width.weights)

    def line_up(row: Row) -> Lineup:
        work = works[row]
        if work.adapter_count:
            adapted = partial(ours, adapter_count=work.adapter_count)
            return Lineup([_side(Entry(OURS, "", adapted), work), _side(Entry(UNADAPTED, "", ours), work)])
        entries = [Entry(OURS, "", ours), *list_peers(drivers, inputs.peers, model, width, work)]
        if row.key == "decode1-135m-int8":
            plain = partial(drivers.ask, TRANSFORMERS, "generate", model=folder)
            entries.append(Entry(TRANSFORMERS, "float32", plain))
        absent = sorted({LLAMA, OPENVINO} - {entry.name for entry in entries})
        sides = [_side(entry, work) for entry in entries]
        return Lineup(sides, dict.fromkeys(absent, NOT_INSTALLED), _cost(folder, width, work))

    return line_up


def list_peers(drivers: Drivers, peers: Path, model: str, width: Width, work: Work) -> Iterator[Entry]:
    for kind, flash in product(width.gguf_types, (True, False)):
        if (file := peers / f"llama.cpp/models/{model}-{kind}.gguf").exists():
            ask = partial(drivers.ask, LLAMA, "generate", model=file, flash_attention=flash)
            yield Entry(LLAMA, f"{kind}, flash attention {'on' if flash else 'off'}", ask)
    if (folder := peers / f"openvino/models/{model}/{width.openvino_folder}").exists():
        pipelines = ("batching", "stateful") if work.streams == 1 else ("batching",)
        for pipeline, precision in product(pipelines, ("default", "f32")):
            options = {"model": folder, "pipeline": pipeline, "precision": precision}
            ask = partial(drivers.ask, OPENVINO, "generate", **options)
            yield Entry(OPENVINO, f"{pipeline}, {precision} precision", ask)


def _side(entry: Entry, work: Work) -> Side:
    return Side(entry.name, entry.setting, partial(measure, entry, work), partial(_warm_up, entry, work))


def _warm_up(entry: Entry, work: Work, seed: int) -> None:
    """Also shows that the model was converted and called correctly."""
    random, length = Random(seed), min(work.prompt_tokens, 256) if work.streams == 1 else 16
    prompts = [random.sample(WORDS, length - len(CUE)) + CUE for _ in range(work.streams)]
    replies = entry.ask(prompts=prompts, new_tokens=len(REPLY))["tokens"]
    if replies.count(REPLY) < work.streams / 2:
        raise SideError(f"it continued a list of the months with the tokens {replies}, not {REPLY}")


def measure(entry: Entry, work: Work, seed: int) -> Reading:
    random = Random(seed)
    prompts = [random.choices(WORDS, k=work.prompt_tokens) for _ in range(work.streams)]
    answer = entry.ask(prompts=prompts, new_tokens=work.new_tokens)
    times = answer["times"]
    if (counts := [len(stream) for stream in times]) != [work.new_tokens] * work.streams:
        raise SideError(f"it wrote {counts} tokens, not {work.new_tokens} for each of {work.streams} prompts")
    rate = work.prompt_tokens / times[0][0] if work.new_tokens == 1 else _decoding_rate(times)
    return Reading(rate, answer.get("note", ""), "" if entry.name == UNADAPTED else answer["version"])


def _decoding_rate(times: list[list[float]]) -> float:
    """Only while every stream is decoding, so that neither the prompts nor a thinning batch count."""
    start, end = max(stream[0] for stream in times), min(stream[-1] for stream in times)
    if end <= start:
        raise SideError("its streams never ran all together")
    return sum(start < time <= end for stream in times for time in stream) / (end - start)


def _cost(folder: Path, width: Width, work: Work) -> Cost:
    """The bytes of the KV cache and of wide scales are left out, so a share of the bandwidth errs low."""
    config = json.loads((folder / "config.json").read_bytes())
    hidden, depth = config["hidden_size"], config["num_hidden_layers"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    inner = depth * hidden * (2 * hidden + 2 * keys + 3 * config["intermediate_size"])
    output = hidden * config["vocab_size"]
    if work.new_tokens == 1:
        rows, context, products = work.prompt_tokens, work.prompt_tokens / 2, 2 * inner
    else:
        rows, context, products = work.streams, work.prompt_tokens + work.new_tokens / 2, 2 * (inner + output)
    bytes_read = (inner * width.bits + output * width.output_bits) / 8 / rows
    attention = 4 * depth * hidden * context
    return Cost(bytes_read, products * (2 if width.weights == "auto" else 1) + 2 * attention, 0)
