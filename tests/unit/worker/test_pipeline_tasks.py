"""Pipelines in this process, on tiny random checkpoints, against transformers run directly."""

import base64
import io
import json
import wave
from contextlib import closing

import numpy
import pytest
import torch
import transformers as hf
from PIL import Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import RequestLimits
from handrail.core.requests import HandlerRequest, TranscriptionRequest
from handrail.worker.runtimes.pipeline.audio_decoder import decode_in_child
from tests.support.pipelines import (
    IMAGE,
    SIZE,
    SMALL,
    TEXT,
    TONE,
    VISION,
    WORDS,
    answer,
    ask,
    bert,
    close_to,
    direct,
    load,
    png,
    save,
    send,
    sound,
    tokenizer,
)
from tests.support.timings import reports_of


def test_text_classification_nests_its_labels_and_takes_pairs(tmp_path):
    folder = bert(tmp_path, hf.BertForSequenceClassification, num_labels=7)
    inputs = ["a b", {"text": "a", "text_pair": "c"}]
    expected = direct(folder, "text-classification", inputs, top_k=5)
    assert ask(folder, inputs) == list(map(close_to, expected))
    assert ask(folder, "a " * 99, truncation=True) == ask(folder, "a " * 62)


def test_zero_shot_classification_gives_a_list_of_labels(tmp_path):
    task = "zero-shot-classification"
    folder = bert(tmp_path, hf.BertForSequenceClassification, label2id={"no": 0, "entailment": 1})
    expected = direct(folder, task, "a b", candidate_labels=["b", "c"])
    answer = ask(folder, {"text": "a b", "candidateLabels": "b, c"}, task)
    assert [one["label"] for one in answer] == expected["labels"]
    assert [one["score"] for one in answer] == close_to(expected["scores"])
    with pytest.raises(HandrailError, match="needs the parameter 'candidate_labels'"):
        ask(folder, "a", task)
    with pytest.raises(HandrailError, match="hypothesis_template"):
        ask(folder, "a", task, candidate_labels=["b"], hypothesis_template="{0.__class__}")


def test_a_masked_model_fills_extracts_and_embeds(tmp_path):
    folder = bert(tmp_path, hf.BertForMaskedLM)
    assert ask(folder, "a [MASK]", top_k=2) == close_to(direct(folder, "fill-mask", "a [MASK]", top_k=2))
    states = direct(folder, "feature-extraction", "a b")
    assert ask(folder, "a b", "feature-extraction") == [close_to(states[0])]
    assert ask(folder, "a b", "sentence-embeddings") == pytest.approx(numpy.mean(states[0], 0), abs=1e-5)


def test_ranking(tmp_path):
    folder, texts = bert(tmp_path, hf.BertForSequenceClassification, num_labels=1), ["b", "c c", "a 1"]
    pairs = [{"text": "a", "text_pair": text} for text in texts]
    scores = [one["score"] for one in direct(folder, "text-classification", pairs)]
    assert ask(folder, [["a", text] for text in texts], "text-ranking")["scores"] == close_to(scores)
    expected = [{"index": i, "score": scores[i], "text": texts[i]} for i in numpy.argsort(scores)[::-1]]
    inputs = {"query": "a", "texts": texts, "return_documents": True}
    assert ask(folder, inputs, "sentence-ranking") == close_to(expected)


@pytest.mark.parametrize(
    ("task", "labels", "inputs"),
    [
        ("text-ranking", 1, {"query": "a", "texts": ["b", "b c a"]}),
        (
            "zero-shot-classification",
            2,
            {"text": "b c", "candidate_labels": "a", "hypothesis_template": "c {}"},
        ),
    ],
)
def test_a_pair_is_refused_and_not_cut_if_the_request_says_so(tmp_path, task, labels, inputs):
    folder = bert(tmp_path, hf.BertForSequenceClassification, num_labels=labels)
    enough, short = RequestLimits(max_total_tokens=7), RequestLimits(max_total_tokens=6)
    assert ask(folder, inputs, task, enough, truncate=False) != ask(folder, inputs, task, short)
    with pytest.raises(HandrailError, match="7 tokens") as refusal:
        ask(folder, inputs, task, short, truncate=False)
    assert refusal.value.code is ErrorCode.TOO_LONG


