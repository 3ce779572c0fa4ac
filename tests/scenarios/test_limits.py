"""Each limit at its value and just past it, and input as people send it, on one server with low limits."""

import base64
import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import save_tiny_smolvlm
from tests.support.clips import make_clip, make_picture
from tests.support.servers import run_handrail, serve, wait_until, write_files

LIMITS = {
    "--max-body-size": 2**20,
    "--max-json-depth": 12,
    "--max-pixels": 64 * 48,
    "--max-frames": 3,
    "--max-clip-seconds": 2,
    "--max-media-items": 2,
    "--max-total-tokens": 400,
    "--max-schema-size": 200,
}
HANDLER = """
import os

class EndpointHandler:
    def __call__(self, data):
        if data["inputs"] == "trust":
            return os.environ["HF_TRUST_REMOTE_CODE"]
        return ascii(data["inputs"]) if isinstance(data["inputs"], str) else "seen"
"""
CHAT, COMPLETE, HANDLE = "/v1/chat/completions", "/v1/completions", "/models/echo"
USER = [{"role": "user", "content": "Hi"}]
ONE_TOKEN = {"max_new_tokens": 1}
ROUTES = {
    CHAT: {"messages": USER, "max_tokens": 1},
    "/generate": {"inputs": "é", "parameters": ONE_TOKEN},
    "/v2/models/smol/generate": {"text_input": "é", "max_tokens": 1},
    "/v2/models/echo/infer": {
        "inputs": [{"name": "json_input", "datatype": "BYTES", "shape": [1], "data": ['{"inputs": "é"}']}]
    },
    HANDLE: {"inputs": "é"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models") / "mes modèles"
    checkpoint = save_tiny_smolvlm(root / "smol")
    handler = write_files(root / "echo", {"handler.py": HANDLER})
    with serve(
        checkpoint, handler, "--trust-remote-code", *(f"{flag}={value}" for flag, value in LIMITS.items())
    ) as server:
        yield server


def encode(file):
    return base64.b64encode(file).decode()


def image(source):
    return {"type": "image_url", "image_url": {"url": source if isinstance(source, str) else encode(source)}}


def video(file, **options):
    return {"type": "video_url", "video_url": {"url": encode(file), **options}}


def chat(*parts, **options):
    messages = [{"role": "user", "content": list(parts)}] if parts else USER
    return {"url": CHAT, "json": {"messages": messages, "max_tokens": 1, **options}}


def padded(path, size, encoding="identity"):
    body = json.dumps(ROUTES[path]).encode().ljust(size)
    content = gzip.compress(body) if encoding == "gzip" else body
    return {"url": path, "content": content, "headers": {"content-encoding": encoding}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def schema(characters):
    return {"type": "json", "value": {"title": "a" * (characters - len('{"title":""}'))}}


def tools(characters):
    frame = '[{"type":"function","function":{"name":"f","description":""}}]'
    return [{"type": "function", "function": {"name": "f", "description": "a" * (characters - len(frame))}}]


def strip(pixels):
    return make_picture((pixels, 1))


def through_v2(body):
    return {"url": "/v2/models/echo/generate", "json": {"json_input": json.dumps(body)}}


def text(inputs="a", **parameters):
    return {"url": "/generate", "json": {"inputs": inputs, "parameters": ONE_TOKEN | parameters}}


def images_through_v2(count):
    body = {"text_input": "a", "image": [encode(strip(1))] * count, "apply_chat_template": True}
    return {"url": "/v2/models/smol/generate", "json": body | {"max_tokens": 1}}


# A flag, the status past it, and a request of any size in the flag's unit.
CASES = {
    **{
        f"{encoding} body to {path}": ("--max-body-size", 413, lambda n, p=path, e=encoding: padded(p, n, e))
        for path in ROUTES
        for encoding in ("identity", "gzip")
    },
    "depth of a chat": (
        "--max-json-depth",
        400,
        lambda n: chat(response_format={"type": "json", "value": nested(n - 2)}),
    ),
    "depth of a text": (
        "--max-json-depth",
        422,
        lambda n: text(grammar={"type": "json", "value": nested(n - 3)}),
    ),
    "depth for a handler": (
        "--max-json-depth",
        400,
        lambda n: {"url": HANDLE, "json": {"inputs": nested(n - 1)}},
    ),
    "depth inside a tensor": ("--max-json-depth", 400, lambda n: through_v2({"inputs": nested(n - 1)})),
    "depth under /v2": (
        "--max-json-depth",
        400,
        lambda n: {"url": "/v2/models/echo/infer", "json": ROUTES["/v2/models/echo/infer"] | nested(n)},
    ),
    "image": ("--max-pixels", 413, lambda n: chat(image(strip(n)))),
    "frame": ("--max-pixels", 413, lambda n: chat(video(make_clip(1, size=(n - 64 * 47, 48))))),
    "image for a handler": ("--max-pixels", 413, lambda n: {"url": HANDLE, "content": strip(n)}),
    "frames": ("--max-frames", 400, lambda n: chat(video(make_clip(9), fps=10, max_frames=n))),
    "clip": ("--max-clip-seconds", 413, lambda n: chat(video(make_clip(18 + n)))),
    "images": ("--max-media-items", 400, lambda n: chat(*[image(strip(1))] * n)),
    "images under /v2": ("--max-media-items", 400, images_through_v2),
    "images for a handler": (
        "--max-media-items",
        413,
        lambda n: {"url": HANDLE, "files": [("a", strip(1))] * n},
    ),
    "tokens": (
        "--max-total-tokens",
        400,
        lambda n: {"url": COMPLETE, "json": {"prompt": [5] * (n - 1), "max_tokens": 1}},
    ),
    "schema": ("--max-schema-size", 400, lambda n: chat(response_format=schema(n))),
    "regex": ("--max-schema-size", 422, lambda n: text(grammar={"type": "regex", "value": "a" * n})),
    "tools": ("--max-schema-size", 400, lambda n: chat(tools=tools(n), tool_choice="none")),
    "template arguments": (
        "--max-schema-size",
        400,
        lambda n: chat(chat_template_kwargs={"a" * (n - len('{"":null}')): None}),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_limit_admits_its_value_and_past_it_names_its_flag(server, case):
    flag, status, build = CASES[case]
    refused = server.client.post(**build(LIMITS[flag] + 1))
    assert (refused.status_code, flag in refused.text) == (status, True), refused.text
    admitted = server.client.post(**build(LIMITS[flag]))
    assert admitted.status_code == 200, admitted.text


def test_a_reply_ends_at_the_limit_on_tokens(server):
    body = {"prompt": [5] * 397, "max_tokens": 50, "ignore_eos": True}
    reply = server.client.post(COMPLETE, json=body).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (400, "length")


def test_a_request_that_names_no_frame_count_gets_at_most_the_limit(server):
    content = [{"type": "video", "data": encode(make_clip(9)), "fps": 10}]
    parameters = ONE_TOKEN | {"return_full_text": True}
    body = {"inputs": [{"role": "user", "content": content}], "parameters": parameters}
    assert server.client.post("/", json=body).json()["generated_text"].count("Frame from") == 3


def test_the_flag_for_remote_code_sets_the_variable_that_workers_read(server):
    assert server.client.post(HANDLE, json={"inputs": "trust"}).json() == "1"


def without_times(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"] if "choices" in response.text else response.json()


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "label", ["application/x-www-form-urlencoded", "text/plain", "application/json", None]
)
def test_json_is_read_whatever_its_mark_and_label(server, path, codec, label):
    body = json.dumps(ROUTES[path], ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(codec)
    sent = server.client.post(path, content=body, headers={"content-type": label} if label else {})
    assert without_times(sent) == without_times(server.client.post(path, json=ROUTES[path]))


def test_base64_is_read_however_it_is_spelled(server):
    files = (make_picture((width, 9)) for width in range(9, 64))
    file = next(file for file in files if {*"+/="} <= {*encode(file)})
    spellings = [
        encode(file),
        base64.encodebytes(file).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(file).decode().rstrip("="),
        f" DATA:image/png;charset=utf-8;base64,{encode(file)}\n",
    ]
    first, *others = (
        without_times(server.client.post(**chat(image(one), logprobs=True, cache_salt=str(salt))))
        for salt, one in enumerate(spellings)
    )
    assert others == [first] * 3


def decoders_of(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [
        one for one in family if one.status() != psutil.STATUS_ZOMBIE and "handrail.media" in one.cmdline()
    ]


def test_bad_files_and_a_killed_decoder_leave_another_users_stream_alone(server):
    body = {"prompt": "a", "max_tokens": 390, "ignore_eos": True, "temperature": 0}
    expected = server.client.post(COMPLETE, json=body).json()["choices"][0]["text"]
    workers, picture = server.workers(), make_picture((50, 40))
    server.client.post(**chat(image(strip(7)))).raise_for_status()  # now a decoder is idle
    [decoder] = decoders_of(server)
    decoder.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        # One of the two is held by the stopped decoder, so the other's answer shows that it has been lent.
        pair = [pool.submit(server.client.post, **chat(image(picture[:size]))) for size in (60, 61)]
        wait_until(lambda: any(one.done() for one in pair))
        with server.client.stream("POST", COMPLETE, json=body | {"stream": True}) as stream:
            lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
            events = [next(lines)]
            decoder.kill()
            damaged = server.client.post(**chat(video(make_clip(9)[:900])))
            events += lines
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == expected
    assert damaged.status_code == 400
    assert sorted(one.result().json()["error"]["message"][:19] for one in pair) == [
        "The decoder crashed",
        "The image is damage",
    ]
    assert server.client.post(**chat(image(picture))).status_code == 200
    assert server.workers() == workers


@pytest.mark.parametrize("value", ["NaN", "Infinity"])
def test_a_number_that_is_not_finite_is_refused_in_a_tensor_too(server, value):
    body = f'{{"text_input": "a", "temperature": {value}}}'
    refused = server.client.post("/v2/models/smol/generate", content=body)
    assert (refused.status_code, "temperature" in refused.text) == (400, True)


def test_a_limit_that_no_model_would_read_stops_the_start(tmp_path):
    result = run_handrail(
        "serve", write_files(tmp_path, {"handler.py": HANDLER}), "--port=0", "--max-frames=3"
    )
    assert "--max-frames applies to checkpoints" in result.stderr
