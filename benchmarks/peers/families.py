"""Families that run on transformers' modules, in int8. All but one have only a published shape.

Install the peer with `install_peers.sh PEERS families`. Before any timing, the two engines' logits must have
a correlation of 0.95, which shows that they compute the same model.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy

from benchmarks.peers.models import checkpoint
from benchmarks.peers.processes import LLAMA, NOT_INSTALLED, Drivers
from benchmarks.peers.rows import OURS, Cost, Group, Inputs, Lineup, Row, Side, SideError
from benchmarks.peers.text import WIDTHS, WORDS, WORKS, Entry, Work, list_peers, measure

_INT8 = next(one for one in WIDTHS if one.weights == "int8")
_LEAST_CORRELATION = 0.95  # of two engines' logits; rounding may send a token to another expert


@dataclass(frozen=True, slots=True)
class Family:
    key: str
    title: str
    source: str | dict[str, Any]  # a Hub id, or the config of a shape
    required: dict[str, float | None]  # for each work that it has a row of

    def folder(self, peers: Path) -> Path:
        return checkpoint(self.source) if isinstance(self.source, str) else peers / "shapes" / self.key


_SHAPE_ROWS = {"decode1": 0.9, "prefill256": None}
_GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 26,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "vocab_size": 262144,
}
_GRANITE_MOE = {
    "model_type": "granitemoe",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 1 / 64,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "vocab_size": 49155,
}
_QWEN = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "vocab_size": 248320,
}
FAMILIES = (
    Family(
        "granite",
        "granite-4.0-350m",
        "ibm-granite/granite-4.0-350m",
        {"decode1": 1, "decode16": 1.5, "prefill256": 1.5, "prefill2048": 1.5},
    ),
    Family("gemma", "Gemma 3 1B's shape", _GEMMA, _SHAPE_ROWS),
    Family("moe", "granite-3.1-1b-a400m's shape", _GRANITE_MOE, _SHAPE_ROWS),
    Family("qwen", "Qwen3.5-0.8B's shape", _QWEN, _SHAPE_ROWS),
)


def groups() -> Iterator[Group]:
    for family in FAMILIES:
        works = {
            Row(
                f"{work.key}-{family.key}-int8", f"{work.title}, {family.title}, int8", "tokens/s", least
            ): work
            for work in WORKS
            for key, least in family.required.items()
            if key == work.key
        }
        yield Group(list(works), partial(_open, family, works))


def _open(
    family: Family, works: dict[Row, Work], inputs: Inputs, stack: ExitStack
) -> Callable[[Row], Lineup]:
    drivers, folder = Drivers(inputs.peers, stack), family.folder(inputs.peers)
    if not (file := inputs.peers / f"llama.cpp/models/{family.key}-Q8_0.gguf").exists():
        return lambda row: Lineup([], {LLAMA: NOT_INSTALLED})
    ours = Entry(OURS, "", partial(drivers.ask, OURS, "generate", model=folder, weights="int8"))
    unchecked = [file]

    def warm_up(entry: Entry, work: Work, seed: int) -> None:
        measure(entry, replace(work, prompt_tokens=16, new_tokens=min(work.new_tokens, 4)), seed)
        if entry.name == LLAMA and unchecked:
            _compare_logits(drivers, folder, file)
            unchecked.clear()

    def line_up(row: Row) -> Lineup:
        work = works[row]
        sides = [
            Side(one.name, one.setting, partial(measure, one, work), partial(warm_up, one, work))
            for one in (ours, *list_peers(drivers, inputs.peers, family.key, _INT8, work))
        ]
        return Lineup(sides, {}, Cost(_count_weights(folder), 0, 0) if work.key == "decode1" else None)

    return line_up


def _compare_logits(drivers: Drivers, folder: Path, converted: Path) -> None:
    """Shows that both sides compute the same model."""
    tokens = Random(0).sample(WORDS, 16)
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{side}.npy") for side in range(2)]
        drivers.ask(OURS, "score", model=folder, weights="int8", tokens=tokens, file=files[0])
        drivers.ask(LLAMA, "score", model=converted, tokens=tokens, file=files[1])
        correlation = numpy.corrcoef([numpy.load(one).ravel() for one in files])[0, 1]
    if not correlation >= _LEAST_CORRELATION:
        raise SideError(f"its logits have a correlation of {correlation:.2f} with Handrail's")


def _count_weights(folder: Path) -> float:
    """Those that one token meets. Each family's output layer is its embeddings; stacks are of experts."""
    from transformers import AutoConfig

    from benchmarks.random_weights import without_weights

    config = AutoConfig.from_pretrained(folder)
    in_use = getattr(config, "num_experts_per_tok", 0) / (getattr(config, "num_local_experts", 0) or 1)
    matrices = (one for one in without_weights(config).parameters() if one.dim() > 1)
    return float(sum(one.numel() * (in_use if one.dim() == 3 else 1) for one in matrices))
