import io
import json
import struct
import sys
import zlib

import httpx
import orjson
import pytest
from PIL import Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.requests import HandlerRequest
from handrail.inputs.magic_bytes import detect_media_type
from handrail.worker.runtimes.handler.bodies import parse_body
from handrail.worker.runtimes.handler.forms import MAX_FIELDS

FORM = "application/x-www-form-urlencoded"
BINARY = "application/octet-stream"
PARTS = "multipart/form-data; boundary=b"
ASR = "automatic-speech-recognition"
WAV = b"RIFF\x24\x00\x00\x00WAVEfmt "


def encoded(image, name, **options):
    file = io.BytesIO()
    image.save(file, name, **options)
    return file.getvalue()


PNG = encoded(Image.new("RGBA", (3, 2), (1, 2, 3, 0)), "PNG")


def parse(body, content_type="", task="", limits=DEFAULT_LIMITS, **query):
    return parse_body(HandlerRequest(memoryview(body), content_type, query=query), task, limits)


def parse_form(limits=DEFAULT_LIMITS, **contents):
    request = httpx.Request("POST", "http://127.0.0.1/", **contents)
    return parse(request.read(), request.headers["content-type"], limits=limits)["inputs"]


def part(headers):
    return b"--b\r\n%s\r\n\r\nx\r\n--b--" % headers


