"""The playground's forms for a handler and for Triton models."""

import base64
import hashlib
import io
import json
import struct
import wave

import pytest
from playwright.sync_api import expect

from tests.playground.models import write_handler, write_repository
from tests.playground.pages import AWKWARD, MARKUP
from tests.support.clips import make_picture
from tests.support.servers import serve

BIG = 2**63 - 1
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="top.ran=1"/>'


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    with serve(write_handler(folder), write_repository(folder), "--max-body-size", "1MiB") as running:
        yield running


def encode(content):
    return base64.b64encode(content).decode()


def write_body(tab, inputs):
    tab.view.get_by_label("JSON body").fill(json.dumps({"inputs": inputs}))


def widths_of_pictures(tab):
    return tab.answer.locator("img").evaluate_all(
        "images => Promise.all(images.map((image) => image.decode().then(() => image.naturalWidth)))"
    )


def tensor(tab, name):
    return tab.view.get_by_role("group", name=f"{name} ")


def output(tab, name):
    return tab.answer.get_by_label(name, exact=True)


def test_json_and_an_attached_file_reach_the_handler_exactly_and_so_do_the_snippets(tab, tmp_path):
    (file := tmp_path / "-a 'b'\x7f\n$(c).bin").write_bytes(content := bytes(range(256)) * 40)
    inputs = {"text": AWKWARD + MARKUP, "big": BIG, "one": 1.0, "rest": [None, True], "file": "@FILE"}
    tab.open("mirror")
    write_body(tab, inputs)
    tab.pick("Attach a file", file)
    tab.send()
    expected = {"inputs": inputs | {"file": encode(content)}}
    answers = [json.loads(output(tab, "JSON").text_content()), *tab.snippet_answers(tmp_path)]
    assert list(map(repr, answers)) == [repr(expected)] * 3
    assert encode(content)[:40] not in tab.snippet("curl") + tab.snippet("Python")

    editor = tab.view.get_by_label("JSON body")
    for language in ("curl", "Python"):
        snippet = tab.snippet(language)
        tab.view.get_by_role("button", name="Cop").click()
        expect(tab.view.get_by_role("button", name="Copied")).to_be_focused()
        body = editor.input_value()
        editor.fill("")
        tab.page.keyboard.press("ControlOrMeta+v")
        expect(editor).to_have_value(snippet)
        editor.fill(body)
        tab.page.evaluate("delete Navigator.prototype.clipboard")  # as on plain HTTP beyond loopback


def test_a_file_is_the_whole_body(tab, tmp_path):
    (file := tmp_path / "-it's\x1b.dat").write_bytes(b"\0\1\r\n\xff")
    tab.open("mirror")
    tab.press("File")
    tab.pick("Choose a file", file)
    tab.view.get_by_label("Parameters").fill("top_k=3&note=a [b]")
    tab.send()
    expected = {
        "inputs": hashlib.sha256(file.read_bytes()).hexdigest(),
        "parameters": {"top_k": 3, "note": "a [b]"},
    }
    assert [json.loads(output(tab, "JSON").text_content()), *tab.snippet_answers(tmp_path)] == [expected] * 3

    file.write_bytes(bytes(2**21))
    tab.pick("Choose a file", file)
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_contain_text("has 2 MiB, and the server takes 1 MiB")


def test_only_raster_pictures_and_sound_are_shown(tab, tmp_path):
    png, jpeg = make_picture((30, 20)), make_picture((50, 20), file_format="JPEG")
    disguised = [f"data:image/{name};base64,{encode(SVG)}" for name in ("svg+xml", "png")]
    tab.open("mirror")
    write_body(
        tab, [encode(png), f"data:text/html;base64,{encode(jpeg)}", *disguised, "http://127.0.0.1:9/a.png"]
    )
    tab.send()
    assert widths_of_pictures(tab) == [30, 50]
    for content, widths in ((SVG, []), (png, [30])):
        write_body(tab, {"bytes": encode(content)})
        tab.send()
        assert widths_of_pictures(tab) == widths
    assert tab.run_snippets(tmp_path) == [png, png]

    with wave.open(sound := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(8000))
    write_body(tab, {"bytes": encode(sound.getvalue())})
    tab.send()
    expect(tab.answer.locator("audio")).to_have_js_property("duration", 0.5)


def test_a_stream_is_shown_as_it_comes_and_can_be_stopped(tab, tmp_path):
    (gate := tmp_path / "gate").touch()
    tab.open("mirror")
    write_body(tab, {"stream": [MARKUP, "second"], "gate": str(gate)})
    tab.press("Send")
    expect(tab.answer.locator(".text")).to_have_text(MARKUP)
    expect(tab.page.get_by_role("link", name="mirror")).to_contain_text("1 running")
    tab.press("Stop")
    expect(tab.answer.get_by_role("status")).to_have_text("Stopped")
    gate.unlink()
    write_body(tab, {"stream": ["one ", "two", "fail"]})
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_have_text("out of words")
    expect(tab.answer.locator(".text")).to_have_text("one two")


