"""The tasks that read images or video."""

from typing import Annotated, Any, Literal

import torch
from msgspec import Meta

from handrail.core.errors import HandrailError
from handrail.engine.encoders.layout import BatchLayout, laid_out
from handrail.worker.runtimes.pipeline.generation import GENERATION, take_generation
from handrail.worker.runtimes.pipeline.lengths import check_fit, in_slices
from handrail.worker.runtimes.pipeline.media import each, to_image
from handrail.worker.runtimes.pipeline.queries import (
    CLASS_OPTIONS,
    ZERO_SHOT_OPTIONS,
    Count,
    Fraction,
    Query,
    Task,
    Word,
    Words,
    one_or_all,
)

_IMAGE = ("image", "images", "inputs")
_CAPTION_TOKENS = 256
_PHOTO = "This is a photo of {}."  # transformers' default
_Few = Annotated[int, Meta(ge=1, le=64)]


def _run_on_images(pipeline: Any, query: Query) -> Any:
    def run(image: Any) -> Any:
        with laid_out(BatchLayout(computes_padding=True)):  # SigLIP pools a label's last row, which pads
            return pipeline(image, **query.options)

    images = [query.media.image(item) for item in each(query.inputs)]
    return one_or_all(query.inputs, query.map(run, images))


def _classify_zero_shot(pipeline: Any, query: Query) -> Any:
    """SigLIP's pipeline would cut a long label in silence, and CLIP's would fail."""
    template = query.options.get("hypothesis_template", _PHOTO)
    texts = [template.format(label) for label in query.options["candidate_labels"]]
    limit = getattr(pipeline.model.config.get_text_config(), "max_position_embeddings", None)
    for some in in_slices(query, texts):
        check_fit(max(map(len, pipeline.tokenizer(some, verbose=False)["input_ids"])), limit)
    return _run_on_images(pipeline, query)


def _match(pipeline: Any, query: Query) -> Any:
    items = each(query.inputs)
    pairs = items if isinstance(items[0], list) else [items]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise HandrailError("'inputs' must be a pair of images, or a list of pairs.")
    return pipeline([[query.media.image(item) for item in pair] for pair in pairs], **query.options)


def _ask_document(pipeline: Any, query: Query) -> Any:
    if "question" not in query.options:
        raise HandrailError("'inputs' must be an object with 'image' and 'question'.")
    return pipeline(query.media.image(query.inputs), **query.options)


def _caption(captioner: Any, query: Query) -> Any:
    model, results = captioner.model, []
    options = take_generation(model, query.options)
    if not {"max_length", "max_new_tokens"} & {*options, *model.generation_config.to_diff_dict()}:
        options["max_new_tokens"] = _CAPTION_TOKENS
    for image in [query.media.image(item) for item in each(query.inputs)]:
        pixels = captioner.image_processor(images=image, return_tensors="pt").to(model.device, model.dtype)
        ids = model.generate(**pixels, **options)[0]
        results.append([{"generated_text": captioner.tokenizer.decode(ids, skip_special_tokens=True)}])
    return one_or_all(query.inputs, results)


def _classify_videos(pipeline: Any, query: Query) -> Any:
    """The pipeline's own first step takes only a path or a URL, so it is done here."""
    options, results = dict(query.options), []
    count = options.pop("num_frames", None) or pipeline.model.config.num_frames
    step = options.pop("frame_sampling_rate", None)
    processor = pipeline.video_processor or pipeline.image_processor
    for item in each(query.inputs):
        with query.media.video(item) as video:
            total = video.facts.frame_count
            indices = [min(i * step, total - 1) if step else i * total // count for i in range(count)]
            query.media.frame_budget.spend(video.facts.width, video.facts.height, count)
            frames = [to_image(picture) for picture in video.frames(indices)]
        unsampled = {"do_sample_frames": False} if pipeline.video_processor else {}
        pixels = processor(frames, return_tensors="pt", **unsampled).to(pipeline.dtype)
        with torch.no_grad():
            results.append(pipeline.postprocess(pipeline.forward(pixels), **options))
    return one_or_all(query.inputs, results)


TASKS = {
    "image-classification": Task(_run_on_images, CLASS_OPTIONS, _IMAGE),
    "image-feature-extraction": Task(_run_on_images, {"pool": bool}, _IMAGE),
    "depth-estimation": Task(_run_on_images, {}, _IMAGE),
    "object-detection": Task(_run_on_images, {"threshold": Fraction}, _IMAGE),
    "image-segmentation": Task(
        _run_on_images,
        {
            "subtask": Literal["instance", "panoptic", "semantic"],
            **dict.fromkeys(("threshold", "mask_threshold", "overlap_mask_area_threshold"), Fraction),
        },
        _IMAGE,
    ),
    "mask-generation": Task(
        _run_on_images,
        {
            **dict.fromkeys(("points_per_batch", "points_per_crop"), _Few),
            **dict.fromkeys(("pred_iou_thresh", "stability_score_thresh", "crops_nms_thresh"), Fraction),
            **dict.fromkeys(("mask_threshold", "stability_score_offset"), float),
            **dict.fromkeys(("output_rle_mask", "output_bboxes_mask"), bool),
        },
        _IMAGE,
    ),
    "zero-shot-image-classification": Task(_classify_zero_shot, ZERO_SHOT_OPTIONS, _IMAGE),
    "zero-shot-object-detection": Task(
        _run_on_images, {"candidate_labels": Word | Words, "threshold": Fraction, "top_k": Count}, _IMAGE
    ),
    "keypoint-matching": Task(_match, {"threshold": Fraction}),
    "document-question-answering": Task(
        _ask_document,
        {
            "question": Word,
            "word_boxes": Annotated[list[tuple[Word, tuple[int, int, int, int]]], Meta(max_length=2**14)],
            "lang": Annotated[str, Meta(pattern=r"^[a-z_+]{1,64}\Z")],  # Tesseract makes a path of it
            "handle_impossible_answer": bool,
            **dict.fromkeys(("top_k", "doc_stride", "max_answer_len", "max_seq_len"), Count),
        },
        _IMAGE,
    ),
    "image-to-text": Task(_caption, GENERATION, _IMAGE),
    "video-classification": Task(
        _classify_videos,
        {**CLASS_OPTIONS, "num_frames": _Few, "frame_sampling_rate": Count},
        ("video", "inputs"),
    ),
}
