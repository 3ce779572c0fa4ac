"""Checkpoints through `handrail.load`, and the examples on its page of the manual."""

import base64
import doctest
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from PIL import Image

import handrail
from tests.support.checkpoints import process_chat, save_adapter, save_tiny_smolvlm
from tests.support.clips import make_clip, make_picture

SHORT = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    save_tiny_smolvlm(folder / "tiny")
    (folder / "picture.png").write_bytes(make_picture())
    (folder / "clip.mp4").write_bytes(make_clip(20))
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """What transformers and PEFT answer about the picture, by adapter. This also saves the adapter."""
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder / "tiny")
    processor = transformers.AutoProcessor.from_pretrained(folder / "tiny")
    with Image.open(folder / "picture.png") as picture:
        inputs = process_chat(
            processor, [{"type": "image", "image": picture}, {"type": "text", "text": "Hi"}]
        )

    def answer(model):
        tokens = model.generate(**inputs, **SHORT, do_sample=False)
        return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    tuned = save_adapter(base, folder / "tuned", target_modules=".*text_model.*(q|v|down)_proj")
    return {None: answer(base), "tuned": answer(tuned)}


@pytest.fixture(scope="module")
def model(folder, expected):
    with handrail.load(folder / "tiny", weights="exact", lora={"tuned": folder / "tuned"}) as model:
        yield model


def test_threads_get_the_answers_of_transformers_with_and_without_an_adapter(model, folder, expected):
    def ask(adapter):
        return model("Hi", images=[folder / "picture.png"], adapter=adapter, **SHORT).strip()

    adapters = [None, "tuned"] * 2
    assert expected[None] != expected["tuned"]
    with ThreadPoolExecutor(len(adapters)) as pool:
        assert list(pool.map(ask, adapters)) == [expected[adapter].strip() for adapter in adapters]


def test_every_form_of_an_image_gives_one_answer(model, folder, expected):
    path, data = folder / "picture.png", make_picture()
    url, picture = f"data:image/png;base64,{base64.b64encode(data).decode()}", Image.open(io.BytesIO(data))
    answers = {model("Hi", images=source, **SHORT) for source in (str(path), data, url, picture)}
    for source in (path, data, url, picture):
        content = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "Hi"}]
        answers.add(model([{"role": "user", "content": content}], **SHORT))
    answers.add("".join(model.stream([{"role": "user", "content": "Hi"}], images=path, **SHORT)))
    assert [answer.strip() for answer in answers] == [expected[None].strip()]


def test_the_assistants_message_is_continued_and_the_image_joins_the_question(model, folder):
    processor = transformers.AutoProcessor.from_pretrained(folder / "tiny")
    question = [
        {"type": "image", "image": Image.open(io.BytesIO(make_picture()))},
        {"type": "text", "text": "Hi"},
    ]
    chat = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "It is"}]},
    ]
    inputs = processor.apply_chat_template(
        chat, continue_final_message=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder / "tiny")
    tokens = base.generate(**inputs, **SHORT, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()

    def ask(**options):
        return model([{"role": "user", "content": "Hi"}, chat[1]], images=make_picture(), **SHORT, **options)

    assert ask() == processor.decode(tokens, skip_special_tokens=True) != ask(continue_final_message=False)
    before = tokens[: tokens.index(tokens[-1])]
    assert ask(stop_token_ids=tokens[-1:]) == processor.decode(before, skip_special_tokens=True)


def test_a_video_reaches_the_model(model, folder):
    clip = (folder / "clip.mp4").read_bytes()
    content = [{"type": "text", "text": "Hi"}, {"type": "video_url", "video_url": {"url": clip}}]
    answer = model("Hi", videos=folder / "clip.mp4", **SHORT)
    assert answer == model([{"role": "user", "content": content}], **SHORT) != model("Hi", **SHORT)


def test_a_batch_of_files_or_lines_gets_the_answers_of_single_calls(model, folder, expected, tmp_path):
    files = {"a": make_picture(), "b.mp4": make_clip(20), "c.ts": b"let x\n", "d.png": b"\xff", "e": b"\0"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    results = model.batch(tmp_path, prompt="Hi", **SHORT)
    picture, clip, text, broken, unknown = sorted(results, key=lambda result: result["source"])
    assert picture["answer"].strip() == expected[None].strip()
    assert clip["answer"] == model("Hi", videos=folder / "clip.mp4", **SHORT)
    assert text["answer"] == model("let x\n\nHi", **SHORT)
    assert ("image" in broken["error"], "not a picture, a clip or text" in unknown["error"]) == (True, True)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    bodies = [
        chat,
        {"inputs": chat["messages"], "parameters": SHORT},
        chat | {"stream": True},
        chat | {"model": "absent"},
    ]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    openai, plain, streamed, wrong = sorted(model.batch(file), key=lambda result: result["source"])
    assert openai["answer"]["choices"][0]["message"]["content"] == model("Hi", **SHORT)
    assert plain["answer"]["generated_text"].strip() == model("Hi", **SHORT).strip()
    assert ("no stream" in streamed["error"], "named 'absent'" in wrong["error"]) == (True, True)
    for options, cause in (({}, "Give a prompt"), ({"prompt": "Hi", "temprature": 1}, "did you mean")):
        with pytest.raises(handrail.Error, match=cause):
            next(model.batch(tmp_path, **options))


def test_sampling_follows_the_seed(model):
    first, again, other = (model("Hi", temperature=2, seed=seed, max_tokens=8) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"inputs": "Hi"}, {}, "takes a prompt or a list of messages, not dict"),
        ([{"role": "king", "content": "Hi"}], {}, "king"),
        ([], {}, "no messages"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("Hi", {"max_new_tokens": 1, "max_tokens": 2}, "disagree"),
        ("Hi", {"image": "a.png"}, "no option 'image'; did you mean 'images'"),
        ("Hi", {"n": 2}, "no option 'n'; it has: adapter"),
        ("Hi", {"adapter": "other"}, "no adapter 'other'; it has: tuned"),
        ("Hi", {"images": "absent.png"}, "Cannot read 'absent.png': No such file"),
        ("Hi", {"videos": [3]}, "Each of the videos is a path, a URL or bytes, not int"),
        ("Hi", {"images": b"no picture"}, "image"),
        ([{"role": "user", "content": "Hi"}], {"chat": False}, "chat=False continues a string"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(model, inputs, options, message):
    with pytest.raises(handrail.Error, match=message):
        model(inputs, **options)


def test_the_examples_print_what_the_page_shows(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/python.md").read_text(encoding="utf-8")
    sessions = "\n".join(re.findall(r"```pycon\n(.*?)```", page, re.DOTALL))
    examples = doctest.DocTestParser().get_doctest(sessions, {}, "python.md", None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(examples)
    assert (outcome.failed, outcome.attempted) == (0, page.count("\n>>> "))
