"""The rules of `handrail check`. In each sample, a comment marks every line that must have a finding."""

import textwrap
from dataclasses import replace

import pytest

from handrail.check.analysis import ModelCode
from handrail.check.code import check_code
from handrail.check.findings import Kind, Severity
from handrail.check.machine import Conditions, Machine
from tests.support.marks import assert_as_marked
from tests.support.servers import write_files

HERE = Conditions(Machine(memory_bytes=20 * 2**30))
HEAD = "import os, tempfile, requests, torch, transformers as tf\nfrom pathlib import Path\n"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no-cache"))


def handler(load="pass", call="pass", top=""):
    load, call = (textwrap.indent(part, " " * 8) for part in (load, call))
    methods = f"    def __init__(self, path=''):\n{load}\n    def __call__(self, data):\n{call}\n"
    return f"{HEAD}{top}\nclass EndpointHandler:\n{methods}"


@pytest.fixture
def check(tmp_path):
    def check(source, others=None, conditions=HERE):
        files = {"handler.py": source, **(others or {})}
        write_files(tmp_path, files)
        findings = check_code(ModelCode(tmp_path / "handler.py", "EndpointHandler", tmp_path), conditions)
        assert_as_marked(files, tmp_path, findings)
        return findings

    return check


@pytest.mark.parametrize(
    "load",
    [
        "x.cuda()  # error cuda",
        "x.to('cuda:1', torch.half)  # error cuda",
        "x.to(0)  # error cuda",
        "self.device = torch.device('cuda')  # error cuda\nx.to(self.device)\ny.to(self.device)",
        "torch.zeros(1, device=os.getenv('WHERE', 'cuda'))  # error cuda",
        "torch.load(f, 'cuda')  # error cuda",
        "options = {'device_map': {'': 0}}  # error cuda\nM.from_pretrained(path, **options)",
        "torch.cuda.synchronize()  # error cuda",
        "try:\n    x.cuda()  # error cuda\nexcept Exception as e:\n    print(e)",
        "if path:\n    x.cuda()  # error cuda",
        "assert torch.cuda.is_available()  # error cuda",
        "if not torch.cuda.is_available():  # error cuda\n    raise OSError",
        "M.from_pretrained(path, attn_implementation='flash_attention_2')  # error cuda",
        "tf.pipeline('fill-mask', path, device=0)  # warning cuda",
        "with torch.autocast('cuda'): pass  # warning cuda",
        "x.to('cuda' if torch.cuda.is_available() else 'cpu')",
        "tf.pipeline('fill-mask', path, device=0 if torch.cuda.is_available() else -1)",
        "self.gpu = torch.cuda.device_count() > 0\nif self.gpu and path:\n    x.cuda()",
        "d = 'cuda' if torch.cuda.is_available() else 'cpu'\nif d == 'cuda':\n    torch.cuda.synchronize()",
        "d = 'cuda'\nif not torch.cuda.is_available():\n    d = 'cpu'\nx.to(d)",
        "if not torch.cuda.is_available():\n    return\nx.cuda()",
        "try:\n    x.cuda()\nexcept RuntimeError:\n    x.to('cpu')",
        "torch.cuda.empty_cache(); print('cuda'); camera.open(device=0)",
    ],
)
def test_cuda(check, load):
    check(handler(load))


def test_cuda_is_a_warning_beside_a_gpu_and_a_note_under_compat(check):
    check(handler("x.cuda()  # warning cuda"), None, Conditions(replace(HERE.machine, has_cuda=True)))
    check(handler("x.cuda()  # note cuda"), None, replace(HERE, compat=True))


def test_siblings_are_followed_and_code_that_cannot_run_is_not(check):
    others = {
        "config.py": "DEVICE = 'cuda'  # error cuda\nNAME = 'org/model'  # warning hub-id",
        "lib/__init__.py": "from .tools import place as put",
        "lib/tools.py": "import absent_one  # error import\nfrom . import gone\n"
        "def place(x, device='cuda:0'):  # error cuda\n    return x.to(device)\n"
        "def train(x):\n    import absent_two\n    x.cuda()\n"
        "if __name__ == '__main__':\n    train(1)",
        "unused.py": "this is not Python",
        "broken.py": "x = 1\nreturn x  # error syntax",
    }
    top = "import config, broken\nfrom config import NAME\nfrom lib.tools import place"
    check(handler("place(M.from_pretrained(NAME)).to(config.DEVICE)", top=top), others)


@pytest.mark.parametrize(
    ("top", "requirements"),
    [
        ("import json, absent_one.part  # error import", ""),
        ("from .absent import x  # error import", ""),
        ("import absent_one  # error import", "numpy>=1  # absent-one"),
        ("import absent_one  # warning import", "absent-framework"),
        ("if os.name == 'nt':\n    import absent_one  # warning import", ""),
        ("try:\n    import absent_one  # error import\nexcept ImportError:\n    raise", ""),
        ("try:\n    import absent_one\nexcept (OSError, ImportError):\n    absent_one = None", ""),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import absent_one", ""),
        ("import absent_one, cv2, fitz", "Absent.One[x]==1 ; os_name != 'nt'\nopencv-python\nPyMuPDF"),
        ("import absent_one", "git+https://example.invalid/a/absent-one.git@v1"),
    ],
)
def test_imports(check, top, requirements):
    check(handler(top=top), {"requirements.txt": requirements})


