"""The rows in the order in which they run, and the targets that their figures are held against."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import eq

from benchmarks.gpu.workload import CLIENTS, STREAMS, Figures

_WAYS = ("plain", "continuous", "compiled")
_COUNTS = (1, STREAMS)

Results = Mapping[str, Figures]
Call = tuple[str, *tuple[object, ...]]  # a function's name, and its arguments after the settings


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """Rows that share a process."""

    name: str
    module: str
    rows: dict[str, Call]
    head_start: Call | None = None  # begun at once, while earlier groups run
    computes: bool = True  # the process itself, so that after a failure its GPU may be lost to it


GROUPS = [
    Group(
        "engine",
        "engine",
        {
            "ceilings": ("ceilings",),
            **{f"streams-{count}": ("decode", count) for count in _COUNTS},
            "prefill": ("prefill",),
            f"top-p-{STREAMS}": ("decode", STREAMS, "auto", 0, 0.9),
            "adapters-16": ("decode", 16, "auto", 4),
            "profile": ("kernels",),  # last, as the profiler slows the launches after it
        },
    ),
    Group("peers", "peers", {f"{way}-{count}": (way, count) for way in _WAYS[:2] for count in _COUNTS}),
    Group(
        "quantised",
        "engine",
        {f"{form}-{count}": ("decode", count, form) for form in ("int8", "int4", "nf4") for count in _COUNTS},
    ),
    Group("vision", "vision", {"tower": ("tower",)}),
    *(
        Group("peers", "peers", {f"compiled-{count}": ("compiled", count)}, ("compile_steps", count))
        for count in _COUNTS
    ),
    Group(
        "handlers",
        "handlers",
        {f"handler-{way}": ("serve", f"handler-{way}") for way in ("plain", "accelerate", "overlap")},
        ("write_folders",),
        computes=False,
    ),
]


@dataclass(frozen=True, slots=True)
class Target:
    title: str
    unit: str
    required: float
    goal: float
    figure: Callable[[Results], float]  # raises KeyError without its rows

    def reaches(self, value: float, bound: float) -> bool:
        return value >= bound if self.goal > self.required else value <= bound


def _against_peers(results: Results, count: int, figure: str) -> float:
    rates = [results.get(f"{way}-{count}", {}).get(figure) for way in _WAYS]
    if not any(rates):
        raise KeyError(figure)
    return float(results[f"streams-{count}"][figure] / max(filter(None, rates)))


def _ratio(row: str, other: str, figure: str, scale: float = 1) -> Callable[[Results], float]:
    return lambda results: scale * results[row][figure] / results[other][figure]


TARGETS = [
    Target("1 stream, a token", " ms", 7.5, 6, lambda results: results["streams-1"]["step_ms"]),
    Target(
        f"{STREAMS} streams, the whole job, against the fastest peer",
        "x",
        1.5,
        3,
        lambda results: _against_peers(results, STREAMS, "job_tokens_per_s"),
    ),
    Target(
        "prefill, of the measured matrix rate", "%", 45, 60, _ratio("prefill", "ceilings", "tflop_per_s", 100)
    ),
    Target(
        "--accelerate, 1 client", "x", 3, 5, _ratio("handler-accelerate", "handler-plain", "tokens_per_s")
    ),
    Target(
        f"--accelerate --overlap, {CLIENTS} clients",
        "x",
        30,
        60,
        _ratio("handler-overlap", "handler-plain", "tokens_per_s"),
    ),
]


def reached(results: Results) -> Iterator[tuple[Target, float]]:
    """The targets whose rows have been measured."""
    for target in TARGETS:
        with suppress(KeyError):
            yield target, target.figure(results)


def describe_targets(results: Results) -> Iterator[str]:
    yield f"{'':54}{'measured':>10}{'required':>10}{'goal':>8}  met"
    for target, value in reached(results):
        met = "goal" if target.reaches(value, target.goal) else "required"
        cells = (f"{number:.3g}{target.unit}" for number in (value, target.required, target.goal))
        yield "{:54}{:>10}{:>10}{:>8}  {}".format(
            target.title, *cells, met if target.reaches(value, target.required) else "NO"
        )
    for count in _COUNTS:
        with suppress(KeyError):
            ratio = _against_peers(results, count, "decode_tokens_per_s")
            yield f"Decoding alone, {count} at a time: {ratio:.2f}x the fastest peer."
    for row in (f"{way}-{count}" for count in _COUNTS for way in _WAYS):
        if "error" in results.get(row, {}):
            yield f"The peer {row} failed, and is left out."
    for way in _WAYS:
        with suppress(KeyError):
            ours, theirs = (results[f"{side}-{STREAMS}"]["first_tokens"] for side in ("streams", way))
            yield f"{sum(map(eq, ours, theirs))} of {STREAMS} first tokens are those of {way}-{STREAMS}."
