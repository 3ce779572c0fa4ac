"""`--compat` in real workers that see no GPU. One handler runs the code that each request sends it."""

import json

import pytest

from tests.support.checkpoints import save_tiny_llava, tiny_llama
from tests.support.servers import run_handrail, serve, write_files

NO_GPU = ("--env", "CUDA_VISIBLE_DEVICES=", "--env", "HF_HUB_OFFLINE=1")
HANDLER = """\
    import io, pickle
    from concurrent.futures import ThreadPoolExecutor
    from unittest import mock
    import torch, transformers
    from PIL import Image
    from transformers import AutoModelForCausalLM, pipeline
    import parts

    class EndpointHandler:
        def __init__(self, path):
            self.processor = transformers.AutoProcessor.from_pretrained("example/llava")

        def __call__(self, data):
            *steps, result = data["inputs"].split("\\n")
            scope = dict(globals(), processor=self.processor, picture=Image.new("RGB", (40, 50)))
            scope["load"] = lambda **options: AutoModelForCausalLM.from_pretrained("example/llama", **options)
            exec("\\n".join(steps), scope)
            return eval(result, scope)
"""
PARTS = """\
    import torch

    def moved():
        return torch.ones(2).cuda()

    def scripted(x: torch.Tensor):
        return x.to(torch.float64) + torch.ones(2, device=x.device)
"""
TRITON_MODEL = """\
    import torch
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            try:
                self.ones = torch.ones(1, device="cuda")
            except Exception as error:
                raise RuntimeError("no model") from error

        def execute(self, requests):
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", self.ones.numpy())]) for _ in requests]
"""
TRITON_CONFIG = """
    input [{ name: "X" data_type: TYPE_FP32 dims: [1] }]
    output [{ name: "Y" data_type: TYPE_FP32 dims: [1] }]
"""


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("compat"), {"handler.py": HANDLER, "parts.py": PARTS})
    save_tiny_llava(folder / "llava")
    tiny_llama(hidden_size=64, intermediate_size=128, num_attention_heads=4).save_pretrained(folder / "llama")
    aliases = [f"--alias=example/{name}={folder / name}" for name in ("llava", "llama")]
    return [folder, *aliases, *NO_GPU]


@pytest.fixture(scope="module")
def server(arguments):
    with serve(*arguments, "--compat") as server:
        yield server


def evaluate(server, code):
    response = server.client.post("/", json={"inputs": code})
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    "code",
    [
        "torch.ones(2).to('cuda')",
        "torch.ones(2).to('cuda:1', torch.float16, non_blocking=True)",
        "torch.ones(2).to(0)",
        "torch.ones(2).to(device=torch.device('cuda'))",
        "torch.ones(2).pin_memory().cuda(0, non_blocking=True)",
        "torch.tensor([1, 1], device='cuda')",
        "torch.ones(2, pin_memory=True)",
        "torch.ones_like(torch.zeros(2), device=0)",
        "torch.zeros(1).new_ones(2, device='cuda')",
        "torch.cuda.FloatTensor([1, 1])",
        "torch.nn.LayerNorm(2).cuda().weight",
        "torch.nn.LayerNorm(2).to(0).weight",
        "torch.nn.LayerNorm(2, device='cuda').weight",
        "torch.ones(2, device=torch.cuda.current_device())",
        "ThreadPoolExecutor().submit(lambda: torch.ones(2, device='cuda').to('cuda')).result()",
        "with torch.device('cuda'): x = torch.ones(2)\nx",
        "with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()): x = torch.ones(2)\nx",
        "torch.cuda.set_device(0); torch.cuda.synchronize(); torch.cuda.empty_cache()\ntorch.ones(2)",
        "f = io.BytesIO(); torch.save(torch.ones(2), f); f.seek(0)\ntorch.load(f, map_location='cuda')",
        "f = io.BytesIO(); torch.save(torch.ones(2), f); f.seek(0)\ntorch.load(f, lambda s, _: s.cuda(0))",
        "f = io.BytesIO()\n"
        "with mock.patch('torch.serialization.location_tag', lambda _: 'cuda:0'):\n"
        "    torch.save(torch.ones(2), f)\n"
        "torch.load(io.BytesIO(f.getvalue()))",
    ],
)
def test_each_spelling_of_cuda_gives_a_tensor(server, code):
    assert evaluate(server, code) == [1, 1]