@pytest.mark.parametrize("label", ["", "image/x-image", "Image/PNG; a=b", BINARY, FORM])
@pytest.mark.parametrize("name", ["PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "AVIF"])
def test_an_image_is_decoded_by_its_bytes_whatever_its_label(label, name):
    image = parse(encoded(Image.new("L", (3, 2)), name), label)["inputs"]
    assert (image.mode, image.size, image.format) == ("RGB", (3, 2), None)


def test_alpha_later_frames_and_exif_rotation_are_dropped():
    assert parse(PNG)["inputs"].getpixel((0, 0)) == (1, 2, 3)
    red, blue = (Image.new("RGB", (3, 2), colour) for colour in ("red", "blue"))
    assert (
        parse(encoded(red, "GIF", save_all=True, append_images=[blue]))["inputs"].tobytes() == red.tobytes()
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    assert parse(encoded(red, "JPEG", exif=exif))["inputs"].size == (3, 2)


@pytest.mark.parametrize(
    ("container", "codec", "media_type"),
    [
        ("wav", "pcm_s16le", "audio/wav"),
        ("flac", "flac", "audio/flac"),
        ("mp3", "mp3", "audio/mpeg"),
        ("ogg", "libopus", "audio/ogg"),
        ("adts", "aac", "audio/aac"),
        ("aiff", "pcm_s16be", "audio/aiff"),
        ("ipod", "aac", "audio/mp4"),
        ("mp4", "aac", "video/mp4"),
        ("mov", "aac", "video/quicktime"),
        ("webm", "libopus", "video/webm"),
        ("matroska", "aac", "video/x-matroska"),
        ("avi", "mp3", "video/x-msvideo"),
        ("flv", "aac", "video/x-flv"),
        ("mpeg", "mp2", "video/mpeg"),
        ("mpegts", "aac", "video/mp2t"),
    ],
)
def test_sound_and_video_files_are_recognised_and_not_decoded(container, codec, media_type):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=48000)
        frame = av.AudioFrame(format="s16", layout="stereo", samples=4800)
        frame.sample_rate = 48000
        frame.planes[0].update(bytes(frame.planes[0].buffer_size))
        output.mux(stream.encode(frame) + stream.encode())
    assert detect_media_type(file.getvalue()) == media_type
    assert parse(file.getvalue()) == {"inputs": file.getvalue()}


@pytest.mark.parametrize(
    ("body", "label", "task", "inputs"),
    [
        (b"anything", "audio/webm;codecs=opus", "", b"anything"),
        (b"anything", "audio/AMR-WB+", "", b"anything"),
        (b"anything", "video/mp4", "", b"anything"),
        (b"%PDF", "application/pdf", "", b"%PDF"),
        (b"{ not JSON", BINARY, "", b"{ not JSON"),
        (PNG, BINARY, ASR, PNG),
        (b"raw samples", "", "audio-classification", b"raw samples"),
        ("\ufeffBMW é".encode(), "text/plain", "", "BMW é"),
        (b"a,\xe9", "text/csv; charset=ISO-8859-1", "", "a,é"),
        ("\ufeffa,é".encode("utf-16-le"), "text/csv", "", "a,é"),
        ("\ufeffa,é".encode("utf-16-be"), "text/csv; charset=utf-8", "", "a,é"),
        ("\ufeffa,é".encode("utf-32-le"), "text/csv", "", "a,é"),
        ("\ufeffa,é".encode(), "text/csv; charset=ISO-8859-1", "", "a,é"),
        ("5 €,é".encode("cp1252"), "text/csv; charset=windows-1252", "", "5 €,é"),
        (b'{"text": 1}', "text/plain", "", '{"text": 1}'),
        (b'{"inputs": 1}', "text/plain;charset=UTF-8", "", 1),
        (b'{"inputs": 1}', BINARY, ASR, 1),
        *(
            ('\ufeff\n{"inputs": "é"}'.encode(code), "", "", "é")
            for code in ("utf-8", "utf-16-le", "utf-16-be")
        ),
        (b"a=1+%C3%A9&b=&a=2", FORM, "", {"a": ["1 é", "2"], "b": ""}),
    ],
)
def test_a_body_arrives_as_its_label_and_bytes_say(body, label, task, inputs):
    data = parse(body, label, task)
    assert (data, type(data["inputs"])) == ({"inputs": inputs}, type(inputs))


def test_integers_beyond_64_bits_become_floats_as_on_inference_endpoints():
    body = b'{"inputs": [%d, %d, {"a": [%d, %d]}, -0]}' % (2**64 - 1, -(2**63), 2**64, -(2**63) - 1)
    assert repr(parse(body)) == repr(orjson.loads(body))


@pytest.mark.parametrize(
    ("task", "rest", "inputs"),
    [
        (ASR, b', "parameters": {}', b"abc"),
        ("audio-classification", b', "parameters": null', b"abc"),
        (ASR, b"", "YWJj"),
        ("image-classification", b', "parameters": {}', "YWJj"),
    ],
)
def test_base64_is_decoded_only_for_two_tasks_and_with_parameters_in_the_body(task, rest, inputs):
    assert parse(b'{"inputs": "YWJj"%s}' % rest, task=task, top_k="1")["inputs"] == inputs


def test_each_part_of_a_form_keeps_its_bytes():
    tricky = b"\r\n--\r\n\r\n\xff\x00\r\n"
    files = [("é", ("a.bin", tricky)), ("clip", ("a", WAV)), ("clip", ("b.txt", b"")), ("photo", ("c", PNG))]
    fields = parse_form(data={"text": "one\r\ntwo é"}, files=files)
    assert fields.pop("photo").size == (3, 2)
    assert fields == {"text": "one\r\ntwo é", "é": tricky, "clip": [WAV, b""]}


def test_a_preamble_padding_and_a_line_that_only_starts_like_the_boundary_are_allowed():
    body = b"preamble\r\n--b \r\ncontent-disposition: form-data; name=a\r\n\r\n1\r\n--be\r\n--b--\r\nend"
    assert parse(body, 'multipart/form-data; boundary="b"') == {"inputs": {"a": "1\r\n--be"}}


@pytest.mark.parametrize(
    ("body", "label", "task", "reason"),
    [
        (b"words", "", "", "no Content-Type"),
        (b"words", FORM, "", "not NAME=VALUE pairs"),
        (b'{"inputs": "a=b', FORM, "", "not valid JSON"),
        (PNG, "application/json", "", "not valid JSON"),
        (b'{"inputs": NaN}', "", "", "NaN is not a JSON number"),
        (b'{"inputs": %d}' % 10**400, "", "", "too large for a float"),
        (b"a=%FF", FORM, "", "not valid utf-8"),
        ("5 €,é".encode("cp1252"), "text/csv", "", "not valid utf-8.*; charset=windows-1252"),
        *(
            (b"a", f"text/plain; charset={name}", "", "unknown charset")
            for name in ("no", "zlib", "punycode")
        ),
        (b"words", BINARY, "image-to-text", "none of these formats: PNG"),
        (encoded(Image.new("RGB", (1, 1)), "EPS"), "image/png", "", "none of these formats"),
        (PNG[:45], "", "", "cannot be decoded"),
        (b'{"inputs": "/tmp/a.wav", "parameters": {}}', "", ASR, "paths are not read"),
        (b"--b--", "multipart/form-data", "", "names no boundary"),
        (b"--b\r\ncontent-disposition: form-data; name=a\r\n\r\n1", PARTS, "", "closing boundary"),
        (part(b"content-type: text/plain"), PARTS, "", "has no name"),
        (part(b"x: " + b"y" * 9000), PARTS, "", "headers must end"),
        (
            part(b"content-disposition: a; name=a\r\ncontent-transfer-encoding: base64"),
            PARTS,
            "",
            "as they are",
        ),
        (
            part(b"content-disposition: a; name=pic\r\ncontent-type: image/png"),
            PARTS,
            "",
            "In the field 'pic'",
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_body_is_told_why(body, label, task, reason):
    with pytest.raises(HandrailError, match=reason):
        parse(body, label, task)


@pytest.mark.parametrize("text", ["+/8=", "+/\r\n8=\n", "-_8", "data:audio/webm;codecs=opus;base64,+/8="])
def test_base64_audio_is_read_however_it_is_spelled(text):
    assert parse(json.dumps({"inputs": text, "parameters": {}}).encode(), task=ASR)["inputs"] == b"\xfb\xff"


def assert_too_large(reason, **contents):
    with pytest.raises(HandrailError, match=reason) as caught:
        parse_form(**contents)
    assert caught.value.code is ErrorCode.TOO_LARGE


@pytest.mark.parametrize("height", [DEFAULT_LIMITS.max_image_pixels // 8000 + 1, 12_000, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header_alone(height):
    header = b"IHDR" + struct.pack(">II", 8000, height) + PNG[24:29]
    claim = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    assert_too_large(
        "pixels in all; the limit is 64,000,000 ", content=claim, headers={"content-type": "image/png"}
    )


def test_the_images_of_a_form_share_the_limits():
    assert (
        len(parse_form(files=[("a", PNG)] * DEFAULT_LIMITS.max_media_items)["a"])
        == DEFAULT_LIMITS.max_media_items
    )
    assert_too_large("images; the limit is 32 ", files=[("a", PNG)] * (DEFAULT_LIMITS.max_media_items + 1))
    limits = RequestLimits(max_image_pixels=12)
    assert len(parse_form(limits=limits, files=[("a", PNG)] * 2)["a"]) == 2
    assert_too_large("pixels in all; the limit is 12 ", limits=limits, files=[("a", PNG)] * 3)


@pytest.mark.parametrize("kind", ["data", "files"])
def test_a_form_may_reach_the_limit_on_fields_but_not_pass_it(kind):
    fields = {str(number): "x" for number in range(MAX_FIELDS)}
    assert len(parse_form(**{kind: fields})) == MAX_FIELDS
    assert_too_large("1000 fields", **{kind: {**fields, "more": "x"}})


def test_without_pillow_only_images_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert parse_form(files={"a": WAV}) == {"a": WAV}
    with pytest.raises(HandrailError, match="needs Pillow"):
        parse(PNG)
