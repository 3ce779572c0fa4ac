"""Tiny random checkpoints, and their pipelines run in this process."""

import base64
import io
import json
from contextlib import closing
from queue import SimpleQueue

import av
import numpy
import pytest
import torch
import transformers as hf
from PIL import Image

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.errors import HandrailError
from handrail.core.events import Failure
from handrail.core.limits import DEFAULT_LIMITS
from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import EngineOptions, PipelineSpec, Weights
from handrail.targets.tasks import choose_task
from handrail.worker.runtimes import load_runtime

WORDS = {
    word: i
    for i, word in enumerate(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[EMPTY]", "a", "b", "c", ".", "1", "2"]
    )
}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {**SMALL, "vocab_size": len(WORDS), "initializer_range": 0.5}
VISION = {**SMALL, "image_size": 16, "patch_size": 8, "initializer_range": 0.5}
SIZE = {"height": 16, "width": 16}
IMAGE = Image.fromarray(numpy.random.default_rng(0).integers(0, 255, (16, 16, 3), "uint8"))
TONE = (numpy.sin(numpy.arange(16000) / 9) * 9000).astype("<i2")


def save(folder, model_class, config, *parts):
    torch.manual_seed(0)
    for part in (model_class(config=config), *parts):
        part.save_pretrained(folder)
    return folder


def bert(folder, model_class, **config):
    return save(folder, model_class, hf.BertConfig(**TEXT, **config), tokenizer())


def tokenizer(**options):
    return hf.BertTokenizer(vocab=WORDS, model_max_length=64, **options)


def load(folder, task=None, device="cpu", limits=DEFAULT_LIMITS, weights=Weights.EXACT):
    spec = PipelineSpec(str(folder), choose_task(folder, task), EngineOptions(weights, device), limits)
    return load_runtime(spec, front=None)


def ask(folder, inputs, task=None, limits=DEFAULT_LIMITS, **parameters):
    with closing(load(folder, task, limits=limits)) as runtime:
        return send(
            runtime, HandlerRequest(json.dumps({"inputs": inputs, "parameters": parameters}).encode())
        )


def begin(runtime, request, scope=NO_KEY_SCOPE):
    """The call, and a function that waits for its event."""
    replies = SimpleQueue()
    runtime.execute([call := Call(0, request, replies.put, scope)])

    def wait():
        if isinstance(event := replies.get(timeout=60).content, Failure):
            raise HandrailError(event.message, event.code)
        return event

    return call, wait


def answer(runtime, request):
    return begin(runtime, request)[1]()


def send(runtime, request):
    result = answer(runtime, request)
    return json.loads(result.body) if result.content_type == "application/json" else result.body


def direct(folder, task, *inputs, **options):
    pipeline = hf.pipeline(task, str(folder), device="cpu")
    # A product's last bit depends on its operands' alignment, which in a mapped file is the file's.
    for weight in pipeline.model.parameters():
        weight.data = weight.data.clone()
    return pipeline(*inputs, **options)


def close_to(items):
    assert items
    return [pytest.approx(item, abs=1e-5) for item in items]


def png(image=IMAGE):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def sound(container="wav", codec="pcm_s16le", rate_hz=16000):
    frame = av.AudioFrame.from_ndarray(TONE[None], "s16", "mono")
    frame.sample_rate = rate_hz
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate_hz, layout="mono")
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