def test_table_question_answering(tmp_path):
    (vocabulary := tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    config, words = hf.TapasConfig(**TEXT), hf.TapasTokenizer(str(vocabulary))
    folder, table = (
        save(tmp_path, hf.TapasForQuestionAnswering, config, words),
        {"a": ["1", "2"], "b": ["c", "a"]},
    )
    expected = direct(folder, "table-question-answering", table=table, query="a")
    assert ask(folder, {"table": table, "question": "a"}) == json.loads(json.dumps(expected))
    with pytest.raises(HandrailError, match="give only one"):
        ask(folder, {"table": table, "question": "a", "query": "b"})


def test_image_features_and_the_limits_on_images(tmp_path):
    folder = save(tmp_path, hf.ViTModel, hf.ViTConfig(**VISION), hf.ViTImageProcessor(size=SIZE))
    assert ask(folder, png(), pool=True) == close_to(
        direct(folder, "image-feature-extraction", IMAGE, pool=True)
    )
    assert len(ask(folder, [png(Image.new("RGB", (200, 1)))] * 32)) == 32
    with closing(load(folder)) as runtime:
        request = HandlerRequest(json.dumps({"inputs": png()}).encode())
        assert reports_of(runtime, request) == (["media", "compute"], None)
    with pytest.raises(HandrailError, match=r"files; the limit is 32 \(--max-media-items"):
        ask(folder, [png()] * 33)
    limits = RequestLimits(max_image_pixels=2 * 16 * 16)
    assert len(ask(folder, [png()] * 2, limits=limits)) == 2
    with pytest.raises(HandrailError, match="--max-pixels"):
        ask(folder, [png(), png(), png(Image.new("RGB", (1, 1)))], limits=limits)
    with pytest.raises(HandrailError, match="200 times"):
        ask(folder, png(Image.new("RGB", (201, 1))))


def test_zero_shot_image_classification(tmp_path):
    config = hf.CLIPConfig(text_config={**TEXT, "bos_token_id": 2, "eos_token_id": 3}, vision_config=VISION)
    folder = save(tmp_path, hf.CLIPModel, config, hf.ViTImageProcessor(size=SIZE), tokenizer())
    expected = direct(folder, "zero-shot-image-classification", IMAGE, candidate_labels=["a", "b"])
    assert ask(folder, png(), candidate_labels=["a", "b"]) == close_to(expected)


def test_segmentation_gives_masks_as_png(tmp_path):
    config = hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4)
    processor = hf.SegformerImageProcessor(size={"height": 64, "width": 64})
    folder = save(tmp_path, hf.SegformerForSemanticSegmentation, config, processor)
    masks = [Image.open(io.BytesIO(base64.b64decode(one["mask"]))).tobytes() for one in ask(folder, png())]
    assert masks == [one["mask"].tobytes() for one in direct(folder, "image-segmentation", IMAGE)]


def test_object_detection(tmp_path):
    config = hf.YolosConfig(**{**VISION, "image_size": [16, 16]}, num_detection_tokens=3)
    folder = save(tmp_path, hf.YolosForObjectDetection, config, hf.YolosImageProcessor(size=SIZE))
    assert (expected := direct(folder, "object-detection", IMAGE, threshold=0.0))
    assert ask(folder, png(), threshold=0) == expected


def test_zero_shot_object_detection(tmp_path):
    text = {**TEXT, "bos_token_id": 2, "eos_token_id": 3}
    config = hf.OwlViTConfig(text_config=text, vision_config=VISION, projection_dim=16)
    words = hf.BertTokenizer(vocab=WORDS, model_input_names=["input_ids", "attention_mask"])
    folder = save(tmp_path, hf.OwlViTForObjectDetection, config, hf.OwlViTImageProcessor(size=SIZE), words)
    options = {"candidate_labels": ["a", "b"], "threshold": 0.0}
    assert (expected := direct(folder, "zero-shot-object-detection", IMAGE, **options))
    assert ask(folder, {"image": png(), **options}) == expected


def test_document_question_answering(tmp_path):
    folder = save(tmp_path, hf.LayoutLMForQuestionAnswering, hf.LayoutLMConfig(**TEXT), tokenizer())
    options = {"question": "a", "word_boxes": [["b", [0, 0, 5, 5]], ["c", [5, 0, 9, 5]]]}
    expected = direct(folder, "document-question-answering", IMAGE, **options)
    assert ask(folder, {"image": png(), **options}) == close_to(expected)


