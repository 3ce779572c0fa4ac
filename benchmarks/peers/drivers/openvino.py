"""OpenVINO GenAI's two pipelines for text, and plain OpenVINO for the vision tower."""

from functools import cache
from itertools import count
from typing import Any

import numpy
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

from benchmarks.peers.drivers.jobs import THREADS, Streams, normalise, random_frame, serve, time_tower

_request_ids = count()


def properties(precision: str) -> dict[str, Any]:
    """Only with f32 does it round activations to 8 bits; its own choice is bf16 where the CPU has that."""
    chosen = {} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}
    return {"INFERENCE_NUM_THREADS": THREADS, **chosen}


@cache
def load_batching(model: str, precision: str) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 2048
    return genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties(precision))


@cache
def load_stateful(model: str, precision: str) -> Any:
    return genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **properties(precision))


def as_tensor(prompt: list[int]) -> Any:
    return openvino.Tensor(numpy.array([prompt], dtype=numpy.int64))


def generate_batched(pipeline: Any, prompts: list[list[int]], config: Any) -> Streams:
    streams = Streams(len(prompts))
    handles = [pipeline.add_request(next(_request_ids), as_tensor(prompt), config) for prompt in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        outputs = (
            (stream, output)
            for stream, handle in enumerate(handles)
            if handle.can_read()
            for output in handle.read().values()
        )
        streams.record({stream: token for stream, output in outputs for token in output.generated_ids})
    return streams


def generate_alone(pipeline: Any, prompt: list[int], config: Any) -> Streams:
    class Recorder(genai.StreamerBase):  # type: ignore[misc]
        def write(self, tokens: int | list[int]) -> Any:
            for token in tokens if isinstance(tokens, list) else [tokens]:
                streams.record({0: token})
            return genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    streams, recorder = Streams(1), Recorder()
    pipeline.generate(as_tensor(prompt), config, recorder)
    return streams


def generate(
    model: str, precision: str, pipeline: str, prompts: list[list[int]], new_tokens: int
) -> dict[str, Any]:
    config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
    if pipeline == "batching":
        return generate_batched(load_batching(model, precision), prompts, config).answer()
    (prompt,) = prompts
    return generate_alone(load_stateful(model, precision), prompt, config).answer()


@cache
def load_tower(model: str, precision: str) -> Any:
    return openvino.Core().compile_model(f"{model}/openvino_model.xml", "CPU", properties(precision))


def see(model: str, precision: str, seed: int, side: int) -> dict[str, Any]:
    tower, pixels = load_tower(model, precision), normalise(random_frame(seed, side))[None]
    return time_tower(lambda: tower(pixels)[0])


if __name__ == "__main__":
    serve(f"GenAI {genai.__version__.partition('-')[0]}", generate, see)