@pytest.mark.parametrize(
    "code",
    [
        "not torch.cuda.is_available() and torch.cuda.device_count() == 0",
        "torch.rand(3, device='cuda', generator=torch.Generator('cuda').manual_seed(1))"
        ".equal(torch.rand(3, generator=torch.Generator().manual_seed(1)))",
        "isinstance(torch.default_generator, torch.Generator)",
        "with torch.autocast('cuda'): x = torch.ones(2, 2) @ torch.ones(2, 2)\nx.dtype is torch.float16",
        "with torch.cuda.amp.autocast(dtype=torch.bfloat16): x = torch.ones(2, 2) @ torch.ones(2, 2)\n"
        "x.dtype is torch.bfloat16",
        "a, b = torch.cuda.Event(), torch.cuda.Event(); b.record(); a.record()\nb.elapsed_time(a) > 0",
        "with torch.device('meta'): x = torch.ones(2)\nx.is_meta and torch.ones(2).to('meta').is_meta",
        "torch.jit.script(parts.scripted)(torch.ones(2)).tolist() == [2, 2]",
        "torch.compile(parts.scripted, backend='eager', fullgraph=True)(torch.ones(2)).tolist() == [2, 2]",
        "pickle.loads(pickle.dumps(torch.ones)) is torch.ones",
    ],
)
def test_torch_keeps_its_meaning(server, code):
    assert evaluate(server, code) is True


@pytest.mark.parametrize(
    "code",
    [
        "load(device_map='cuda')",
        "load(device_map=0)",
        "load(device_map={'': 'cuda:0'})",
        "load(device_map='auto', max_memory={0: '1GiB', 'cpu': '1KiB'})",
        "load().cuda()",
        "pipeline('text-generation', load(), tokenizer=processor.tokenizer, device='cuda').model",
        "pipeline('text-generation', 'example/llama', tokenizer=processor.tokenizer, device=0).model",
    ],
)
def test_a_model_placed_on_cuda_computes_as_usual(server, code):
    steps = f"model = {code}; ids = torch.tensor([[3, 4]])\n"
    assert evaluate(server, steps + "model(ids.cuda()).logits.cpu().allclose(load()(ids).logits, atol=1e-3)")


def test_safetensors_loads_onto_cuda(server, arguments):
    file = str(arguments[0] / "llama/model.safetensors")
    code = f"from safetensors.torch import load_file\nlen(load_file({file!r}, device='cuda'))"
    assert evaluate(server, code) == 21


@pytest.mark.parametrize(
    "call",
    [
        "'<image> hi', picture",
        "['<image> hi'], [picture]",
        "'<image> hi', images=picture",
        "picture, '<image> hi'",
    ],
)
def test_a_processor_takes_either_order(server, call):
    expected = evaluate(server, "dict(processor(text='<image> hi', images=picture, return_tensors='pt'))")
    assert evaluate(server, f"dict(processor({call}, return_tensors='pt'))") == expected


def test_a_picture_given_by_path_is_not_taken_for_text(server, tmp_path):
    steps = f"file = {str(tmp_path / 'a.png')!r}; picture.save(file)\n"
    calls = "processor(file, '<image>'), processor('<image>', file), processor(picture, '<image>')"
    first, second, expected = evaluate(server, f"{steps}[result.input_ids for result in ({calls})]")
    assert first == second == expected


@pytest.mark.parametrize(
    ("options", "layer"),
    [
        ("load_in_4bit=True", "Linear4bit"),
        ("load_in_8bit=True", "Linear8bitLt"),
        ("load_in_8bit=False", "Linear"),
    ],
)
def test_the_old_quantising_options_work(server, options, layer):
    steps = f"model = load({options}, device_map=0); model(torch.tensor([[3, 4]]))\n"
    assert evaluate(server, steps + "type(model.model.layers[0].mlp.up_proj).__name__") == layer


