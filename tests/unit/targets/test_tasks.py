"""Which task a checkpoint gets."""

import json

import pytest

from handrail.core.errors import HandrailError
from handrail.targets.tasks import choose_task
from tests.support.servers import write_files


def checkpoint(folder, architecture, tag=None, **config):
    files = {"config.json": json.dumps({"architectures": architecture and [architecture], **config})}
    if tag:
        files["README.md"] = f"---\nlicense: mit\npipeline_tag: {tag}\n---\n# A model\n"
    return write_files(folder, files)


@pytest.mark.parametrize(
    ("architecture", "tag", "config", "task"),
    [
        ("LlamaForCausalLM", None, {}, None),
        ("GPT2LMHeadModel", "text-generation", {}, None),
        ("T5ForConditionalGeneration", "translation", {}, None),
        ("MarianMTModel", "translation", {}, None),
        ("LlavaForConditionalGeneration", "image-to-text", {}, None),
        ("ChatGLMModel", None, {"auto_map": {"AutoModelForCausalLM": "code.Model"}}, None),
        ("BartForConditionalGeneration", "summarization", {}, None),
        (None, "summarization", {}, None),
        (None, None, {}, None),
        ("BertForQuestionAnswering", None, {}, "question-answering"),
        (None, "image-classification", {}, "image-classification"),
        ("BertForSequenceClassification", None, {}, "text-classification"),
        ("BertForSequenceClassification", "fill-mask", {}, "text-classification"),
        ("BertForSequenceClassification", "'text-ranking'", {}, "text-ranking"),
        ("BartForSequenceClassification", "zero-shot-classification", {}, "zero-shot-classification"),
        ("Wav2Vec2ForSequenceClassification", None, {"conv_dim": [8]}, "audio-classification"),
        ("BertForTokenClassification", None, {}, "token-classification"),
        ("BertForMaskedLM", None, {}, "fill-mask"),
        ("BertModel", None, {"vocab_size": 9}, "feature-extraction"),
        ("BertModel", "sentence-similarity", {}, "sentence-embeddings"),
        ("Dinov2Model", None, {"num_channels": 3}, "image-feature-extraction"),
        ("CLIPModel", None, {}, "zero-shot-image-classification"),
        ("DetrForObjectDetection", None, {}, "object-detection"),
        ("OwlViTForObjectDetection", None, {}, "zero-shot-object-detection"),
        ("WhisperForConditionalGeneration", None, {}, "automatic-speech-recognition"),
        ("VisionEncoderDecoderModel", None, {}, "image-to-text"),
        ("VitsModel", "text-to-speech", {}, "text-to-audio"),
    ],
)
def test_the_class_decides_and_the_card_chooses_among_its_tasks(tmp_path, architecture, tag, config, task):
    assert choose_task(checkpoint(tmp_path, architecture, tag, **config), None) == task


def test_a_tag_outside_the_cards_header_is_prose(tmp_path):
    card = "---\nlicense: mit\n---\npipeline_tag: text-ranking\n---\n"
    folder = write_files(checkpoint(tmp_path, "BertForSequenceClassification"), {"README.md": card})
    assert choose_task(folder, None) == "text-classification"


def test_the_files_of_sentence_transformers_come_before_the_class(tmp_path):
    folder = write_files(checkpoint(tmp_path, "Qwen3ForCausalLM"), {"modules.json": "[]"})
    assert choose_task(folder, None) == "sentence-embeddings"
    write_files(folder, {"config_sentence_transformers.json": '{"model_type": "CrossEncoder"}'})
    assert choose_task(folder, None) == "text-ranking"
    write_files(folder, {"config_sentence_transformers.json": '{"model_type": "SparseEncoder"}'})
    with pytest.raises(HandrailError, match=r"SparseEncoder.*handler\.py"):
        choose_task(folder, None)


@pytest.mark.parametrize(
    ("given", "task"),
    [
        ("feature-extraction", "feature-extraction"),
        ("ner", "token-classification"),
        ("sentence-ranking", "text-ranking"),
        ("sentence-similarity", "sentence-similarity"),
        ("", "fill-mask"),
        *[(name, None) for name in ("text-generation", "conversational", "text2text-generation")],
        ("image-text-to-text", None),
    ],
)
def test_a_given_task_comes_before_the_files(tmp_path, given, task):
    assert choose_task(checkpoint(tmp_path, "BertForMaskedLM"), given) == task


@pytest.mark.parametrize(
    ("architecture", "given", "message"),
    [
        ("BertModel", "text-clasification", "Did you mean 'text-classification'"),
        ("BertModel", "?", "The tasks are: .*fill-mask"),
        ("BertModel", "text-to-image", "no text-to-image pipeline"),
        ("ViltForQuestionAnswering", None, r"no visual-question-answering .*handler\.py.*transformers<5"),
        ("T5ForConditionalGeneration", "translation_en", "Did you mean 'translation'"),
    ],
)
def test_a_task_that_cannot_be_served_is_refused_with_the_way_out(tmp_path, architecture, given, message):
    with pytest.raises(HandrailError, match=message):
        choose_task(checkpoint(tmp_path, architecture), given)


def test_a_damaged_config_is_named(tmp_path):
    with pytest.raises(HandrailError, match=r"config\.json in .* cannot be read"):
        choose_task(write_files(tmp_path, {"config.json": "{"}), None)
