"""The card's ceilings, and Handrail's engine, built and sized as its server does."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from statistics import median

import torch
from torch.profiler import profile
from transformers import PreTrainedModel

from benchmarks.gpu.models import median_seconds, release_memory, synchronize, text_config
from benchmarks.gpu.workload import STREAMS, TOY, Figures, Prepared, Settings, random_prompts, summarise
from benchmarks.harness import describe_machine
from benchmarks.peers.drivers.handrail import random_adapter, step_through
from benchmarks.peers.drivers.jobs import Streams
from benchmarks.random_weights import count_layer_weights, random_tensors, without_weights
from handrail.core.specs import Weights
from handrail.engine.budget import divide_cache
from handrail.engine.engine import Engine, Prompt, capacity_within
from handrail.engine.models import build_network
from handrail.engine.ops import choose_ops
from handrail.engine.sampling import Sampler
from handrail.engine.speculation import Drafting

_NO_DRAFTS = Drafting(looks_up=False)  # a random model may repeat itself
_REPEATS, _PROFILED_STEPS, _SHOWN_KERNELS = 10, 8, 14
_engines: dict[Weights, Engine] = {}  # the last one that was built


def ceilings(settings: Settings) -> Prepared:
    side, device = settings.size.matrix_side, settings.size.device
    source = torch.randn(8, side, side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], object]) -> float:
        return median_seconds(lambda: [work() for _ in range(_REPEATS)]) / _REPEATS

    yield lambda: {
        "copy_tb_per_s": 2 * source.nbytes / seconds(lambda: target.copy_(source)) / 1e12,
        "tflop_per_s": 2 * side**3 / seconds(lambda: torch.mm(source[0], source[1].T, out=target[0])) / 1e12,
        "device": "the CPU" if settings.size == TOY else torch.cuda.get_device_name(),
        "host": describe_machine(),
    }


def decode(
    settings: Settings, count: int, weights: str = "auto", adapters: int = 0, top_p: float = 0
) -> Prepared:
    engine, size = _start(settings, Weights(weights)), settings.size
    chosen = [random_adapter(engine.network) for _ in range(adapters)]
    prompts = [
        Prompt(tokens, adapter=adapter)
        for tokens, adapter in zip(_prompts(settings, count, size.prompt_tokens), cycle(chosen or [None]))
    ]
    sampler = partial(Sampler, temperature=0.7, top_p=top_p) if top_p else Sampler

    def measure() -> Figures:
        *_, streams = _steps(engine, prompts, size.new_tokens, sampler)
        return summarise(**streams.answer(), new_tokens=size.new_tokens)

    measure()  # the whole job, as each shape of step may compile a kernel or capture a graph
    yield lambda: measure() | {"ops": engine.network.ops.description}


def prefill(settings: Settings) -> Prepared:
    engine, config, length = _start(settings), text_config(settings.size), settings.size.prefill_tokens
    prompts = [Prompt(tokens) for tokens in _prompts(settings, 1, length)]
    # Attention has two products, of which the causal mask needs half. Only the last row has logits.
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * length**2
    products = length * count_layer_weights(config) + attention + config.vocab_size * config.hidden_size

    def first_token_s() -> float:
        *_, streams = _steps(engine, prompts, 1)
        return float(streams.answer()["times"][0][0])

    def measure() -> Figures:
        seconds = median(first_token_s() for _ in range(5))
        return {"first_token_ms": 1000 * seconds, "tflop_per_s": 2 * products / seconds / 1e12}

    first_token_s()
    yield measure


def kernels(settings: Settings) -> Prepared:
    engine, size = _start(settings), settings.size

    def decoding(count: int) -> str:
        prompts = [Prompt(tokens) for tokens in _prompts(settings, count, size.prompt_tokens)]
        steps = _steps(engine, prompts, size.new_tokens)
        next(streams for streams in steps if min(map(len, streams.tokens)) > 2)
        table = _profile(settings, lambda: list(islice(steps, _PROFILED_STEPS)), _PROFILED_STEPS)
        list(steps)
        return table

    long = [Prompt(tokens) for tokens in _prompts(settings, 1, size.prefill_tokens)]
    yield lambda: {
        "a step of 1 stream": decoding(1),
        f"a step of {STREAMS} streams": decoding(STREAMS),
        "the prefill": _profile(settings, lambda: list(_steps(engine, long, 1)), 1),
    }


def _profile(settings: Settings, work: Callable[[], object], steps: int) -> str:
    with profile() as recorded:
        wall_ms = 1000 * median_seconds(work, rounds=1) / steps
    events = [
        ((event.self_device_time_total or event.self_cpu_time_total) / steps, event.count / steps, event.key)
        for event in recorded.key_averages()
        if event.device_type.name.lower() == settings.size.device
    ]
    lines = [f"{wall_ms:.2f} ms, of which kernels {sum(event[0] for event in events) / 1000:.2f} ms"]
    for micros, calls, name in sorted(events, reverse=True)[:_SHOWN_KERNELS]:
        lines.append(f"{micros:12.0f} us {calls:6.0f} calls  {name[:90]}")
    return "\n".join(lines)


def _prompts(settings: Settings, count: int, length: int) -> list[list[int]]:
    return random_prompts(count, length, text_config(settings.size).vocab_size)


def _steps(
    engine: Engine, prompts: list[Prompt], new_tokens: int, sampler: Callable[[], Sampler] = Sampler
) -> Iterator[Streams]:
    engine.clear_prefix_cache()
    synchronize()
    return step_through(engine, prompts, new_tokens, sampler)


def build_engine(settings: Settings, model: PreTrainedModel, weights: Weights) -> Engine:
    """With the model's shape, and weights of its own."""
    tensors, ops = random_tensors(model, settings.size.device), choose_ops(weights, settings.size.device)
    network = build_network(model.config.to_dict(), tensors, ops)
    release_memory()
    kv_bytes, _ = divide_cache(settings.cache_bytes, network, _NO_DRAFTS)
    return Engine(network, capacity_within(kv_bytes, network, _NO_DRAFTS), _NO_DRAFTS)


def _start(settings: Settings, weights: Weights = Weights.AUTO) -> Engine:
    if weights not in _engines:
        _engines.clear()
        release_memory()
        _engines[weights] = build_engine(settings, without_weights(text_config(settings.size)), weights)
    return _engines[weights]