def test_a_missing_module_is_named_by_its_distribution(check):
    assert "pymupdf" in check(handler(top="import fitz  # error import"))[0].remedy


@pytest.mark.parametrize(
    "load",
    [
        "self.name = 'org/a'  # warning hub-id\nT.from_pretrained(self.name); M.from_pretrained(self.name)",
        "tf.pipeline('fill-mask', model=os.environ.get('NAME', 'gpt2'))  # warning hub-id",
        "PeftModel.from_pretrained(base, f'org/{\"a\"}')  # warning hub-id",
        "M.from_pretrained(path or 'org/a'); M.from_pretrained(path if path else 'org/a')",
        "M.from_pretrained(os.path.join(path, 'part')); kind = 'image/png'",
        "M.from_pretrained('/repository/part')  # error model-path",
        "M.from_pretrained('part')  # error model-path",
        "M.from_pretrained('org/a-8B', dtype=torch.float32)  # warning hub-id # error model-size",
        "M.from_pretrained('org/a-8B', torch_dtype=torch.bfloat16)  # warning hub-id",
        "M.from_pretrained('org/a-8x7b')  # warning hub-id # error model-size",
        "M.from_pretrained('org/a-13b', quantization_config=q)  # warning hub-id",
        "tf.AutoTokenizer.from_pretrained('org/a-70B')  # warning hub-id",
        "kind = torch.half if torch.cuda.is_available() else torch.float\n"
        "M.from_pretrained('org/a-8B', dtype=kind)  # warning hub-id # error model-size",
    ],
)
def test_models(check, load):
    check(handler(load), {"part/config.json": "{}"})


def test_flags_change_what_is_said_of_a_large_model(check, tmp_path):
    load = "M.from_pretrained('org/a-8B', dtype='float32')"
    check(handler(load), None, replace(HERE, aliases={"org/a-8B": str(tmp_path)}))
    findings = check(handler(f"{load}  # warning hub-id # note model-size"), None, replace(HERE, compat=True))
    assert "29.8 GiB as fp32, going by the '8B' in its name" in findings[1].problem


PROCESSOR = "self.p = tf.AutoProcessor.from_pretrained(path)\n"
PIPELINE = "p = tf.pipeline('text-generation', path)\n"
OUTDATED = [
    PROCESSOR + "self.p(prompt, image)  # error outdated-call",
    PROCESSOR + "self.p(x, images=y)  # error outdated-call",
    "tf.AutoModel.from_pretrained(path, load_in_8bit=False)  # error outdated-call",
    "tf.AutoModel.from_pretrained(path, use_auth_token=True)  # error outdated-call",
    "from transformers import AutoModelForVision2Seq  # error outdated-call",
    "tf.pipeline('summarization', path)  # error outdated-call",
    "tokenizer.encode_plus('a')  # error outdated-call",
    "self.c = tf.GenerationConfig(top_k=3)\nm.generate(x, **self.c.to_dict())  # error outdated-call",
    "c = copy(m.generation_config); self.c = c\nm.generate(x, **self.c.to_dict())  # error outdated-call",
    "o = {**m.generation_config.to_dict(), 'top_k': 3}\nm.generate(x, **o)  # error outdated-call",
    PIPELINE + "o = dict(vars(tf.GenerationConfig.from_pretrained(path)))\np(x, **o)  # error outdated-call",
    PIPELINE
    + "c = m.generation_config; c.temperature = 0\np(x, generation_config=c)  # warning outdated-call",
    "c = tf.GenerationConfig(num_beams=2, num_return_sequences=1)\n"
    "m.generate(x, **c.to_dict())  # warning outdated-call",
]


@pytest.mark.parametrize("load", OUTDATED)
def test_outdated_calls_matter_unless_transformers_4_is_pinned(check, load):
    check(handler(load), {"requirements.txt": "transformers>=4.40"})
    for pin in ("transformers==4.51.3", "transformers[torch] >=4.40, <5"):
        check(handler(load.partition("#")[0]), {"requirements.txt": pin})


def test_a_generation_config_passed_in_todays_ways_is_clean(check):
    calls = "m.generate(x, generation_config=c); m.generate(x, **c.to_diff_dict(), **inputs.to_dict())"
    check(handler(f"c = tf.GenerationConfig(temperature=0)\n{calls}; print(**c.to_dict())"))


def test_the_present_order_of_a_processor_is_clean(check):
    check(handler(PROCESSOR + "self.p(image, prompt); self.p(text=a, images=b); self.p(audio, rate=1)"))


