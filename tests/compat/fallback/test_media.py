"""Images and video on transformers, and the limits on them."""

import io

import transformers
from PIL import Image
from transformers.video_utils import load_video

from handrail.core import limits
from handrail.core.errors import ErrorCode
from handrail.core.requests import (
    MarkedText,
    Media,
    Message,
    Modality,
    TokenIds,
)
from tests.support import checkpoints
from tests.support.clips import make_clip, make_picture
from tests.support.fallbacks import ask, reference


def test_images_and_video_give_transformers_text(tmp_path, load, monkeypatch, caplog):
    runtime = load(checkpoints.save_tiny_smolvlm(tmp_path))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    picture, clip = make_picture(), make_clip(40)
    (tmp_path / "clip.mp4").write_bytes(clip)

    def check(media, part, **options):
        content = [
            {"type": "text", "text": "What?"},
            {"type": media.modality.value, media.modality.value: part},
        ]
        inputs = checkpoints.process_chat(processor, content, processor_kwargs=options)
        heard = ask(runtime, (Message("user", ("What?", media)),), 4)
        assert heard.text == reference(model, processor.tokenizer, inputs, 4).removeprefix(" ")
        assert heard[-1].prompt_tokens == inputs["input_ids"].shape[1]

    image = Image.open(io.BytesIO(picture))
    check(Media(Modality.IMAGE, picture), image)
    check(Media(Modality.IMAGE, picture, one_tile=True), image, do_image_splitting=False)
    frames, metadata = load_video(str(tmp_path / "clip.mp4"), backend="pyav")
    for own, theirs in (({}, {}), ({"fps": 5.0, "max_frames": 3}, {"num_frames": 3})):
        sampling = {"video_metadata": [metadata], "do_sample_frames": True, **theirs}
        check(Media(Modality.VIDEO, clip, **own), frames, **sampling)
    media = (Media(Modality.IMAGE, picture),)
    assert "refused the prompt" in ask(runtime, MarkedText("<image><image>", media)).failure.message
    assert "refused" not in caplog.text
    inward = (Media(Modality.IMAGE, b"", (tmp_path / "clip.mp4").as_uri()),)
    assert "--media-root" in ask(runtime, MarkedText("<image>", inward)).failure.message
    monkeypatch.setattr(limits, "MAX_FALLBACK_PIXEL_BYTES", 3 * 64 * 48)
    assert ask(runtime, MarkedText("<image>", media), 1).failure is None
    assert ask(runtime, MarkedText("<image><image>", media * 2)).failure.code is ErrorCode.TOO_LARGE


def test_low_detail_is_refused_where_the_processor_always_tiles(tmp_path, load):
    runtime = load(checkpoints.save_tiny_llava(tmp_path, "llava_next"))
    for media, cause in [
        (Media(Modality.IMAGE, make_picture(), one_tile=True), "detail 'low'"),
        (Media(Modality.IMAGE, make_picture((402, 2))), "at most 200 times"),
        (Media(Modality.VIDEO, make_clip(2)), "has a video"),
    ]:
        assert cause in ask(runtime, MarkedText("<image>", (media,))).failure.message


def test_the_limits_of_a_request_hold_here_too(tmp_path, load):
    lowered = limits.RequestLimits(max_image_pixels=64 * 48, max_frames=2, max_total_tokens=300)
    runtime = load(checkpoints.save_tiny_smolvlm(tmp_path), limits=lowered)
    assert "300 tokens, which must also hold the reply (--max-total-tokens)" in (
        ask(runtime, TokenIds((5,) * 300)).failure.message
    )
    assert ask(runtime, TokenIds((5,) * 299))[-1].generated_tokens == 1
    larger, largest = (Media(Modality.IMAGE, make_picture((64, height))) for height in (49, 48))
    assert "--max-pixels" in ask(runtime, MarkedText("<image>", (larger,))).failure.message
    assert ask(runtime, MarkedText("<image>", (largest,)), 1).failure is None
    for options in ({}, {"fps": 10.0}):
        clip = Media(Modality.VIDEO, make_clip(40), **options)
        assert ask(runtime, MarkedText("<video>", (clip,)), 1, echo_prompt=True).text.count("Frame from") == 2