WHOLE_CONFIG = "config = transformers.GenerationConfig(max_new_tokens=4, num_return_sequences=1)\n"


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("model.generate(ids, **config.to_dict())", ""),
        ("model.generate(ids, **vars(config) | {'num_beams': 2})", "num_beams=2"),
        ("model.generate(ids, **config.to_dict() | {'do_sample': True})", "do_sample=True, top_k=50"),
        ("model.generate(ids, max_new_tokens=4, generation_kwargs={}, _commit_hash='a')", ""),
        ("model.generate(ids, max_new_tokens=4, do_sample=True, top_k=None)", "do_sample=True, top_k=0"),
    ],
)
def test_a_whole_generation_config_has_the_old_defaults(server, call, options):
    steps = f"{WHOLE_CONFIG}model = load(); ids = torch.tensor([[3, 4]]); torch.manual_seed(0)\n"
    expected = evaluate(server, f"{steps}model.generate(ids, max_new_tokens=4, {options})")
    assert evaluate(server, steps + call) == expected


def test_a_pipeline_given_a_whole_generation_config_is_greedy(server):
    steps = (
        f"{WHOLE_CONFIG}config.temperature = 0; model = load()\n"
        "model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)\n"
        "make = lambda **more: pipeline('text-generation', model, tokenizer=processor.tokenizer, **more)\n"
        "[make()('hi', max_new_tokens=4, do_sample=False), make()('hi', **config.to_dict()), "
        "make()('hi', generation_config=config), make(generation_config=config)('hi')]"
    )
    expected, *answers = evaluate(server, steps)
    assert answers == [expected] * 3


def test_further_quantising_options_are_kept(server):
    code = "load(load_in_4bit=True, bnb_4bit_quant_type='nf4').model.layers[0].mlp.up_proj.weight.quant_type"
    assert evaluate(server, code) == "nf4"


@pytest.mark.parametrize(
    ("options", "bytes_per_weight", "dtype"),
    [
        ("", 4, "bfloat16"),
        ("torch_dtype=torch.float32", 4, "bfloat16"),
        ("dtype='float32'", 4, "bfloat16"),
        ("dtype=torch.float16", 4, "float16"),
        ("dtype=torch.float32", 5, "float32"),
    ],
)
def test_only_fp32_that_would_not_fit_becomes_bf16(server, options, bytes_per_weight, dtype):
    code = (
        "from handrail.system import memory\n"
        f"limit = load().num_parameters() * {bytes_per_weight}\n"
        "with mock.patch.multiple(memory, memory_limit_bytes=lambda: limit, resident_bytes=lambda: 0):\n"
        f"    model = load({options})\n"
        "str(model.dtype)"
    )
    assert evaluate(server, code) == f"torch.{dtype}"


def test_a_fix_is_logged_once_with_the_users_line(server):
    evaluate(server, "[parts.moved(), parts.moved(), print('moved twice')]")
    server.wait_for_log("moved twice")
    assert server.log.count("--compat: parts.py:4: there is no CUDA") == 1


def test_without_the_flag_the_log_suggests_it_and_a_pin_once_and_the_client_is_not_told(arguments):
    removed = "processor.tokenizer.encode_plus('a')"
    with serve(*arguments) as server:
        for code in (
            "processor('<image>', picture)",
            "parts.moved()",
            removed,
            removed,
            "print('done') or 1 / 0",
        ):
            response = server.client.post("/", json={"inputs": code})
            assert response.status_code == 400
            assert "--compat" not in response.text
        server.wait_for_log("ZeroDivisionError")
        assert server.log.count("--compat") == server.log.count("transformers<5") == 1
        assert "processor(text, image)" in server.log


def test_a_triton_model_fails_with_the_suggestion_and_loads_with_the_flag(tmp_path):
    model = write_files(tmp_path / "m", {"config.pbtxt": TRITON_CONFIG, "1/model.py": TRITON_MODEL})
    body = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [0]}]})
    failed = run_handrail("run", model, "--data", body, *NO_GPU)
    assert "no model\nThis code asks for CUDA, and there is none: --compat" in failed.stderr
    cured = run_handrail("run", model, "--data", body, "--compat", *NO_GPU)
    assert json.loads(cured.stdout)["outputs"][0]["data"] == [1]
    assert "--compat: 1/model.py:7:" in cured.stderr


def test_the_flag_imports_no_library(tmp_path):
    handler = """
        import sys
        class EndpointHandler:
            def __call__(self, data):
                return sorted(sys.modules.keys() & {"torch", "transformers", "sys"})
    """
    write_files(tmp_path, {"handler.py": handler})
    assert json.loads(run_handrail("run", tmp_path, "--compat", "--prompt", "x").stdout) == ["sys"]
