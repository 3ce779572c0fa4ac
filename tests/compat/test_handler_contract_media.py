"""Media in and out of a handler, the ways it is built, and the errors that it raises or returns."""

import base64
import io
import json
import re

import pytest
from huggingface_hub import InferenceClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import run_handrail, serve, write_files

FILES = {
    "media/handler.py": """
        from PIL import Image

        from .sounds import WAV

        def describe(value):
            if isinstance(value, dict):
                return {name: describe(item) for name, item in value.items()}
            if isinstance(value, Image.Image):
                return f"{value.mode} {value.size}"
            return f"{len(value)} bytes" if isinstance(value, bytes) else value

        class EndpointHandler:
            def __init__(self):
                self.results = {"draw": Image.new("RGB", (2, 1), "red"), "speak": WAV}

            def __call__(self, data):
                if "return" in data:
                    return data["return"]
                if data["inputs"] in list(self.results):
                    return self.results[data["inputs"]]
                if data["inputs"] == "raise":
                    return data["text"]
                if data["inputs"] == "cuda":
                    raise AssertionError("Torch not compiled with CUDA enabled")
                return {"text": describe(data["inputs"]), "parameters": data.get("parameters")}
    """,
    "media/sounds.py": "WAV = b'RIFF\\xff\\x00\\x00\\x00WAVEfmt '",
}
WAV = b"RIFF\xff\x00\x00\x00WAVEfmt "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("handlers"), FILES) / "media"


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, f"other={folder}") as server:
        yield server


@pytest.fixture(scope="module")
def png():
    file = io.BytesIO()
    Image.new("RGBA", (3, 2)).save(file, "PNG")
    return file.getvalue()


def returned_errors(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {one.labels["model"]: one.value for one in samples if one.name == "handrail_returned_errors_total"}


def test_inference_client_sends_bytes_with_no_type(server, png):
    with InferenceClient(server.url, token="unused") as client:
        assert client.automatic_speech_recognition(png).text == "RGB (3, 2)"
        assert client.automatic_speech_recognition(WAV).text == "16 bytes"


def test_inference_client_gets_a_picture_and_a_sound(server):
    with InferenceClient(server.url, token="unused") as client:
        assert client.text_to_image("draw").getpixel((1, 0)) == (255, 0, 0)
        assert client.text_to_speech("speak") == WAV


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_a_text_field_and_a_file_arrive_by_name(server, png, path):
    answer = server.client.post(path, data={"question": "what?"}, files={"image": ("a.png", png)}).json()
    assert answer["text"] == {"question": "what?", "image": "RGB (3, 2)"}


def test_a_raw_picture_takes_its_parameters_from_the_query(server, png):
    answer = server.client.post("/?num_beams=2&temperature=0.5", content=png).json()
    assert answer == {"text": "RGB (3, 2)", "parameters": {"num_beams": 2, "temperature": "0.5"}}


@pytest.mark.parametrize("accept", [None, "application/json, text/plain, */*"])
def test_a_returned_picture_is_base64_unless_an_image_is_asked_for(server, accept):
    raw = server.client.post("/", json={"inputs": "draw"}, headers={"accept": "image/png"})
    assert (raw.headers["content-type"], Image.open(io.BytesIO(raw.content)).format) == ("image/png", "PNG")
    request = server.client.build_request(
        "POST", "/", json={"inputs": "draw"}, headers={"accept": accept or ""}
    )
    if not accept:
        del request.headers["accept"]
    assert base64.b64decode(server.client.send(request).json()) == raw.content


def test_an_exception_gives_its_text_and_logs_its_file_line_and_type(server):
    response = server.client.post("/", json={"inputs": "raise"})
    assert (response.status_code, response.content) == (400, b"""{"error":"'text'"}""")
    server.wait_for_log(r"handler\.py\", line 23, in __call__[\s\S]*KeyError: 'text'")


def test_returned_errors_pass_through_and_are_counted_for_their_model(server):
    before = returned_errors(server)
    failures = [
        {"error": "first\nforged\u2028line"},
        [{"label": 1}, {"error": {"code": 5}}, {"error": "more"}],
    ]
    for result in [*failures, {"error": None}, {"error": ""}, {"a": {"error": "deep"}}, "error", None]:
        response = server.client.post("/models/other", json={"inputs": 1, "return": result})
        assert (response.status_code, response.json()) == (200, result)
    assert returned_errors(server) == {"media": before["media"], "other": before["other"] + 2}
    server.wait_for_log(re.escape(r"returned an error: 'first\nforged\u2028line'"))


@pytest.mark.parametrize(
    ("name", "body"),
    [("media", {"inputs": "cuda"}), ("other", {"inputs": 1, "return": {"error": "Found no NVIDIA driver"}})],
)
def test_a_raised_or_returned_cuda_error_suggests_the_flag(server, name, body):
    start = len(server.log)
    server.client.post(f"/models/{name}", json=body)
    server.wait_for_log(rf"\A[\s\S]{{{start},}}--compat", timeout_s=30)


def test_run_prints_bytes_as_base64(folder):
    assert base64.b64decode(json.loads(run_handrail("run", folder, "--prompt", "speak").stdout)) == WAV