def test_depth_estimation(tmp_path):
    config = hf.GLPNConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, initializer_range=0.1
    )
    folder, image = (
        save(tmp_path, hf.GLPNForDepthEstimation, config, hf.GLPNImageProcessor()),
        IMAGE.resize((64, 64)),
    )
    expected = direct(folder, "depth-estimation", image)["predicted_depth"]
    assert ask(folder, png(image))["predicted_depth"] == close_to(expected.tolist())


def test_image_to_text(tmp_path):
    decoder = hf.BertConfig(**TEXT, is_decoder=True, add_cross_attention=True)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**VISION), decoder)
    config.decoder_start_token_id, processor = 2, hf.ViTImageProcessor(size=SIZE)
    folder = save(tmp_path, hf.VisionEncoderDecoderModel, config, processor, tokenizer())
    model = hf.VisionEncoderDecoderModel.from_pretrained(folder)
    ids = model.generate(**processor(IMAGE, return_tensors="pt"), max_new_tokens=9)[0]
    assert (text := tokenizer().decode(ids, skip_special_tokens=True))
    assert ask(folder, png(), generation_parameters={"max_new_tokens": 9}) == [{"generated_text": text}]


def test_video_classification(tmp_path):
    config = hf.VideoMAEConfig(**VISION, num_frames=2)
    processor = hf.VideoMAEImageProcessor(size={"shortest_edge": 16}, crop_size=SIZE)
    folder = save(tmp_path, hf.VideoMAEForVideoClassification, config, processor)
    frames = [IMAGE.quantize().rotate(90 * turn) for turn in range(4)]
    frames[0].save(clip := tmp_path / "clip.gif", save_all=True, append_images=frames[1:], duration=100)
    pixels = processor([frame.convert("RGB") for frame in frames[::2]], return_tensors="pt")
    scores = hf.VideoMAEForVideoClassification.from_pretrained(folder)(**pixels).logits[0].softmax(0)
    answer = ask(folder, base64.b64encode(clip.read_bytes()).decode())
    assert [one["score"] for one in answer] == close_to(sorted(scores.tolist(), reverse=True))
    with pytest.raises(HandrailError, match="--max-frames"):
        ask(folder, base64.b64encode(clip.read_bytes()).decode(), limits=RequestLimits(max_frames=1))


def test_a_text_may_reach_the_limit_on_tokens_but_not_pass_it(tmp_path):
    folder, limits = bert(tmp_path, hf.BertModel), RequestLimits(max_total_tokens=5)
    for task in ("feature-extraction", "sentence-embeddings"):
        assert ask(folder, "a b c", task, limits, truncate=False)
        with pytest.raises(HandrailError, match=r"at most 5.*--max-total-tokens"):
            ask(folder, "a b c a", task, limits, truncate=False)


def test_audio_classification(tmp_path):
    config = hf.Wav2Vec2Config(**SMALL, conv_dim=[8] * 7, num_conv_pos_embeddings=4)
    folder = save(tmp_path, hf.Wav2Vec2ForSequenceClassification, config, hf.Wav2Vec2FeatureExtractor())
    expected = direct(folder, "audio-classification", (TONE / 32768).astype("float32"))
    assert ask(folder, f"data:audio/wav;base64,{base64.b64encode(sound()).decode()}") == close_to(expected)
    seconds, limits = [base64.b64encode(sound()).decode()] * 2, RequestLimits(max_audio_s=1)
    assert ask(folder, seconds[:1], limits=limits)
    with pytest.raises(HandrailError, match=r"the limit is 1 s \(--max-clip-seconds"):
        ask(folder, seconds, limits=limits)


def test_a_ctc_models_transcript_has_its_words_and_refuses_what_it_lacks(tmp_path):
    (vocabulary := tmp_path / "vocab.json").write_text('{"<pad>": 0, "|": 1, "a": 2, "b": 3}')
    sizes = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "vocab_size": 4, "initializer_range": 0.5}
    parts = hf.Wav2Vec2CTCTokenizer(str(vocabulary)), hf.Wav2Vec2FeatureExtractor()
    folder = save(tmp_path, hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(**SMALL, **sizes), *parts)
    samples = (TONE / 32768).astype("float32")
    expected = direct(folder, "automatic-speech-recognition", samples, return_timestamps="word")
    with closing(load(folder)) as runtime:
        result = answer(runtime, TranscriptionRequest(sound(), times_segments=True, times_words=True))
        with pytest.raises(HandrailError, match="does not translate"):
            answer(runtime, TranscriptionRequest(sound(), translate=True))
    assert [{"text": one.text, "timestamp": (one.start_s, one.end_s)} for one in result.words] == expected[
        "chunks"
    ]
    assert (result.text, result.duration_s) == (expected["text"], 1)
    assert [one.text.split() for one in result.segments] == [result.text.split()]


