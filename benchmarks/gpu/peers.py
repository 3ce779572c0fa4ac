"""transformers' three ways to generate, each with the best settings that need no flash-attn."""

import time
from collections.abc import Callable
from functools import cache
from math import ceil
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import ContinuousBatchingConfig, GenerationConfig, StaticCache

from benchmarks.gpu.models import build_peer, synchronize, text_config
from benchmarks.gpu.workload import TOY, Figures, Prepared, Settings, Size, random_prompts, summarise
from benchmarks.peers.drivers.jobs import Streams
from benchmarks.peers.drivers.transformers import Recorder

_WARM_UP_TOKENS = 6
_PAGE_TOKENS, _BATCH_TOKENS = 256, 4096
# Without cuDNN, which builds a plan for every length of the cache.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@cache
def _load(size: Size) -> Any:
    return build_peer(text_config(size), size.device)


def _generate(size: Size, count: int, prompt_tokens: int, new_tokens: int, **options: object) -> Figures:
    model, prompts = _load(size), random_prompts(count, prompt_tokens, text_config(size).vocab_size)
    tokens = torch.tensor(prompts, device=size.device)
    synchronize()
    streams = Streams(count)
    options |= {"max_new_tokens": new_tokens, "do_sample": False, "streamer": Recorder(streams)}
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return summarise(**streams.answer(), new_tokens=new_tokens)


def plain(settings: Settings, count: int) -> Prepared:
    size = settings.size
    with sdpa_kernel(_BACKENDS):
        # At the final length, so that the allocator has blocks for the cache as it grows.
        _generate(size, count, size.prompt_tokens + size.new_tokens - _WARM_UP_TOKENS, _WARM_UP_TOKENS)
        _generate(size, count, size.prompt_tokens, _WARM_UP_TOKENS)
        yield lambda: _generate(size, count, size.prompt_tokens, size.new_tokens)


@cache
def compile_steps(settings: Settings, count: int) -> Callable[[int], Figures]:
    """On a GPU, generate() compiles the steps over a static cache and replays them as a CUDA graph.

    The cache is kept, as the graph would be recorded again for a new one.
    """
    size = settings.size
    kept = StaticCache(_load(size).config, max_cache_len=size.prompt_tokens + size.new_tokens)

    def run(new_tokens: int) -> Figures:
        kept.reset()
        return _generate(size, count, size.prompt_tokens, new_tokens, cache=kept)

    run(_WARM_UP_TOKENS)
    return run


def compiled(settings: Settings, count: int) -> Prepared:
    run = compile_steps(settings, count)
    run(_WARM_UP_TOKENS)
    yield lambda: run(settings.size.new_tokens)


def continuous(settings: Settings, count: int) -> Prepared:
    """The manager behind generate_batch(), which would start and stop it for every call."""
    size = settings.size
    model = _load(size)
    prompts = random_prompts(count, size.prompt_tokens, model.config.vocab_size)
    batching = ContinuousBatchingConfig(
        num_blocks=count * ceil((size.prompt_tokens + size.new_tokens) / _PAGE_TOKENS) + 4,
        max_batch_tokens=min(_BATCH_TOKENS, count * size.prompt_tokens),
        max_requests_per_batch=count,
        safety_margin=0.0,
        allow_block_sharing=False,
        auto_switch_to_flash=False,  # it would fetch that from the Hub
        use_cuda_graph=size != TOY,
        # With these, all the steps of decoding replay one graph.
        q_padding_interval_size=count,
        kv_padding_interval_size=count * size.new_tokens,
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=size.new_tokens)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:

        def run(new_tokens: int) -> Figures:
            started = time.perf_counter()
            names = manager.add_requests(prompts, max_new_tokens=new_tokens, record_timestamps=True)
            results = {}
            for result in manager:
                if result.error:
                    raise RuntimeError(result.error)
                results[result.request_id] = result
                if len(results) == count:
                    break
            times = [[moment - started for moment in results[name].timestamps] for name in names]
            return summarise([results[name].generated_tokens for name in names], times, new_tokens)

        run(size.new_tokens // 4)
        yield lambda: run(size.new_tokens)
