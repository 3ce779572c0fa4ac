"""Awkward pictures and clips, and the caches, through a real server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers
from PIL import Image, ImageOps

from tests.support.checkpoints import greedy_reference, process_chat, save_tiny_llava, save_tiny_smolvlm
from tests.support.clips import draw_frame, make_clip, make_picture
from tests.support.processors import save_tiny_seeing
from tests.support.servers import serve

LOSSLESS = {"codec": "libx264", "pixel_format": "yuv444p", "codec_options": {"qp": "0"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_tiny_seeing(root / "qwen", "qwen3_vl")
    return {
        "smol": save_tiny_smolvlm(root / "smol"),
        "llava": save_tiny_llava(root / "llava"),
        "qwen": root / "qwen",
    }


@pytest.fixture(scope="module")
def server(folders):
    with serve(*folders.values(), "--weights", "exact") as server:
        yield server


def encode(file):
    return base64.b64encode(file).decode()


def image(file, **options):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encode(file)}", **options}}


def video(file, **options):
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encode(file)}", **options}}


def post(server, *parts, model="smol", **options):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 6}
    return server.client.post("/v1/chat/completions", json=body | {"logprobs": True} | options)


def ask(server, *parts, **options):
    """The prompt's length, and each token with its log-probability: these differ if any pixel does."""
    reply = post(server, *parts, **options)
    assert reply.status_code == 200, reply.text
    tokens = reply.json()["choices"][0]["logprobs"]["content"]
    return reply.json()["usage"]["prompt_tokens"], [(token["token"], token["logprob"]) for token in tokens]


def echo(server, clip, **options):
    """The prompt as the model reads it."""
    content = [{"type": "video", "data": encode(clip), **options}]
    parameters = {"max_new_tokens": 1, "return_full_text": True}
    body = {"inputs": [{"role": "user", "content": content}], "parameters": parameters}
    return server.client.post("/", json=body).raise_for_status().json()["generated_text"]


def save(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def test_a_transparent_picture_is_seen_over_white(server):
    clear, white, black = (Image.new("RGBA", (70, 40), colour) for colour in (0, "white", "black"))
    for picture in (clear, white):
        picture.paste("black", (20, 10, 50, 30))
    seen, meant, dropped = (ask(server, image(save(one)), model="llava") for one in (clear, white, black))
    assert seen == meant != dropped


@pytest.mark.parametrize("model", ["smol", "llava"])
@pytest.mark.parametrize(
    ("mode", "file_format"), [("CMYK", "JPEG"), ("I;16", "PNG"), ("P", "GIF"), ("RGBA", "WEBP")]
)
def test_a_turned_picture_of_any_mode_is_seen_upright_in_rgb(server, model, mode, file_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    source = draw_frame(0, (70, 40))
    stored = Image.fromarray(np.asarray(source.convert("L")) * np.uint16(257)) if mode == "I;16" else source
    file = save(stored.convert(mode), file_format, exif=exif)
    meant = save(source.convert("L"), exif=exif) if mode == "I;16" else file
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(meant))).convert("RGB")
    assert upright.size == ((70, 40) if file_format == "GIF" else (40, 70))  # a GIF has no EXIF
    assert ask(server, image(file), model=model) == ask(server, image(save(upright)), model=model)
    assert ask(server, image(file), model=model) != ask(server, image(save(upright.rotate(180))), model=model)


@pytest.mark.parametrize("model", ["smol", "llava"])
def test_a_picture_of_one_pixel_is_answered_and_low_detail_is_one_tile(server, model):
    sizes = [(1, 1), (300, 200), (40, 90)]
    [low] = {ask(server, image(make_picture(size), detail="low"), model=model)[0] for size in sizes}
    assert all(ask(server, image(make_picture(size)), model=model)[0] > low for size in sizes)


def test_text_pictures_and_clips_in_one_batch_answer_as_they_do_alone(server):
    one, two = image(make_picture((90, 60))), image(make_picture((30, 80)))
    good = [("Hello",), (one, "What?"), (one, two, "Which?"), ("What?", video(make_clip(4, fps=1)))]
    with ThreadPoolExecutor(5) as pool:
        bad = pool.submit(post, server, one, "<image><image>")
        together = list(pool.map(lambda parts: ask(server, *parts, cache_salt="together"), good))
    assert together == [ask(server, *parts, cache_salt="alone") for parts in good]
    assert (bad.result().status_code, "placeholders" in bad.result().text) == (400, True)


@pytest.mark.parametrize(("frames", "words"), [(1, "one frames"), (9, "nine frames")])
def test_a_short_clip_gives_the_frames_that_it_has(server, frames, words):
    assert words in echo(server, make_clip(frames, fps=1), fps=30)


def test_a_rate_and_a_cap_together_give_at_most_the_cap_with_true_timestamps(server):
    clip = make_clip(41, fps=4)
    assert echo(server, clip, fps=2).count("Frame from") == 20
    assert echo(server, clip, fps=0.2, max_frames=3).count("Frame from") == 2
    lines = [line for line in echo(server, clip, fps=4, max_frames=3).splitlines() if "Frame from" in line]
    assert [line.split()[2][:5] for line in lines] == ["00:00", "00:05", "00:10"]


