"""The playground's forms for a handler, for pipelines and for Triton models."""

import base64
import hashlib
import io
import json
import struct
import wave

import numpy
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.playground.models import write_handler, write_pipelines, write_repository
from tests.playground.pages import AWKWARD, MARKUP
from tests.support.clips import make_picture
from tests.support.pipelines import sound
from tests.support.servers import serve

BIG = 2**63 - 1
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="top.ran=1"/>'


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    tables = [f'[[models]]\ntarget = "{write(folder)}"\n' for write in (write_handler, write_repository)]
    (settings := folder / "models.toml").write_text("".join(tables) + write_pipelines(folder))
    with serve(settings, "--max-body-size", "1MiB") as running:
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

    with wave.open(silence := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(8000))
    write_body(tab, {"bytes": encode(silence.getvalue())})
    tab.send()
    expect(tab.answer.locator("audio")).to_have_js_property("duration", 0.5)


def test_a_stream_is_shown_as_it_comes_and_can_be_stopped(tab, tmp_path):
    (gate := tmp_path / "gate").touch()
    tab.open("mirror")
    write_body(tab, {"stream": [MARKUP, "second"], "gate": str(gate)})
    tab.press("Send")
    expect(tab.answer.locator(".text")).to_have_text(MARKUP)
    expect(tab.page.get_by_role("link", name="mirror")).to_contain_text("1 running")
    tab.page.get_by_role("link", name="mirror").press("Escape")  # far from the form
    expect(tab.answer.get_by_role("status")).to_have_text("Stopped")
    gate.unlink()
    write_body(tab, {"stream": ["one ", "two", "fail"]})
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_have_text("KeyError: 'word'")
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
    expect(tab.answer.get_by_role("alert")).to_have_text(f"ValueError: {MARKUP} (HTTP 400)")
    write_body(tab, {"key": "prompt"})
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_have_text("KeyError: 'prompt' (HTTP 400)")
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
    tab.open("words")
    expect(tab.view.get_by_label("Values")).to_be_visible()
    with tab.changing_state(lambda models: [models[0] | {"name": "words"}]):
        expect(tab.view.get_by_label("JSON body")).to_be_visible()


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


def test_a_list_in_a_bytes_field_is_several_values_unless_one_text_is_chosen(tab):
    tab.open("echo")
    text = tensor(tab, "TEXT")
    text.get_by_label("Values").fill('["a","b"]')
    expect(text).to_contain_text("Sent as 2 values")
    tensor(tab, "IDS").get_by_label("Values").fill("[[1], [2]]")
    tab.view.get_by_role("combobox", name="Version").select_option("1")
    tab.page.reload()
    tab.send()
    expect(output(tab, "TEXT_OUT")).to_have_text('[["a"], ["b"]]')
    expect(output(tab, "VERSION")).to_have_text("[[1]]")
    tensor(tab, "IDS").get_by_label("Values").fill("1")
    text.get_by_label("Given as").select_option("One text")
    tab.send()
    assert json.loads(output(tab, "TEXT_OUT").text_content()) == [['["a","b"]']]


def test_a_double_click_sends_once_and_stops_nothing(tab, tmp_path):
    (gate := tmp_path / "gate").touch()
    tab.open("mirror")
    write_body(tab, {"wait": str(gate)})
    send = tab.view.get_by_role("button", name="Send")
    send.dblclick()
    expect(tab.answer).to_contain_text("The model is working")
    gate.unlink()
    expect(tab.answer).to_contain_text("HTTP 200")
    send.dispatch_event("click", {"detail": 2})  # as when the answer comes between the two
    expect(send).to_be_enabled()
    assert tab.urls.count(f"{tab.root}/models/mirror") == 1


@pytest.mark.parametrize("width", [360, 1280])
def test_the_answer_and_the_newest_event_come_into_view(tab, width):
    tab.page.set_viewport_size({"width": width, "height": 500})
    tab.open("echo")
    tensor(tab, "TEXT").get_by_label("Values").fill("long\n" * 20)
    tab.send()
    expect(output(tab, "IDS_OUT")).to_be_in_viewport(ratio=0.99)
    tab.open("mirror")
    write_body(tab, {"stream": [f"line {number}\n" for number in range(60)]})
    tab.send()
    expect(output(tab, "Events").get_by_text("line 59")).to_be_in_viewport(ratio=0.9)


