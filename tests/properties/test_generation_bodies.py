"""Spoilt bodies on every route that generates: each is refused, or becomes a request fit for a worker."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.model import Catalog
from handrail.repository.views import tensor_view
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from handrail.wire import codec
from tests.support.mutations import assert_answered_or_refused, changed_json, post_to, to_json
from tests.unit.protocols.invented import InventedRepository
from tests.unit.protocols.scripted import ScriptedModel

IMAGE = "data:image/png;base64,iVBORw0KGgo="
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 3}}}
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1, "stop": ["x"]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PARTS = [
    {"type": "text", "text": "Hi"},
    {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}},
    {"type": "video_url", "video_url": {"url": IMAGE, "fps": 1, "max_frames": 2}},
]
BODIES = {
    "chat": (
        "/v1/chat/completions",
        {
            "model": "base",
            "messages": [{"role": "user", "content": PARTS}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": False},
            "logprobs": True,
            "top_logprobs": 1,
            "logit_bias": {"1": 2},
            "n": 2,
            "max_tokens": 2,
            **SAMPLING,
        },
    ),
    "tools": (
        "/invocations",
        {
            "messages": [
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c", "content": "1"},
            ],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "stream": True,
            "stream_options": {"include_usage": True},
        },
    ),
    "response": (
        "/v1/responses",
        {
            "instructions": "Be brief.",
            "input": [
                {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "So."}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "1"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            "tool_choice": {"type": "function", "name": "f"},
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "metadata": {"a": "b"},
            "stream": True,
        },
    ),
    "message": (
        "/v1/messages",
        {
            "system": PARTS[:1],
            "messages": [
                {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": IMAGE}}]},
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": ""}]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
            ],
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "max_tokens": 2,
        },
    ),
    "completion": (
        "/v1/completions",
        {"prompt": ["a", [1]], "echo": True, "logprobs": 1, "best_of": 1, **SAMPLING},
    ),
    "tgi": (
        "/generate",
        {
            "inputs": "Hi",
            "parameters": {
                "details": True,
                "truncate": 4,
                "grammar": {"type": "json", "value": SCHEMA},
                **SAMPLING,
            },
        },
    ),
    "tgi stream": (
        "/",
        {
            "inputs": ["Hi"],
            "stream": True,
            "options": {"use_cache": False},
            "parameters": {
                "adapter_id": "base",
                "top_n_tokens": 1,
                "grammar": {"type": "regex", "value": "a"},
            },
        },
    ),
    "vertex": ("/vertex", {"instances": [{"inputs": "Hi", "parameters": {"max_new_tokens": 2}}]}),
    "question": (
        "/",
        {
            "inputs": [{"role": "user", "content": [{"type": "video", "data": IMAGE, "fps": 1}]}],
            "parameters": {},
        },
    ),
    "picture": ("/predict", {"inputs": {"prompt": "Hi", "image_data": IMAGE, "max_tokens": 2}}),
    "kserve": (
        "/v2/models/base/generate",
        {
            "text_input": "Hi",
            "image": [IMAGE],
            "sampling_parameters": '{"min_p": 0.1}',
            "parameters": SAMPLING | {"stop": "x"},
        },
    ),
}


class Model(ScriptedModel):
    def answer(self, request):
        assert type(codec.read_packet(io.BytesIO(codec.encode(request)))) is type(request)
        self.requests.clear()
        return super().answer(request)


MODEL = Model()
APPLICATION = AsgiApplication(
    build_application(Catalog([MODEL]), InventedRepository(tensor_view(MODEL))).everything
)


@pytest.mark.parametrize(("path", "document"), BODIES.values(), ids=BODIES)
def test_the_unspoilt_body_is_answered(path, document):
    reply = post_to(APPLICATION, path, to_json(document))
    assert (reply.status_code, "Hello" in reply.text) == (200, True), reply.text


@pytest.mark.parametrize(("path", "document"), BODIES.values(), ids=BODIES)
@given(data=st.data())
def test_a_spoilt_body_is_answered_or_refused(path, document, data):
    assert_answered_or_refused(post_to(APPLICATION, path, data.draw(changed_json(document))))
