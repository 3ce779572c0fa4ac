"""The playground's chat, on a tiny checkpoint that sees."""

import base64
import json
import re
from contextlib import contextmanager, suppress

import psutil
import pytest
import transformers
from playwright.sync_api import expect

from tests.playground.pages import AWKWARD, MARKUP
from tests.support.checkpoints import save_adapter, save_tiny_smolvlm, tiny_decoder
from tests.support.clips import make_clip, make_picture
from tests.support.servers import serve, wait_until, write_files

SETTINGS = """
    [[models]]
    target = "./tiny"
    lora = { pirate = "./pirate" }

    [[models]]
    target = "./base"
"""
GIVE_FILE = """(element, [type, name, mediaType, base64]) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (one) => one.charCodeAt(0));
    transfer.items.add(new File([bytes], name, { type: mediaType }));
    const init = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
    element.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, init));
}"""
KEEP_BODY = """() => {
    const plain = fetch;
    window.fetch = (url, init) => ((window.body = init.body ?? window.body), plain(url, init));
}"""
FILL_STORAGE = """(free) => {
    sessionStorage.clear();
    sessionStorage.spare = "x".repeat(free);
    for (let size = 2 ** 22; size >= 1; size /= 2) {
        try {
            sessionStorage[size] = "x".repeat(size);
        } catch {}
    }
    delete sessionStorage.spare;
}"""
HIDDEN_BELOW = """async (log) => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    return log.scrollHeight - log.scrollTop - log.clientHeight;
}"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny = save_tiny_smolvlm(folder / "tiny")
    save_adapter(transformers.AutoModelForImageTextToText.from_pretrained(tiny), folder / "pirate")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = None
    for part in (tokenizer, tiny_decoder("bloom", vocab_size=len(tokenizer))):
        part.save_pretrained(folder / "base")
    with serve(write_files(folder, {"models.toml": SETTINGS}) / "models.toml") as running:
        yield running


@pytest.fixture
def chat(tab):
    tab.open("tiny")
    tab.view.get_by_label("Max tokens").fill("6")
    return tab


def give(tab, event, name, media_type, content):
    arguments = [event, name, media_type, base64.b64encode(content).decode()]
    tab.view.get_by_label("Message").evaluate(GIVE_FILE, arguments)


def ask(tab, text):
    """The text of the reply."""
    replies = tab.view.get_by_role("article", name="Model")
    tab.view.get_by_label("Message").fill(text)
    reply = replies.nth(replies.count())
    tab.page.keyboard.press("Enter")
    expect(reply).to_contain_text("Reached the token limit")
    return reply.locator("> .text").text_content()


def sent_by(tab, action):
    """The body of the chat that it sends."""
    # Chromium does not report a body that is a Blob.
    tab.page.evaluate(KEEP_BODY)
    action()
    return json.loads(tab.page.evaluate("body.text()"))


@contextmanager
def suspended(processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # a decoder is ended with its request
                process.resume()


def answer_to(server, model, messages):
    body = {"model": model, "messages": messages, "max_tokens": 6}
    return server.client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


def test_a_chat_has_history_an_adapter_and_timings(chat, server):
    messages = [{"role": "user", "content": MARKUP}]
    first = ask(chat, MARKUP)
    assert first == answer_to(server, "tiny", messages)
    expect(chat.view.get_by_role("article", name="You")).to_have_text(MARKUP)
    expect(chat.view.locator(".figures")).to_have_text(re.compile(r"s to first token[\d.]+ tokens/s.* 6 out"))

    chat.view.get_by_label("Adapter").select_option("pirate")
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "And?"}]
    assert ask(chat, "And?") == answer_to(server, "pirate", messages) != answer_to(server, "tiny", messages)

    chat.press("New chat")
    assert ask(chat, "And?") == answer_to(server, "pirate", messages[-1:])


def test_files_are_picked_dropped_and_pasted_and_the_snippets_repeat_the_request(chat, tmp_path):
    picture = tmp_path / "it's $(a) cat.png"
    files = {picture.name: make_picture(), "image.png": make_picture((40, 40)), "walk.mp4": make_clip(20)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    chat.pick("Attach", picture)
    give(chat, "paste", "image.png", "image/png", files["image.png"])
    give(chat, "drop", "walk.mp4", "video/mp4", files["walk.mp4"])
    give(chat, "drop", "notes.txt", "text/plain", b"notes")
    expect(chat.view.get_by_role("alert")).to_have_text("notes.txt is neither an image nor a clip.")
    reply = ask(chat, AWKWARD)

    assert chat.snippet("curl").count('"detail": "low"') == 2  # as the server has only a CPU
    from_curl, from_python = (output.decode() for output in chat.run_snippets(tmp_path))
    assert from_python == f"{reply}\n"
    chunks = [json.loads(line[6:]) for line in from_curl.split("\n") if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks[:-1]) == reply
    expect(chat.view.locator(".figures")).to_contain_text(f"{chunks[-1]['usage']['prompt_tokens']} tokens in")


def test_it_says_what_it_waits_for_and_a_stopped_question_joins_the_draft(chat, server):
    message, log = chat.view.get_by_label("Message"), chat.view.get_by_role("log")
    give(chat, "drop", "first.mp4", "video/mp4", make_clip(4))
    ask(chat, "This starts a decoder.")
    chat.press("New chat")
    give(chat, "drop", "walk.mp4", "video/mp4", make_clip(5))
    message.fill("What is it?")
    with suspended([decoder for worker in server.workers() for decoder in worker.children(recursive=True)]):
        chat.press("Send")
        expect(chat.view.get_by_role("status")).to_have_text("Reading the clip's frames")
        expect(chat.page.get_by_role("link", name="tiny")).to_have_text(re.compile("1 running$"))
        message.fill("And then?")
        chat.view.get_by_label("Seed").press("Escape")
        expect(chat.view.locator(".figures")).to_have_text("Stopped")
        wait_until(lambda: "inf_batch_current_size 0.0" in server.client.get("/metrics").text)
    expect(log.get_by_role("article", name="You")).to_have_count(0)
    expect(message).to_have_value(text := "What is it?\n\nAnd then?")

    def send():
        message.press("Enter")
        expect(log).to_contain_text("Reached the token limit")

    (turn,) = sent_by(chat, send)["messages"]
    assert [part.get("text", part["type"]) for part in turn["content"]] == [text, "video_url"]
    expect(log.locator("> *")).to_have_text([f"walk.mp4{text}", re.compile("6 out")])


def test_a_click_on_stop_as_the_reply_ends_sends_nothing(chat, server):
    message = chat.view.get_by_label("Message")
    message.fill("Go")
    with suspended(server.workers()):
        chat.view.get_by_role("button", name="Send").dblclick()
        message.fill("A draft")
        chat.view.get_by_role("button", name="Stop").hover()
    expect(chat.view.locator(".figures")).to_contain_text("Reached the token limit")
    chat.page.mouse.down()
    chat.page.mouse.up()
    expect(message).to_have_value("A draft")
    expect(chat.view.get_by_role("article")).to_have_count(2)


def test_a_question_to_a_loading_model_gets_its_defaults_and_keeps_the_users_values(tab):
    def load_on_demand(models):
        is_asked = f"{tab.root}/models/tiny/tokenize" in tab.urls
        return models if is_asked else [one | {"state": "idle", "details": {}} for one in models]

    with tab.changing_state(load_on_demand):
        tab.open("tiny")
        tab.view.get_by_label("Max tokens").fill("6")
        tab.view.get_by_label("Max frames").fill("2")
        give(tab, "drop", "cat.png", "image/png", make_picture())
        give(tab, "drop", "walk.mp4", "video/mp4", make_clip(6))
        picture, _, clip = sent_by(tab, lambda: ask(tab, "Go"))["messages"][0]["content"]
    assert (picture["image_url"]["detail"], clip["video_url"]["max_frames"]) == ("low", 2)
    expect(tab.view.get_by_label("Max frames")).to_have_value("2")


@pytest.mark.parametrize(
    ("name", "media_type", "content"),
    [("cut.png", "image/png", make_picture()[:-40]), ("noise.mp4", "video/mp4", bytes(range(256)))],
    ids=["picture", "clip"],
)
def test_the_file_that_cannot_be_read_is_named(chat, name, media_type, content):
    give(chat, "drop", "cat.png", "image/png", make_picture())
    give(chat, "drop", name, media_type, content)
    give(chat, "drop", "dog.png", "image/png", make_picture((40, 40)))
    chat.press("Send")
    expect(chat.view.get_by_role("alert")).to_contain_text(f"cannot read {name}.")
    chat.excuse("status of 400")


def test_a_chat_outlasts_a_reload_and_its_model(chat):
    message, turns = chat.view.get_by_label("Message"), chat.view.get_by_role("article")
    give(chat, "drop", "cat.png", "image/png", make_picture())
    give(chat, "drop", "large.png", "image/png", make_picture((40, 40)) + bytes(2**20))
    (turn,) = sent_by(chat, lambda: ask(chat, MARKUP))["messages"]
    reply = turns.last.locator("> .text").text_content()
    message.fill("A draft")
    with chat.changing_state(lambda models: models[1:]):
        expect(chat.page.get_by_text("No model of this name is loaded.")).to_be_visible()
        chat.page.reload()
        expect(message).to_have_value("A draft")
    expect(turns.first).to_contain_text(f"large.png. The model no longer gets it.{MARKUP}")
    expect(chat.page.get_by_role("link", name="tiny")).to_be_visible()
    body = sent_by(chat, lambda: ask(chat, "And?"))
    del turn["content"][1]
    assert [one["content"] for one in body["messages"]] == [turn["content"], reply, "And?"]
    assert body["max_tokens"] == 6


def test_a_storage_that_is_short_of_room_keeps_the_newest_text_and_a_full_one_breaks_nothing(chat):
    body = f"data: {json.dumps({'choices': [{'delta': {'content': 'w' * 3000}, 'finish_reason': 'length'}]})}"
    message, log = chat.view.get_by_label("Message"), chat.view.get_by_role("log")
    chat.page.route("**/completions", lambda route: route.fulfill(body=f"{body}\n\ndata: [DONE]\n"), times=2)
    for text in ("Older", "Newer"):
        ask(chat, text)
    message.fill("A draft")
    chat.page.evaluate(FILL_STORAGE, 6000)
    chat.page.reload()
    expect(log.locator("> *")).to_contain_text(["Earlier turns were not kept", "Newer", "www"])
    expect(log).not_to_contain_text("Older")
    expect(message).to_have_value("A draft")
    chat.page.evaluate(FILL_STORAGE, 0)
    chat.page.reload()
    expect(message).to_have_value("")
    expect(log).to_be_empty()


def test_a_refusal_is_shown_in_the_servers_words(chat):
    chat.view.get_by_label("Message").fill("word " * 600)
    chat.press("Send")
    expect(chat.view.get_by_role("alert")).to_contain_text(re.compile(r"512.*\(HTTP 4\d\d\)"))
    chat.excuse("status of 400")


def test_the_opening_of_a_stream_is_no_token_and_a_later_error_is_shown(chat):
    def fail_after_opening(route):
        opening = route.fetch().text().partition("\n")[0]
        route.fulfill(body=f'{opening}\n\ndata: {{"error": {{"message": "It died."}}}}\n\n')

    chat.page.route("**/v1/chat/completions", fail_after_opening, times=1)
    chat.view.get_by_label("Message").fill("Go")
    chat.page.keyboard.press("Enter")
    expect(chat.view.get_by_role("article", name="Model")).to_have_text("It died.", use_inner_text=True)


def test_a_question_comes_back_if_thinking_took_every_token(chat):
    choice = {"delta": {"reasoning_content": MARKUP}, "finish_reason": "length"}
    body = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
    chat.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body), times=1)
    message = chat.view.get_by_label("Message")
    message.fill("Go")
    for composing in ({"isComposing": True}, {"keyCode": 229}):  # the second is Safari's
        message.dispatch_event("keydown", {"key": "Enter", **composing})
    assert chat.view.get_by_role("article").count() == 0
    assert ask(chat, "Why?") == ""
    expect(chat.view.locator(".thinking .text")).to_have_text(MARKUP)
    expect(message).to_have_value("Why?")


def test_markup_in_a_reply_stays_text(chat):
    """The tiny model writes nothing chosen, so a grammar is added to the request on its way."""

    def constrain(route):
        forced = {
            "max_tokens": 200,
            "response_format": {"type": "regex", "value": MARKUP.replace(".", r"\.")},
        }
        messages = [{"role": "user", "content": "Go"}]
        route.continue_(post_data={"messages": messages, "stream": True, **forced})

    chat.page.route("**/v1/chat/completions", constrain, times=1)
    chat.view.get_by_label("Message").fill("Go")
    chat.press("Send")
    expect(chat.view.locator(".reply > .text")).to_have_text(MARKUP)
    expect(chat.view.locator(".reply > .text *")).to_have_count(0)


def test_a_model_on_transformers_with_no_template_continues_text_and_takes_no_files(tab, server, tmp_path):
    tab.open("base")
    expect(tab.page.locator("#facts")).to_contain_text(re.compile("transformers, as.*readstextdevice"))
    tab.view.get_by_label("Max tokens").fill("6")
    give(tab, "drop", "cat.png", "image/png", make_picture())
    expect(tab.view.get_by_role("alert")).to_have_text("This model reads only text, and not cat.png.")
    expected = server.client.post(
        "/v1/completions", json={"model": "base", "prompt": "Once", "max_tokens": 6}
    )
    assert ask(tab, "Once") == (text := expected.json()["choices"][0]["text"])
    assert tab.run_snippets(tmp_path)[1].decode() == f"{text}\n"


def test_the_chat_fits_a_narrow_screen_and_keeps_its_end_in_view(chat):
    chat.page.set_viewport_size({"width": 360, "height": 640})
    give(chat, "drop", f"{'long' * 30}.png", "image/png", make_picture((900, 200)))
    ask(chat, "w" * 100)
    assert chat.page.evaluate("document.documentElement.scrollWidth") == 360
    assert chat.view.get_by_role("log").evaluate("log => log.scrollWidth === log.clientWidth")
    log = chat.view.get_by_role("log")
    for width in (360, 1280, 320):
        chat.page.set_viewport_size({"width": width, "height": 640})
        assert log.evaluate(HIDDEN_BELOW) < 2
    log.evaluate("log => log.scrollTo(0, 0)")
    hidden = log.evaluate(HIDDEN_BELOW)
    chat.view.get_by_label("Message").fill("A taller composer\n" * 4)
    assert log.evaluate(HIDDEN_BELOW) > hidden > 100  # the reader's place is kept
