"""Writes the models in int8 for ONNX Runtime and OpenVINO, each by its makers' recipe for transformers."""

import sys
from pathlib import Path
from typing import Any

import nncf  # type: ignore[import-not-found]
import onnx
import openvino  # type: ignore[import-not-found]
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel, AutoTokenizer

from benchmarks.encoders.texts import MODELS, checkpoint, make_texts

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_CALIBRATION_TEXTS = 48


class HiddenStates(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        """The mask is built here, as transformers would leave it out of a trace with no padding."""
        mask = (1.0 - attention_mask[:, None, None, :].float()) * -10000.0
        hidden = self.model.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        return self.model.encoder(hidden, attention_mask=mask)[0]


def _fused_graph(model: Any) -> Any:
    """In ONNX Runtime's own fused operators. Its optimizer does not find attention in transformers 5's."""
    nodes: list[Any] = []
    constants: list[Any] = []
    config = model.config

    def add(kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = [one if isinstance(one, str) else f"{len(nodes)}.in{at}" for at, one in enumerate(inputs)]
        pairs = (pair for pair in zip(inputs, names, strict=True) if not isinstance(pair[0], str))
        constants.extend(onnx.numpy_helper.from_array(one.detach().numpy(), name) for one, name in pairs)
        results = [f"{len(nodes)}.out{at}" for at in range(outputs)]
        domain = "" if kind == "MatMul" else "com.microsoft"
        nodes.append(
            onnx.helper.make_node(kind, names, results, str(len(nodes)), domain=domain, **attributes)
        )
        return results if outputs > 1 else results[0]

    def project(rows: str, skip: str, output: Any) -> Any:
        norm, product = output.LayerNorm, add("MatMul", rows, output.dense.weight.T)
        terms = product, skip, norm.weight, norm.bias, output.dense.bias
        return add("SkipLayerNormalization", *terms, epsilon=config.layer_norm_eps)

    own = model.embeddings
    tables = (one.weight for one in (own.word_embeddings, own.position_embeddings, own.token_type_embeddings))
    terms = "input_ids", "token_type_ids", *tables, own.LayerNorm.weight, own.LayerNorm.bias, "attention_mask"
    hidden, lengths = add("EmbedLayerNormalization", *terms, outputs=2, epsilon=config.layer_norm_eps)
    for layer in model.encoder.layer:
        parts = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        weight, bias = torch.cat([part.weight for part in parts]).T, torch.cat([part.bias for part in parts])
        mixed = add("Attention", hidden, weight, bias, lengths, num_heads=config.num_attention_heads)
        hidden, up = project(mixed, hidden, layer.attention.output), layer.intermediate.dense
        hidden = project(add("BiasGelu", add("MatMul", hidden, up.weight.T), up.bias), hidden, layer.output)
    describe, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = [describe(name, types.INT32, ["texts", "tokens"]) for name in INPUTS]
    graph = onnx.helper.make_graph(nodes, "bert", inputs, [describe(hidden, types.FLOAT, None)], constants)
    sets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=sets, ir_version=8)


def export_onnx(name: str, file: Path) -> None:
    """Quantised dynamically."""
    graph = _fused_graph(AutoModel.from_pretrained(checkpoint(name)))
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # shape inference lacks the fused operators
    quantize_dynamic(graph, file, ["MatMul", "Attention"], per_channel=True, extra_options=types)


def export_openvino(name: str, file: Path) -> None:
    """Quantised statically, with SmoothQuant."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder := checkpoint(name))
    encodings = (tokenizer(text, return_tensors="pt") for text in make_texts(_CALIBRATION_TEXTS, seed=1))
    samples = [[encoding[key].int() for key in INPUTS] for encoding in encodings]
    module, shapes = HiddenStates(AutoModel.from_pretrained(folder)).eval(), [[-1, -1]] * len(INPUTS)
    model = openvino.convert_model(module, example_input=samples[0], input=shapes)
    dataset = nncf.Dataset(samples, lambda sample: [tensor.numpy() for tensor in sample])
    kind = nncf.ModelType.TRANSFORMER
    openvino.save_model(nncf.quantize(model, dataset, model_type=kind, subset_size=len(samples)), file)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        for suffix, export in ((".onnx", export_onnx), (".xml", export_openvino)):
            if not (file := folder / f"{name}{suffix}").exists():
                with torch.no_grad():
                    export(name, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
