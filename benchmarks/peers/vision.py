"""The vision tower for one frame, and whole questions about a video.

Against int8, a peer's tower may also use 16 bits. For a video the peer is a handler on transformers in
float32, warm and called directly; Handrail is asked over HTTP, with cold caches. Of `bikes.mp4`, 10 frames
are sampled, and the prompt has 812 tokens.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy

from benchmarks.harness import served
from benchmarks.peers.models import VISION_MODEL, checkpoint
from benchmarks.peers.processes import LLAMA, NOT_INSTALLED, OPENVINO, TRANSFORMERS, Drivers
from benchmarks.peers.rows import OURS, SECONDS, Cost, Group, Inputs, Lineup, Reading, Row, Side, SideError
from benchmarks.video import request_about

QUESTIONS = ("Describe this video.", "Where does this take place?")
HANDLER = "the handler"
LEAST_COSINE = 0.98

TOWER_TARGETS = {"auto": 1.2, "int8": 1.5}
PEER_TOWERS = {"auto": (("BF16",), ("16bit",)), "int8": (("Q8_0", "BF16"), ("int8", "16bit"))}


def groups() -> Iterator[Group]:
    for weights, target in TOWER_TARGETS.items():
        tower = Row(f"tower-{weights}", f"vision tower, one frame, {weights}", SECONDS, target)
        yield Group([tower], partial(_open_towers, weights))
    for weights in TOWER_TARGETS:
        first = Row(f"video-first-{weights}", f"video, the whole request, {weights}", SECONDS, 2.2)
        second = Row(f"video-second-{weights}", f"video, a second question, {weights}", SECONDS, 12)
        yield Group([first, second], partial(_open_video, weights, first))


def _open_towers(weights: str, inputs: Inputs, stack: ExitStack) -> Callable[[Row], Lineup]:
    """Against int8, peers may use 8-bit or 16-bit weights, whichever is faster."""
    drivers, folder = Drivers(inputs.peers, stack), checkpoint(VISION_MODEL)
    config = json.loads((folder / "config.json").read_bytes())["vision_config"]
    first_seen: dict[int, list[float]] = {}

    def side(name: str, setting: str, **options: object) -> Side:
        def measure(seed: int) -> Reading:
            answer = drivers.ask(name, "see", seed=seed, side=config["image_size"], **options)
            cosine = _cosine(answer["embeddings"], first_seen.setdefault(seed, answer["embeddings"]))
            if not cosine >= LEAST_COSINE:
                raise SideError(f"its embeddings have a cosine of {cosine:.3f} to the first side's")
            return Reading(answer["seconds"], f"cosine {cosine:.4f}", answer["version"])

        return Side(name, setting, measure, warm_up=measure)

    sides = [side(OURS, "", model=folder, weights=weights), side(TRANSFORMERS, "float32", model=folder)]
    sides += [
        side(name, setting, **options)
        for name, setting, options in _peer_towers(inputs.peers, *PEER_TOWERS[weights])
    ]
    absent = sorted({LLAMA, OPENVINO} - {one.name for one in sides})
    return lambda row: Lineup(
        sides, dict.fromkeys(absent, NOT_INSTALLED), _tower_cost(config, 2 if weights == "auto" else 1)
    )


def _peer_towers(
    peers: Path, gguf_types: tuple[str, ...], widths: tuple[str, ...]
) -> Iterator[tuple[str, str, dict[str, object]]]:
    for kind, flash in product(gguf_types, (True, False)):
        if (tower := peers / f"llama.cpp/models/mmproj-{kind}.gguf").exists():
            model = tower.with_name(f"{VISION_MODEL}-Q8_0.gguf")
            setting = f"{kind}, flash attention {'on' if flash else 'off'}"
            yield LLAMA, setting, {"model": model, "tower": tower, "flash_attention": flash}
    for width, precision in product(widths, ("default", "f32")):
        if (model := peers / f"openvino/models/{VISION_MODEL}/{width}").exists():
            yield OPENVINO, f"{width}, {precision} precision", {"model": model, "precision": precision}


def _cosine(first: list[float], second: list[float]) -> float:
    if len(first) != len(second):
        raise SideError(f"it gave {len(first)} numbers for a frame, not {len(second)}")
    return float(numpy.dot(first, second) / numpy.linalg.norm(first) / numpy.linalg.norm(second))


def _tower_cost(config: dict[str, Any], weight_bytes: int) -> Cost:
    from transformers import SmolVLMVisionConfig  # config.json leaves out what equals the default

    tower = SmolVLMVisionConfig.from_dict(config).to_dict()
    rows, hidden = (tower["image_size"] // tower["patch_size"]) ** 2, tower["hidden_size"]
    depth = tower["num_hidden_layers"]
    weights = depth * hidden * (4 * hidden + 2 * tower["intermediate_size"])
    return Cost(weights * weight_bytes, 2 * rows * weights * weight_bytes + 8 * depth * rows**2 * hidden, 0)


def _open_video(weights: str, first: Row, inputs: Inputs, stack: ExitStack) -> Callable[[Row], Lineup]:
    """The handler is warm and pays for no server. Handrail is started anew, so its caches are cold."""
    if (clip := inputs.clip) is None or inputs.video_handler is None:
        return lambda row: Lineup([], dict.fromkeys((OURS, HANDLER), "give --clip and --video-handler"))
    drivers = Drivers(inputs.peers, stack)
    unasked = [QUESTIONS[1]]

    def call_handler(question: str) -> Reading:
        request = request_about(clip, question)
        answer = drivers.ask(TRANSFORMERS, "handle", folder=inputs.video_handler, request=request)
        return _reading(answer["seconds"], answer["reply"])

    def warm_up_once(seed: int) -> None:
        while unasked:
            call_handler(unasked.pop())

    def line_up(row: Row) -> Lineup:
        asked = QUESTIONS[:1] if row == first else QUESTIONS
        ours = Side(OURS, "", partial(_ask_new_server, weights, clip, asked))
        return Lineup([ours, Side(HANDLER, "", lambda seed: call_handler(asked[-1]), warm_up_once)])

    return line_up


def _ask_new_server(weights: str, clip: Path, questions: tuple[str, ...], seed: int) -> Reading:
    """The last question is the one that is timed."""
    with served(str(checkpoint(VISION_MODEL)), "--weights", weights) as client:
        for question in questions:
            request = request_about(clip, question)
            started = time.perf_counter()
            answer = client.post("/", json=request).raise_for_status().json()
            seconds = time.perf_counter() - started
    return _reading(seconds, answer["generated_text"])


def _reading(seconds: float, reply: str) -> Reading:
    if not reply.strip():
        raise SideError("its reply is empty")
    return Reading(seconds, f"{len(reply.split())} words: {reply.strip()!r}")