def test_whisper_takes_the_requests_language_then_its_configs_and_otherwise_detects(tmp_path):
    words = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>"]
    words += ["<|notimestamps|>"]
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    generation = hf.GenerationConfig(
        is_multilingual=True,
        language="en",
        lang_to_id={"<|en|>": 2, "<|de|>": 3},
        task_to_id={"translate": 4, "transcribe": 5},
        no_timestamps_token_id=6,
        max_length=6,
        **tokens,
    )
    parts = hf.WhisperTokenizer({word: i for i, word in enumerate(words)}, []), hf.WhisperFeatureExtractor()
    config = hf.WhisperConfig(
        vocab_size=7, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes, **tokens
    )
    folder = save(tmp_path, hf.WhisperForConditionalGeneration, config, generation, *parts)
    with closing(load(folder)) as runtime:
        model, prompts = runtime._loaded.model, []
        model.detect_language = lambda **_: torch.tensor([3])
        model.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, ids: prompts.append(ids[0][0]))
        for parameters, language in [({"language": "de"}, 3), ({}, 2), ({"language": None}, 3), ({}, 2)]:
            prompts.clear()
            body = {"inputs": base64.b64encode(sound()).decode(), "parameters": parameters}
            send(runtime, HandlerRequest(json.dumps(body).encode()))
            assert prompts[0].tolist() == [1, language, 5, 6]


def test_speech_comes_as_a_wav_file(tmp_path):
    config = hf.VitsConfig(
        **SMALL, flow_size=8, upsample_initial_channel=16, noise_scale=0.0, noise_scale_duration=0.0
    )
    (vocabulary := tmp_path / "vocab.json").write_text('{"<pad>": 0, "a": 1, "b": 2, "<unk>": 3}')
    folder = save(tmp_path, hf.VitsModel, config, hf.VitsTokenizer(str(vocabulary), phonemize=False))
    with wave.open(io.BytesIO(ask(folder, "ab"))) as file:
        assert (file.getframerate(), file.getnchannels()) == (16000, 1)
        samples = numpy.frombuffer(file.readframes(file.getnframes()), "<i2")
    assert samples == pytest.approx(direct(folder, "text-to-audio", "ab")["audio"] * 32767, abs=0.51)


def test_decision(smollm2_folder):
    inputs = {
        "state": "I want my money back.",
        "questions": {"q": {"type": "noul", "instructions": "A refund?"}},
    }
    expected = hf.pipeline("decision", str(smollm2_folder), device="cpu", dtype=torch.float32)(inputs)
    assert ask(smollm2_folder, inputs, "decision") == expected


@pytest.mark.parametrize(
    "kind", ["flac flac", "mp3 mp3", "webm libopus", "mp4 aac", "wav adpcm_ima_wav", "mpeg mp2", "caf alac"]
)
def test_compressed_audio_is_decoded_and_resampled(kind):
    samples = numpy.frombuffer(decode_in_child(sound(*kind.split()), 8000, 10**6), "float32")
    peak_hz = numpy.abs(numpy.fft.rfft(samples)).argmax() * 8000 / len(samples)
    assert peak_hz == pytest.approx(16000 / 9 / (2 * numpy.pi), abs=2)


def test_joined_recordings_are_heard_whole_and_a_damaged_one_is_refused():
    parts = [sound("mp3", "mp3"), sound("mp3", "mp3", 44100)]
    samples = numpy.frombuffer(decode_in_child(b"".join(parts), 8000, 10**6), "float32")
    assert len(samples) / 8000 == pytest.approx(1 + 16000 / 44100, abs=0.2)
    start = (file := sound("mp4", "aac")).index(b"mdat") + 1000
    with pytest.raises(HandrailError, match="damaged"):
        decode_in_child(file[:start] + bytes(2000) + file[start + 2000 :], 8000, 10**6)


def test_audio_is_bounded_and_cannot_name_other_files(tmp_path):
    assert len(decode_in_child(sound(), 16000, 16000)) == 4 * 16000
    assert decode_in_child(sound(), 16000, 15999) is None
    (file := tmp_path / "private.wav").write_bytes(sound())
    with pytest.raises(HandrailError, match="not audio in a supported format"):
        decode_in_child(f"ffconcat version 1.0\nfile '{file}'\n".encode(), 16000, 16000)
