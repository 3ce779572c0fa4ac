"""Tiny ONNX and TorchScript models, written into Triton repositories."""

import textwrap
import warnings

import onnx
import onnx.parser
import torch

from tests.support.servers import write_files


def tensor(role, name, data_type="FP32", dims="[2]", more=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}\n'


def write_onnx(folder, graph, config=None, file="1/model.onnx", **saving):
    """`graph` is in ONNX's text syntax, after the graph's name."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> graph {graph}')
    for one in model.graph.initializer:  # only raw data can be stored outside the file
        one.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(one), one.name))
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / file, **saving)
    return write_files(folder, {} if config is None else {"config.pbtxt": config})


def write_torchscript(folder, forward, config):
    """`forward` is the method's source, after `self`. The module has a buffer `totals` of four zeros."""
    module = type("Net", (torch.nn.Module,), {})()  # torch compiles each class once
    module.register_buffer("totals", torch.zeros(4, 1))
    (folder / "1").mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):  # torch now prefers another format
        script = torch.jit.script(module)
        script.define(f"def forward(self, {textwrap.dedent(forward)}\n")
        torch.jit.save(script, folder / "1/model.pt")
    return write_files(folder, {"config.pbtxt": f'backend: "pytorch"\n{config}'})
