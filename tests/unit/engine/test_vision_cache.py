"""What a second question costs, counted inside a running generator."""

import gc
import queue
import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from handrail.core.events import Finished, Text
from handrail.core.requests import GenerationRequest, Media, Message, Modality
from handrail.core.runtime import Call
from handrail.core.specs import EngineSpec
from handrail.engine.models.smolvlm import SmolVlmEncoder
from handrail.engine.vision_cache import VisionCache
from handrail.engine.visual import Visual
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.runtime import load_generator
from handrail.worker.runtimes.generate.tile_maker import TileMaker
from tests.support.checkpoints import save_adapter, save_tiny_smolvlm
from tests.support.clips import make_clip, make_picture
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    folder = save_tiny_smolvlm(tmp_path_factory.mktemp("model"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    save_adapter(model, folder / "text", target_modules=["o_proj"])
    save_adapter(model, folder / "vision", target_modules=["fc1"])
    generator = load_generator(
        EngineSpec(str(folder), adapters={name: str(folder / name) for name in ("text", "vision")})
    )
    yield generator
    generator.close()


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(owner, method, name, size):
        original = getattr(owner, method)
        monkeypatch.setattr(
            owner,
            method,
            lambda *arguments: counts.update({name: size(arguments[1])}) or original(*arguments),
        )

    count(Decoders, "open_video", "decodings", lambda _: 1)
    count(SmolVlmEncoder, "__call__", "tiles", len)
    return counts


def clip(frames):
    return Media(Modality.VIDEO, make_clip(frames, fps=1))


def start(generator, *parts, **options):
    replies = queue.SimpleQueue()
    call = Call(0, GenerationRequest((Message("user", parts),), max_new_tokens=8, **options), replies.put)
    generator.execute([call])
    return call, replies


def finish(call, replies):
    wait_until(lambda: call.ended)
    events = [replies.get().content for _ in range(replies.qsize())]
    assert isinstance(events[-1], Finished), events
    return "".join(event.text for event in events if isinstance(event, Text))


def ask(generator, *parts, **options):
    return finish(*start(generator, *parts, **options))


def test_a_second_question_that_comes_before_the_clip_decodes_and_sees_nothing(generator, work):
    ask(generator, "What?", clip(3))
    gc.collect()
    cached = ask(generator, "Why is that?", clip(3))
    assert work == {"decodings": 1, "tiles": 3}
    assert ask(generator, "Why is that?", clip(3), cache_salt="cold") == cached
    assert work == {"decodings": 2, "tiles": 6}


def test_questions_that_come_together_share_the_work(generator, work):
    video = clip(4)
    for started in [start(generator, f"Question {number}", video) for number in range(7)]:
        finish(*started)
    assert work == {"decodings": 1, "tiles": 4}


def test_other_settings_miss_and_so_does_only_an_adapter_that_changes_the_tower(generator, work):
    ask(generator, "What?", clip(5))
    ask(generator, "What?", clip(5), adapter="text")
    assert work["tiles"] == 5
    ask(generator, "What?", clip(5), adapter="vision")
    assert work["tiles"] == 10
    ask(generator, "What?", replace(clip(5), max_frames=2))
    assert work["tiles"] == 12


def test_a_client_that_leaves_frees_its_pixels_and_its_place(generator, monkeypatch):
    seeing, may_go_on, encode = threading.Event(), threading.Event(), SmolVlmEncoder.__call__
    encoded = []

    def encode_slowly(encoder, tiles, adapted):
        seeing.set()
        assert may_go_on.wait(60)
        encoded.append(len(tiles))
        return encode(encoder, tiles, adapted)

    monkeypatch.setattr(SmolVlmEncoder, "__call__", encode_slowly)
    calls = [start(generator, "What?", clip(frames))[0] for frames in range(10, 16)]
    assert seeing.wait(60)
    for call in calls:
        call.cancelled = True
    may_go_on.set()
    wait_until(lambda: all(call.ended for call in calls))
    assert len(encoded) == 1
    wait_until(lambda: not any(type(one) is Visual and one.texts and one.tiles for one in gc.get_objects()))
    ask(generator, "What?", clip(16))


def test_a_picture_passes_videos_that_hold_their_slots_and_decoders(generator, monkeypatch):
    decoding, may_go_on, choose = threading.Semaphore(0), threading.Event(), TileMaker._choose_frames

    def choose_slowly(*arguments):
        decoding.release()
        assert may_go_on.wait(60)
        return choose(*arguments)

    monkeypatch.setattr(TileMaker, "_choose_frames", choose_slowly)
    videos = [start(generator, "What?", clip(1), cache_salt=f"video {number}") for number in range(6)]
    try:
        assert all(decoding.acquire(timeout=60) for _ in range(4))
        ask(generator, "What?", Media(Modality.IMAGE, make_picture()))
        assert not decoding.acquire(blocking=False)
    finally:
        may_go_on.set()
    assert len({finish(*video) for video in videos}) == 1


def test_the_stalest_visual_goes_when_the_memory_is_full():
    cache = VisionCache(most_bytes=8)

    def use(digest):
        visual = cache.find_or_make(digest, partial(Visual, digest, [], torch.arange(1)))
        visual.embeddings = torch.zeros(1, 1)
        cache.keep([visual])

    for digest in (b"a", b"b", b"a", b"c"):
        use(digest)
    assert [digest for digest in (b"a", b"b", b"c") if cache.find(digest)] == [b"a", b"c"]


def test_the_files_of_a_request_share_a_budget_of_pixels(generator, monkeypatch):
    monkeypatch.setattr(TileMaker, "most_pixel_bytes", 3 * 64 * 48 * 3)
    _, replies = start(generator, clip(1), clip(3), cache_salt="past")
    assert "send fewer or smaller ones" in replies.get(timeout=60).content.message
    ask(generator, clip(1), clip(2), cache_salt="within")
