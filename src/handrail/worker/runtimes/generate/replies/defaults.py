"""The checkpoint's generation config: what holds where a request is silent."""

import json
import math
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Sampling
from handrail.engine.checkpoint_files import read_json, reading
from handrail.engine.models.checkpoint import Config
from handrail.engine.sampling import Sampler
from handrail.targets.generation_options import NOT_IMPLEMENTED, list_unimplemented

_FILE = "generation_config.json"

SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
# The type of each number that is read, and its least and greatest value.
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "typical_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "max_new_tokens": (int, 1, math.inf),
    "max_length": (int, 1, math.inf),
}


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    end_tokens: frozenset[int]
    max_new_tokens: int | None
    max_length: int | None
    stop_strings: tuple[str, ...]

    def sampler(self, asked: Sampling) -> tuple[Sampler, int | None]:
        """With its seed, unless it is greedy."""
        chosen: dict[str, Any] = {"temperature": 1.0} | self.sampling | _without_nulls(asdict(asked))
        seed = chosen.pop("seed", secrets.randbits(32))  # the generator reads no more bits than these
        if not chosen.pop("do_sample", False) or chosen["temperature"] == 0:
            chosen["temperature"] = 0
            return Sampler(**chosen), None
        return Sampler(**chosen, generator=torch.Generator().manual_seed(seed)), seed

    def token_limit(self, asked: int | None, prompt_tokens: int, context_tokens: int) -> int:
        """How many tokens to choose at most. A reply always ends where the context does."""
        if asked is None:
            # Some checkpoints set max_length below their context; a longer prompt still gets its answer.
            # A decoder that is given no prompt starts from one token, which counts towards the length.
            room = max((self.max_length or 0) - max(prompt_tokens, 1), 0)
            asked = self.max_new_tokens or room or context_tokens
        return min(max(asked, 1), context_tokens - prompt_tokens)


def has_generation_config(folder: Path) -> bool:
    return (folder / _FILE).exists()


def check_implemented(folder: Path, owner: str = "this model's") -> None:
    """Refuses a generation config with options that only transformers can apply."""
    if options := list_unimplemented(_read(folder)):
        raise HandrailError(f"The engine does not implement {owner} {options}.", ErrorCode.UNSUPPORTED)


def read_defaults(folder: Path, config: Config) -> GenerationDefaults:
    stored = _read(folder)
    for name, value in stored.items():
        if wanted := _unmet_rule(name, value):
            raise HandrailError(f"In {folder / _FILE}, {name} must be {wanted}, not {value!r}.")
    sources = (stored, config.get("text_config") or {}, config)
    ends: Any = next((ids for source in sources if (ids := source.get("eos_token_id")) is not None), [])
    stops = stored.get("stop_strings", ())
    return GenerationDefaults(
        sampling={name: stored[name] for name in SAMPLING if name in stored},
        end_tokens=frozenset([ends] if isinstance(ends, int) else ends),
        max_new_tokens=stored.get("max_new_tokens"),
        max_length=stored.get("max_length"),
        stop_strings=(stops,) if isinstance(stops, str) else tuple(stops),
    )


def _unmet_rule(name: str, value: Any) -> str | None:
    if name == "do_sample" and not isinstance(value, bool):
        return "true or false"
    if name == "eos_token_id":
        ids = value if isinstance(value, list) else [value]
        return None if all(type(one) is int and one >= 0 for one in ids) else "a token id or a list of them"
    if name == "stop_strings":
        stops = value if isinstance(value, list) else [value]
        return None if all(isinstance(one, str) and one for one in stops) else "a string or a list of them"
    if name in _RANGES:
        kind, least, most = _RANGES[name]
        if type(value) not in (int, kind) or not least <= value <= most:
            return f"an integer of at least {least}" if kind is int else f"a number from {least} to {most:g}"
    return None


def _read(folder: Path) -> dict[str, Any]:
    if not has_generation_config(folder):
        return _read_older(folder)
    with reading(_FILE, folder):
        stored = json.loads((folder / _FILE).read_bytes())
    if not isinstance(stored, dict):
        raise HandrailError(f"{folder / _FILE} must hold a JSON object.")
    return _without_nulls(stored)


def _read_older(folder: Path) -> dict[str, Any]:
    """Older checkpoints keep these options in config.json, often with all of transformers' own defaults."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    inner = next(filter(None, map(config.get, ("decoder", "generator", "text_config"))), None)
    config = (inner if isinstance(inner, dict) else {}) | _without_nulls(config)
    stored = {name: config.get(name) for name in (*NOT_IMPLEMENTED, *SAMPLING, *_RANGES, "stop_strings")}
    return _without_nulls(stored | ({"max_length": None} if stored["max_length"] == 20 else {}))


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
