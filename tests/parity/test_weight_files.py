"""The engine, the fallback and the pipelines read the same files, and need none of them once they run."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest
import sentence_transformers as st
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from handrail.core.errors import HandrailError
from handrail.core.requests import HandlerRequest
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.engine.checkpoint_files import StoredTensors
from handrail.system.memory import memory_limit_bytes
from handrail.targets.weight_sizes import measure_folder
from handrail.worker.runtimes.generate.runtime import load_generator
from tests.support import checkpoints, fallbacks, pipelines

KINDS = ["engine", "fallback", "feature-extraction", "sentence-embeddings"]


def save(folder, kind):
    if kind == "engine":
        checkpoints.tiny_llama(vocab_size=len(fallbacks.tokenizer())).save_pretrained(folder)
        fallbacks.tokenizer().save_pretrained(folder)
    elif kind == "fallback":
        fallbacks.save_tiny(folder, no_repeat_ngram_size=9)
    else:
        pipelines.bert(folder, hf.BertModel)
    return folder


def load(folder, kind, weights=Weights.EXACT):
    if kind in ("engine", "fallback"):
        return closing(load_generator(EngineSpec(str(folder), EngineOptions(weights, "cpu"))))
    return closing(pipelines.load(folder, kind))


def answer(runtime, kind):
    if kind in ("engine", "fallback"):
        text = fallbacks.ask(runtime).text
        assert text
        return text
    return pipelines.send(runtime, HandlerRequest(b'{"inputs": "a b c"}'))


def pickle_weights(folder, *, shards=1, **options):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return
    files = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def overwrite_weights(folder):
    files = [*folder.rglob("*.safetensors"), *folder.rglob("*.bin")]
    assert files
    for file in files:
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    return files


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_one_answer_which_outlasts_its_files(tmp_path, kind):
    with load(save(tmp_path / "intact", kind), kind) as runtime:
        assert (kind == "fallback") == runtime.details.get("ops", "").startswith("transformers")
        expected = answer(runtime, kind)
    for i, pickling in enumerate([None, {}, {"shards": 2}, {"_use_new_zipfile_serialization": False}]):
        folder = save(tmp_path / str(i), kind)
        if pickling is not None:
            pickle_weights(folder, **pickling)
        with load(folder, kind) as runtime:
            files = overwrite_weights(folder)
            assert answer(runtime, kind) == expected
            for file in files:
                os.truncate(file, 0)
            assert answer(runtime, kind) == expected


def test_the_scales_of_a_quantised_checkpoint_outlast_its_file(tmp_path):
    kind, config = "feature-extraction", pipelines.TEXT | {"hidden_size": 64, "intermediate_size": 64}
    pipelines.save(tmp_path / "floats", hf.BertModel, hf.BertConfig(**config))
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = hf.BertModel.from_pretrained(tmp_path / "floats", quantization_config=nf4, device_map="cpu")
    for part in (model, pipelines.tokenizer()):
        part.save_pretrained(folder := tmp_path / "nf4")
    with load(folder, kind) as runtime:
        expected = answer(runtime, kind)
    with load(folder, kind) as runtime:
        overwrite_weights(folder)
        assert answer(runtime, kind) == expected


def test_a_static_embedding_outlasts_its_file(tmp_path):
    table = st.sentence_transformer.modules.StaticEmbedding(pipelines.tokenizer(), embedding_dim=8)
    (model := st.SentenceTransformer(modules=[table])).save(str(tmp_path), create_model_card=False)
    with load(tmp_path, "sentence-embeddings") as runtime:
        overwrite_weights(tmp_path)
        assert answer(runtime, "sentence-embeddings") == pytest.approx(model.encode("a b c"), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "write"), [("adapter_model.safetensors", save_file), ("adapter_model.bin", torch.save)]
)
def test_a_later_read_gives_the_loaded_values_or_an_error(tmp_path, name, write):
    write({"w": torch.ones(4)}, tmp_path / name)
    replaced = StoredTensors(tmp_path, "adapter_model")
    (tmp_path / name).unlink()
    write({"w": torch.zeros(4)}, tmp_path / name)
    overwritten = StoredTensors(tmp_path, "adapter_model")
    os.truncate(tmp_path / name, 0)
    assert replaced["w"].tolist() == [1] * 4
    with pytest.raises(HandrailError, match="has changed since the model was loaded"):
        overwritten["w"]


class Toucher:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickles_code_never_runs(tmp_path, kind):
    pickle_weights(save(tmp_path, kind))
    torch.save({"weight": Toucher(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(HandrailError, match=r"pytorch_model\.bin .* objects other than tensors"):
        load(tmp_path, kind)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_pickle_is_measured_as_its_safetensors_are(tmp_path, dtype):
    save_file({"weight": torch.zeros(500, 500, dtype=dtype)}, tmp_path / "model.safetensors")
    expected = measure_folder(tmp_path)
    pickle_weights(tmp_path)
    size = measure_folder(tmp_path)
    assert (size.dtype, size.parameters) == (expected.dtype, pytest.approx(250_000, rel=0.01))


def add_hollow_weight(folder, count):
    """A sparse file of `count` bfloat16 zeros, as a second shard."""
    header = json.dumps(
        {"hollow": {"dtype": "BF16", "shape": [count], "data_offsets": [0, 2 * count]}}
    ).encode()
    (file := folder / "hollow.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, file.stat().st_size + 2 * count)
    files = dict.fromkeys(load_file(folder / "model.safetensors"), "real.safetensors") | {"hollow": file.name}
    (folder / "model.safetensors").rename(folder / "real.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(
    ("kind", "share", "width", "remedy"),
    [
        ("engine", 0.7, 2, Weights.INT8),
        ("engine", 1.2, 2, Weights.INT4),
        ("engine", 2, 2, None),
        ("fallback", 0.7, 2, Weights.INT8),
        ("feature-extraction", 0.3, 4, None),
        ("sentence-embeddings", 0.3, 4, None),
    ],
)
def test_weights_that_would_not_fit_are_refused_with_a_format_that_loads(
    tmp_path, kind, share, width, remedy
):
    add_hollow_weight(save(tmp_path, kind), count := int(share * memory_limit_bytes()))
    advice = f"Serve with --weights {remedy.value}, which" if remedy else "Serve a smaller model"
    with pytest.raises(
        HandrailError, match=rf"^Its weights need about {count * width / 2**30:.1f} GiB .*{advice}.*$"
    ):
        load(tmp_path, kind)
    if remedy:
        with load(tmp_path, kind, remedy) as runtime:
            assert runtime.details["weights"] == remedy.value
            assert fallbacks.ask(runtime)[-1].generated_tokens > 1