@pytest.mark.parametrize(
    "call",
    [
        "name = '/tmp/a.mp4'  # warning fixed-path\nopen(name, 'wb').write(data); os.remove(name)",
        "x.save(os.path.join(tempfile.gettempdir(), 'a.png'))  # warning fixed-path",
        "(Path('/tmp') / 'a').write_bytes(data)  # warning fixed-path",
        "open('out.wav', mode='w')  # warning fixed-path",
        "run(['ffmpeg', '-i', data, '/tmp/out.wav'])  # warning fixed-path",
        "open(f'/tmp/{uuid4()}.mp4', 'wb'); open('/tmp/labels.txt'); tempfile.mkstemp(dir='/tmp/work')",
        "self.text = data['inputs']  # warning shared-state",
        "text = data['inputs'].strip()\nself.history.append(text)  # warning shared-state",
        "self.model.config.top_k = data.get('k')  # warning shared-state",
        "self.model.set_adapter(data['name'])  # warning shared-state",
        "past = self.history\npast.append(data)  # warning shared-state",
        "if data['loud']:\n    self.mode = 'loud'  # warning shared-state",
        "global SEEN\nSEEN = data  # warning shared-state",
        "SEEN[data['id']] = True  # warning shared-state",
        "SEEN = {}\nSEEN['a'] = data; out = []; out.append(data); torch.add(data, 1)",
        "def inner(): pass\ninner.tag = data",
        "self.count += 1\nif self.model is None:\n    self.model = load()",
        "return [{'error': str(data)}]  # warning returned-error",
        "return {'error': None, 'text': data}",
        "url = data['inputs']['url']\nrequests.get(url)  # warning client-url",
        "requests.get(f'http://{data}/a')  # warning client-url",
        "requests.get(f'https://example.invalid/{data}'); requests.post(self.url, json=data)",
        "if urlparse(data).hostname in self.hosts:\n    requests.get(data)",
    ],
)
def test_requests(check, call):
    check(handler("self.history = []; open('/tmp/once.bin', 'wb')", call, top="SEEN = {}"))


def test_a_request_is_followed_into_functions_and_not_into_its_own_objects(check):
    top = (
        "LAST = []\ndef keep(item):\n    LAST.append(item)  # warning shared-state\n"
        "class Job:\n    def __init__(self, text):\n        self.text = text\n"
        "    def add(self, more):\n        self.text += more"
    )
    check(handler(call="keep(item=data); Job(data).add(data)", top=top))


def test_video_needs_what_nobody_imports(check, monkeypatch):
    load = "self.p = tf.AutoProcessor.from_pretrained('a/SmolVLM2')  # warning hub-id"
    call = "self.p.apply_chat_template([{'type': 'video', 'path': data}])"
    monkeypatch.setattr("handrail.check.imports.is_installed", lambda name: name != "num2words")
    bare = Conditions(replace(HERE.machine, has_ffmpeg=False))
    marks = " # error undeclared-need", " # error undeclared-need # note undeclared-need"
    problems = " ".join(one.problem for one in check(handler(load + marks[0], call + marks[1]), None, bare))
    assert all(name in problems for name in ("num2words", "FFmpeg", "torchcodec"))
    check(handler(load, f"{call} # note undeclared-need"), {"requirements.txt": "torchcodec\nnum2words"})


@pytest.mark.parametrize(
    "source",
    [
        "class Other: pass  # error entry-point",
        "\nclass EndpointHandler:  # error entry-point\n    def call(self, data): pass",
        "\nclass EndpointHandler(:  # error syntax",
        "D = 'cuda'  # error cuda\nclass EndpointHandler:\n    D = 'cpu'\n    def __call__(s, x): x.to(D)",
        "class A:\n    async def __call__(self, data): pass\nclass EndpointHandler(A): pass",
        "class A:\n    def __call__(self, data): pass\nEndpointHandler = A",
        "class EndpointHandler(torch.nn.Module):\n    def forward(self, x): x.cuda()  # error cuda",
    ],
)
def test_the_class(check, source):
    check(source)


@pytest.mark.parametrize(
    "start", ["\ufeff# é\r\n".encode(), "# coding: latin-1 é\r\n".encode("latin-1"), b"x = '\\d'\n"]
)
def test_a_file_is_read_as_python_reads_it(tmp_path, start):
    (file := tmp_path / "handler.py").write_bytes(start + handler("x.cuda()").replace("\n", "\r\n").encode())
    (finding,) = check_code(ModelCode(file, "EndpointHandler", tmp_path), HERE)
    assert (finding.kind, finding.line) == (Kind.CUDA, 7)


@pytest.mark.parametrize("data", [b"x = '\xff'", b"x = 1\0", b"# coding: none\n", b"x = " + b"(" * 999])
def test_a_file_that_python_cannot_read_is_an_error(tmp_path, data):
    (file := tmp_path / "handler.py").write_bytes(data)
    (finding,) = check_code(ModelCode(file, "EndpointHandler", tmp_path), HERE)
    assert (finding.kind, finding.severity) == (Kind.SYNTAX, Severity.ERROR)