def test_a_handler_that_wants_a_picture_is_pointed_to_and_its_own_is_enlarged_and_saved(tab, tmp_path):
    (file := tmp_path / "cat.png").write_bytes(make_picture((1600, 1200)))
    tab.open("mirror")
    tab.view.get_by_label("JSON body").fill('{"inputs": "@FILE", "parameters": {"grey": true}}')
    tab.pick("Attach a file", file)
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_contain_text("'str' object has no attribute 'convert'")
    tab.excuse("status of 400")
    tab.press("Use the File tab")
    tab.view.get_by_label("Parameters").fill("grey=true")
    tab.page.reload()
    tab.send()
    (small := tab.answer.get_by_role("img")).click()
    assert tab.page.get_by_role("dialog").get_by_role("img").bounding_box()["height"] == 900
    assert small.bounding_box()["width"] > 400
    tab.page.keyboard.press("Escape")
    with tab.page.expect_download() as download:
        tab.answer.get_by_role("link", name="Save as PNG").click()
    assert download.value.suggested_filename == "answer-1.png"
    with Image.open(download.value.path()) as saved:
        assert (saved.format, saved.mode, saved.size) == ("PNG", "L", (1600, 1200))


def test_text_with_line_breaks_is_readable(tab):
    tab.open("mirror")
    write_body(tab, [{"poem": f"{MARKUP}\nsecond"}, "one line"])
    tab.send()
    assert tab.answer.locator(".passage > *").all_inner_texts() == ["inputs[0].poem", f"{MARKUP}\nsecond"]


def test_a_multipart_form_reaches_the_handler_exactly_and_so_do_the_snippets(tab, tmp_path):
    (picture := tmp_path / "cat.png").write_bytes(make_picture((30, 20)))
    (other := tmp_path / '-a "b";c,\\d\n.bin').write_bytes(b"\0\r\n--\xff")
    tab.open("mirror")
    tab.press("Multipart")
    tab.press("Add text")
    tab.page.keyboard.press("ControlOrMeta+a")
    tab.page.keyboard.insert_text("a=b")
    expect(tab.view.get_by_role("region", name="Code")).to_contain_text("no quote, backslash or equals sign")
    tab.view.get_by_label("Name").fill("note")
    tab.view.get_by_role("textbox", name="Text", exact=True).fill(note := f"@{AWKWARD}\n;type=x")
    tab.pick("Add files", [picture, other])
    tab.view.get_by_label("Parameters").fill("top_k=3")
    tab.send()
    expected = {"inputs": [note, [30, 20], other.read_bytes().hex()], "parameters": {"top_k": 3}}
    assert [json.loads(output(tab, "JSON").text_content()), *tab.snippet_answers(tmp_path)] == [expected] * 3
    other.unlink()
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_contain_text(".bin can no longer be read")
    tab.excuse("net::ERR_")
    tab.page.reload()
    tab.send()
    assert json.loads(output(tab, "JSON").text_content()) == expected


def column(tab, number):
    return tab.answer.locator(f"td:nth-child({number})").all_text_contents()


def test_embedding_and_ranking_models_take_lines_and_give_tables(tab, server):
    texts = ["a b", "c c", MARKUP]
    tab.open("embedder")
    tab.view.get_by_label("Texts, one a line").fill("\n\n".join(texts))
    tab.view.get_by_label("Dimensions").fill("8")
    tab.send()
    vectors = numpy.array(server.client.post("/models/embedder", json={"inputs": texts}).json())[:, :8]
    units = vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)
    expect(tab.answer).to_contain_text("3 vectors of 8 dimensions")
    assert column(tab, 1) == texts
    assert list(map(float, column(tab, 2))) == pytest.approx(units @ units[0], abs=1e-3)

    tab.open("ranker")
    tab.view.get_by_label("Query", exact=True).fill("a")
    tab.view.get_by_label("Documents").fill("\n".join(texts))
    tab.send()
    ranked = server.client.post("/models/ranker", json={"inputs": {"query": "a", "texts": texts}}).json()
    assert column(tab, 1) == [texts[one["index"]] for one in ranked]
    assert column(tab, 3) == [f"{one['score']:.3f}" for one in ranked]


def test_speech_models_take_a_recording_or_give_one(tab, tmp_path):
    (file := tmp_path / "tone.wav").write_bytes(sound())
    tab.open("listener")
    tab.pick("Choose a recording", file)
    tab.view.get_by_label("Timestamps").select_option("Words")
    tab.send()
    answer, _ = tab.snippet_answers(tmp_path)
    expect(tab.answer.locator(".text")).to_have_text(answer["text"])
    assert column(tab, 3) == [f"{chunk['timestamp'][1]:.2f}" for chunk in answer["chunks"]] != []
    tab.view.get_by_label("Language", exact=True).first.fill("de")
    tab.press("Send")
    expect(tab.answer.get_by_role("alert")).to_contain_text("Only a multilingual Whisper takes 'language'")
    tab.excuse("status of 400")

    tab.open("speaker")
    tab.view.get_by_label("Text to speak").fill("abba")
    assert "--output answer.bin" in tab.snippet("curl")
    tab.send()
    expect(tab.answer.locator("audio")).to_have_js_property("readyState", 4)