def test_more_frames_than_the_context_holds_are_refused_before_decoding(server):
    refusal = post(server, video(make_clip(200, fps=1), max_frames=200))
    assert (refusal.status_code, "a lower max_frames" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    "oddity",
    [
        {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
        {"container": "mov"},
        {"container": "matroska", "container_options": {"live": "1"}},  # no duration and no index
    ],
    ids=str,
)
def test_a_clip_is_the_same_in_any_wrapping(server, oddity):
    clean = make_clip(20, fps=5, **LOSSLESS)
    assert clean.index(b"moov") > clean.index(b"mdat"), "its index is at the end"
    assert ask(server, video(make_clip(20, fps=5, **LOSSLESS, **oddity))) == ask(server, video(clean))


def test_a_phones_turned_and_uneven_clip_and_a_live_webm_are_worded_as_a_clean_one(server):
    clean = make_clip(4, fps=1)
    odd = [
        make_clip(4, fps=1, rotation=90),
        make_clip(4, fps=4, ticks=[0, 3, 11, 15], codec_options={"bf": "0"}),
        make_clip(4, fps=1, container="webm", codec="libvpx-vp9", container_options={"live": "1"}),
    ]
    assert len({echo(server, clip).rpartition("Assistant:")[0] for clip in [clean, *odd]}) == 1
    assert ask(server, video(odd[0])) != ask(server, video(clean))


def test_a_ten_minute_720p_clip_takes_the_memory_of_its_sample(server):
    def peak_bytes():
        family = psutil.Process(server.process.pid).children(recursive=True)
        lines = (
            line
            for one in family
            for line in Path(f"/proc/{one.pid}/status").read_text().splitlines()
            if line.startswith("VmHWM")
        )
        return sum(int(line.split()[1]) * 1024 for line in lines)

    options = {"size": (1280, 720), "codec_options": {"preset": "ultrafast", "g": "30"}}
    echo(server, make_clip(8, fps=1, **options))
    before = peak_bytes()
    assert "0:10:00" in echo(server, make_clip(600, fps=1, **options), max_frames=8)
    assert peak_bytes() - before < 600 * 1280 * 720 * 3 / 10


def test_the_usage_counts_cached_tokens(server):
    def cached(*parts):
        return post(server, *parts, model="llava").json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    picture = image(save(Image.fromarray(noise)))
    assert [cached(picture, "What?"), cached(picture, "Why not?"), cached("What?", picture)] == [0, 64, 0]


def test_a_llava_handlers_request_gets_that_handlers_answer(server, folders):
    processor = transformers.AutoProcessor.from_pretrained(folders["llava"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folders["llava"])
    prompt, picture = "[INST] <image>\nWhat is this? [/INST]", draw_frame(0, (90, 50))
    tokens = model.generate(**processor(picture, prompt, return_tensors="pt"), max_new_tokens=7)
    inputs = {"image_data": encode(save(picture)), "prompt": prompt, "max_tokens": 7}
    answer = server.client.post("/models/llava", json={"inputs": inputs}).json()
    assert answer["input_prompt"] == prompt
    assert answer["model_output"] == processor.decode(tokens[0], skip_special_tokens=True)


def test_every_part_of_a_system_message_is_read_and_fields_that_ask_for_nothing_are_accepted(server):
    def prompt_tokens(*texts):
        system = {"role": "system", "content": [{"type": "text", "text": text} for text in texts]}
        idle = {"service_tier": "auto", "modalities": ["text"], "metadata": {"a": "b"}, "top_k": -1}
        return ask(server, messages=[system, {"role": "user", "content": "Hello"}], **idle)

    assert prompt_tokens("Be brief.", " Be kind.") == prompt_tokens("Be brief. Be kind.")


@pytest.mark.parametrize(
    ("inputs", "remedy"),
    [
        ({"image_data": encode(make_picture()), "prompt": "What?"}, "write one for each"),
        ([{"role": "user", "content": "What is <image>?"}], "remove them"),
        (f"![](data:image/png;base64,{encode(make_picture())})What?", "send it in a chat"),
    ],
    ids=["missing", "stray", "markdown"],
)
def test_a_misplaced_image_is_refused_with_the_remedy(server, inputs, remedy):
    assert remedy in server.client.post("/models/llava", json={"inputs": inputs}).json()["error"]


def test_a_model_with_its_own_tower_answers_as_transformers_does(server, folders, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folders["qwen"])
    processor = transformers.AutoProcessor.from_pretrained(folders["qwen"])
    picture, clip = make_picture((130, 70)), make_clip(40, **LOSSLESS)
    (tmp_path / "clip.mp4").write_bytes(clip)
    frames, metadata = transformers.video_utils.load_video(str(tmp_path / "clip.mp4"), backend="pyav")
    media = [{"type": "video", "video": frames}, {"type": "image", "image": Image.open(io.BytesIO(picture))}]
    for question, is_cached in (("what?", False), ("and why is that?", True)):
        sampling = {"video_metadata": [replace(metadata)], "do_sample_frames": True}
        inputs = process_chat(
            processor, [*media, {"type": "text", "text": question}], processor_kwargs=sampling
        )
        expected = greedy_reference(model, inputs, 3)[1].log_softmax(1).max(1).values.tolist()
        options = {"model": "qwen", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
        reply = post(server, video(clip), image(picture), question, **options).raise_for_status().json()
        found = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        assert found == pytest.approx(expected, abs=1e-3)
        assert reply["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
        assert bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) is is_cached
    assert "no fused layers for qwen3_vl" in server.log
    for parts, cause in [
        ((image(picture, detail="low"),), "detail 'low'"),
        ((image(picture), processor.video_token), "placeholders"),
        ((image(make_picture((402, 2))),), "at most 200 times"),
    ]:
        refusal = post(server, *parts, model="qwen")
        assert (refusal.status_code, cause in refusal.text) == (400, True), refusal.text