def test_errors_give_their_cause(tab):
    tab.open("gone%")
    expect(tab.page.get_by_role("status")).to_have_text("No model of this name is loaded.")
    tab.page.get_by_role("link", name="mirror").click()
    tab.view.get_by_label("JSON body").fill('{\n  "inputs": [1,]\n}')
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_contain_text("expected a value at line 2, column 16")
    write_body(tab, {"raise": MARKUP})
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_have_text(f"{MARKUP} (HTTP 400)")
    tab.excuse("status of 400")


def test_a_triton_form_follows_the_config(tab, tmp_path):
    tab.open("echo")
    tab.send()  # as it first stands
    expect(output(tab, "VERSION")).to_have_text("[[2]]")
    expect(output(tab, "SCALE_OUT")).to_have_count(0)

    tab.view.get_by_role("combobox", name="Version").select_option("1")
    tensor(tab, "IDS").get_by_label("Values").fill(f"[[{BIG}], [-{BIG}]]")
    tensor(tab, "TEXT").get_by_label("Values").fill(AWKWARD)
    tensor(tab, "TEXT").get_by_label("Shape").fill("2, 1")
    tensor(tab, "SCALE").get_by_role("checkbox").check()
    tensor(tab, "SCALE").get_by_label("Values").fill("[0.5, Infinity, 2]")
    expect(tab.view.get_by_role("region", name="Code")).to_contain_text(
        "SCALE: The shape [2, 2] needs 4 values"
    )
    tensor(tab, "SCALE").get_by_label("Values").fill("[0.5, Infinity, 2, 3]")
    tab.send()
    expected = {
        "IDS_OUT": [[BIG], [-BIG]],
        "TEXT_OUT": [[AWKWARD], [AWKWARD]],
        "SCALE_OUT": [[0.5, float("inf")], [2, 3]],
        "VERSION": [[1]],
    }
    assert {name: json.loads(output(tab, name).text_content()) for name in expected} == expected
    flat = {name: [value for row in rows for value in row] for name, rows in expected.items()}
    for answer in tab.snippet_answers(tmp_path):
        assert {one["name"]: one["data"] for one in answer["outputs"]} == flat


def test_half_floats_and_files_travel_as_binary_tensors(tab, tmp_path):
    (file := tmp_path / "cat.png").write_bytes(png := make_picture((30, 20)))
    tab.open("binary")
    tensor(tab, "HALF").get_by_label("Values").fill("[1.5, -0.25]")
    tensor(tab, "BRAIN").get_by_label("Values").fill("[-3, 1.01171875]")  # a tie, which goes to even
    tensor(tab, "FILE").get_by_label("Given as").select_option("file")
    tab.pick("Choose a file", file)
    tab.view.get_by_label("Receive BYTES outputs as binary").check()
    tab.send()
    expect(output(tab, "HALF_OUT")).to_have_text("[[1.5, -0.25]]")
    expect(output(tab, "BRAIN_OUT")).to_have_text("[[-3, 1.015625]]")
    assert widths_of_pictures(tab) == [30]
    for answer in tab.run_snippets(tmp_path):
        assert struct.pack("<2e", 1.5, -0.25) in answer
        assert png in answer


def test_a_decoupled_model_streams(tab):
    tab.open("words")
    tab.view.get_by_label("Values").fill("one two " * 101)
    tab.send()
    expect(tab.answer.locator(".text")).to_have_text("one|two|" * 101)
    expect(tab.answer).to_contain_text("202 events; the last 200 are shown")
    expect(output(tab, "Events").locator("> div")).to_have_count(200)


def test_a_name_that_passes_to_another_kind_of_model_gets_its_form(tab):
    def rename(route):
        route.fulfill(body=route.fetch().text().replace('"words"', '"old"').replace('"mirror"', '"words"'))

    tab.open("words")
    expect(tab.view.get_by_label("Values")).to_be_visible()
    tab.page.route("**/ui/state", rename)
    try:
        expect(tab.view.get_by_label("JSON body")).to_be_visible()
    finally:
        tab.page.unroute_all(behavior="wait")


def test_a_sequence_goes_on_until_it_is_ended(tab):
    tab.open("total")
    for total, ends in ((1, False), (2, True), (1, True)):
        tab.view.get_by_label("End", exact=True).set_checked(ends)
        tab.send()
        expect(output(tab, "TOTAL")).to_have_text(f"[{total}]")


def test_the_keyboard_is_enough_on_a_narrow_dark_screen(tab):
    page = tab.page
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    tab.open()
    tab.tab_to(link := page.get_by_role("link", name="echo"))
    expect(link).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    tab.tab_to(tensor(tab, "TEXT").get_by_label("Values"))
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.insert_text("w" * 90)
    page.keyboard.press("Control+Enter")
    expect(output(tab, "TEXT_OUT")).to_contain_text("w" * 90)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 20, 19)")
    unlabelled = "all => all.filter((one) => !one.labels.length && !one.ariaLabel).length"
    assert page.locator(":is(input, select, textarea):visible").evaluate_all(unlabelled) == 0
