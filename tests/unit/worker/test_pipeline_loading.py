"""What a pipeline loads, and what it refuses to."""

import json

import pytest
import sentence_transformers as st
import torch
import transformers as hf
from transformers.pipelines import SUPPORTED_TASKS

from handrail.core.errors import HandrailError
from handrail.targets.tasks import choose_task
from handrail.worker.runtimes.pipeline import audio_tasks, text_tasks, vision_tasks
from tests.support.pipelines import IMAGE, TEXT, VISION, ask, bert, close_to, direct, load, save


@pytest.mark.parametrize(
    ("model_class", "task", "message"),
    [
        (hf.BertForMaskedLM, "text-classification", "not trained for text-classification"),
        (hf.BertForMaskedLM, "text-ranking", "not trained for text-ranking"),
        (hf.BertForSequenceClassification, "ner", "not trained for token-classification"),
        (hf.BertModel, "image-classification", "'bert' cannot do image-classification"),
    ],
)
def test_a_task_that_the_checkpoint_has_no_head_for_is_refused(tmp_path, model_class, task, message):
    with pytest.raises(HandrailError, match=message):
        load(bert(tmp_path, model_class), task)


@pytest.mark.parametrize("task", ["feature-extraction", "sentence-embeddings"])
def test_a_missing_device_is_refused(tmp_path, task):
    with pytest.raises(HandrailError, match="'cuda:99' is not available"):
        load(bert(tmp_path, hf.BertModel), task, "cuda:99")


@pytest.mark.parametrize("task", ["feature-extraction", "sentence-embeddings"])
def test_remote_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch, task):
    folder = bert(tmp_path / task.replace("-", "_"), hf.BertModel)
    expected, config = ask(folder, "a", task), json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({**config, "model_type": task, "auto_map": classes}))
    (folder / "own.py").write_text(
        f"import transformers\nclass Config(transformers.BertConfig):\n    model_type = {task!r}\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    for value, message in (
        ("off", "^This checkpoint needs remote code.*--trust-remote-code.$"),
        ("2", "yes"),
    ):
        monkeypatch.setenv("HF_TRUST_REMOTE_CODE", value)
        with pytest.raises(HandrailError, match=message):
            load(folder, task)
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "Yes")
    assert ask(folder, "a", task) == expected


def test_every_task_of_transformers_has_a_pipeline_or_generates(tmp_path):
    chosen = {choose_task(tmp_path, task) for task in SUPPORTED_TASKS}
    assert chosen == {None, *text_tasks.TASKS, *vision_tasks.TASKS, *audio_tasks.TASKS} - {"image-to-text"}


def test_a_sentence_models_later_modules_may_be_pickled(tmp_path):
    model = st.SentenceTransformer(str(bert(tmp_path / "base", hf.BertModel)), local_files_only=True)
    model.append(st.base.modules.Dense(16, 4))
    model.save(str(folder := tmp_path / "dense"), create_model_card=False)
    assert ask(folder, "a") == pytest.approx(model.encode("a"), abs=1e-6)
    torch.save(model[-1].state_dict(), folder / "2_Dense" / "pytorch_model.bin")
    (folder / "2_Dense" / "model.safetensors").unlink()
    assert ask(folder, "a") == pytest.approx(model.encode("a"), abs=1e-6)


def test_a_sentence_model_that_would_fetch_a_text_as_an_image_is_refused(tmp_path):
    config = hf.CLIPConfig(text_config={**TEXT, "bos_token_id": 2, "eos_token_id": 3}, vision_config=VISION)
    processor = hf.CLIPProcessor(hf.CLIPImageProcessor(), hf.CLIPTokenizer())
    with pytest.raises(HandrailError, match="reads more than text"):
        load(save(tmp_path, hf.CLIPModel, config, processor), "sentence-embeddings")


def test_a_text_model_reads_a_path_as_text(tmp_path):
    folder = bert(tmp_path, hf.BertForSequenceClassification, num_labels=1)
    IMAGE.save(file := tmp_path / "a.png")
    (expected,) = direct(folder, "text-classification", [{"text": "a", "text_pair": str(file)}])
    assert ask(folder, [["a", str(file)]], "text-ranking")["scores"] == close_to([expected["score"]])
