"""`handrail check` on each kind of target, and what it knows of the machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import pytest
from safetensors.numpy import save_file

from handrail.check.findings import Kind
from handrail.check.machine import Conditions, Machine
from handrail.check.targets import check_target
from handrail.core.specs import Weights
from handrail.system import memory
from handrail.worker.runtimes.generate.dry_load import find_path
from tests.support.servers import run_handrail, write_files

CLEAN = "class EndpointHandler:\n    def __call__(self, data):\n        return data\n"
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
COMMIT = "a" * 40
REPOSITORY = {
    "handler.py": "from transformers import AutoModel\nclass EndpointHandler:\n"
    "    def __init__(self, path): AutoModel.from_pretrained(path)\n    def __call__(self, data): pass\n",
    "model.safetensors": "weights",
}


@pytest.fixture(autouse=True)
def _asking_in_this_process(monkeypatch):
    """A child takes seconds to import torch. The tests of the command still start one."""
    monkeypatch.setattr("handrail.check.checkpoints.ask_path", lambda spec, _: find_path(spec))


def checkpoint(folder, config):
    write_files(folder, {"config.json": json.dumps(config)})
    save_file({"weight": numpy.zeros((100, 100), numpy.float16)}, folder / "model.safetensors")
    return folder


def test_a_clean_handler_is_called_clean_and_is_not_run(tmp_path):
    write_files(tmp_path, {"handler.py": f"open({str(tmp_path / 'ran')!r}, 'w')\n{CLEAN}"})
    result = run_handrail("check", tmp_path)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "It is clean: no faults were found.")
    assert [file.name for file in tmp_path.iterdir()] == ["handler.py"]


def test_only_an_error_sets_the_status_and_text_stays_plain(tmp_path):
    write_files(tmp_path, {"handler.py": CLEAN.replace("return data", r"open('[b]é\x1b[2J', 'w').cuda()")})
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONIOENCODING": "ascii"}
    failing = run_handrail("check", tmp_path, env=variables)
    assert failing.returncode == 1
    assert f"{tmp_path}/handler.py:3: error: .cuda()" in failing.stdout
    assert r"'[b]\xe9\x1b[2J'" in failing.stdout
    assert run_handrail("check", tmp_path, "--compat", env=variables).returncode == 0


def test_bad_arguments_are_named(tmp_path):
    assert "does not exist" in run_handrail("check", tmp_path / "absent").stderr
    assert "must be a folder" in run_handrail("check", tmp_path, "--alias", "a/b=absent").stderr
    checkpoint(tmp_path, {"architectures": ["BertForTokenClassification"]})
    assert "--compat applies to" in run_handrail("check", tmp_path, "--compat").stderr
    told = run_handrail("check", checkpoint(tmp_path, LLAMA), "--weights", "int4").stdout
    assert "through fused layers." in told
    assert "GiB as int4" in told
    write_files(tmp_path, {"handler.py": CLEAN})
    assert "--weights applies to" in run_handrail("check", tmp_path, "--weights", "int4").stderr


@pytest.mark.parametrize(
    ("config", "way", "enough_bytes"),
    [
        (LLAMA, "on the engine, through fused layers.", 23_000),
        (LLAMA | {"hidden_act": "relu"}, "modules, as the fused layers do not implement", 23_000),
        (LLAMA | {"num_beams": 4}, "generate(), as the engine does not implement this model's num_", 23_000),
        ({"model_type": "t5"}, "generate(), as the engine does not implement this model's arch", 23_000),
        ({"model_type": "bloom"}, "generate(), as this model computes attention with its own", 23_000),
        ({"model_type": "llama4_text"}, "only the start can tell", 23_000),
        ({"model_type": "gpt2", "n_layer": 2}, "modules, as there are no fused layers for gpt2", 23_000),
        ({"architectures": ["BertForTokenClassification"]}, "by the token-classification pipeline", 45_000),
    ],
)
def test_a_checkpoint_is_told_its_way_and_whether_it_fits(tmp_path, config, way, enough_bytes):
    folder = str(checkpoint(tmp_path, config))
    roomy = check_target(folder, Conditions(Machine(enough_bytes)))
    assert way in roomy.facts[0]
    assert not roomy.findings
    (finding,) = check_target(folder, Conditions(Machine(enough_bytes - 2000))).findings
    assert finding.kind is Kind.MODEL_SIZE
    assert "going by its files" in finding.problem


@pytest.mark.parametrize(
    ("weights", "has_x86_kernels", "form"),
    [(Weights.AUTO, True, "in 16 bits"), (Weights.AUTO, False, "as fp32"), (Weights.INT8, True, "as int8")],
)
def test_a_checkpoint_is_sized_in_the_format_that_it_will_have(tmp_path, weights, has_x86_kernels, form):
    conditions = Conditions(Machine(2**30, has_x86_kernels=has_x86_kernels), weights=weights)
    assert f"GiB {form}," in check_target(str(checkpoint(tmp_path, LLAMA)), conditions).facts[1]


def test_a_checkpoints_own_code_is_named_and_never_run(tmp_path, monkeypatch):
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}}
    write_files(
        checkpoint(tmp_path, LLAMA | own | {"architectures": ["Own"]}), {"own.py": "raise SystemExit"}
    )
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "0")
    (finding,) = check_target(str(tmp_path), Conditions(Machine(2**30))).findings
    assert "--trust-remote-code" in finding.problem
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    assert (
        "through transformers' generate()" in check_target(str(tmp_path), Conditions(Machine(2**30))).facts[0]
    )


def test_an_adapter_is_measured_by_its_base(tmp_path):
    base = checkpoint(tmp_path / "base", LLAMA)
    write_files(tmp_path, {"tuned/adapter_config.json": '{"base_model_name_or_path": "org/base"}'})
    report = check_target(str(tmp_path / "tuned"), Conditions(Machine(10_000), {"org/base": str(base)}))
    assert "with the adapter" in report.facts[0]
    assert "--weights int4" in report.findings[0].remedy


@pytest.mark.parametrize(("config", "faults"), [('backend: "python"', []), ("nonsense {", [Kind.TARGET])])
def test_a_triton_models_code_is_checked_even_if_its_configuration_is_wrong(tmp_path, config, faults):
    code = """\
        import triton_python_backend_utils as pb_utils
        class TritonPythonModel:
            def execute(self, requests):
                try:
                    for request in requests:
                        self.last = request
                except Exception:
                    return [pb_utils.InferenceResponse([]), pb_utils.InferenceResponse([], error=1)]
    """
    tensors = "\n".join(
        f'{side} {{ name: "A" data_type: TYPE_FP32 dims: 1 }}' for side in ("input", "output")
    )
    write_files(tmp_path, {"m/1/model.py": code, "m/config.pbtxt": f"{tensors}\n{config}"})
    findings = check_target(str(tmp_path), Conditions(Machine(2**30))).findings
    assert [one.kind for one in findings] == [*faults, Kind.SHARED_STATE, Kind.RETURNED_ERROR]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := self.path.partition("?")[0])
        listing = [
            {"type": "file", "path": name, "size": len(text), "oid": "b" * 40}
            for name, text in REPOSITORY.items()
        ]
        info = {"id": "org/big", "sha": COMMIT, "siblings": [{"rfilename": name} for name in REPOSITORY]}
        info["safetensors"] = {"parameters": {"BF16": 2**50}, "total": 2**50}
        body = REPOSITORY.get(path.rpartition("/")[2]) or json.dumps(listing if "/tree/" in path else info)
        self.send_response(200)
        for header in [("Content-Length", len(body)), ("ETag", '"e"'), ("X-Repo-Commit", COMMIT)]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))

    do_HEAD = do_GET  # noqa: N815


def test_a_hub_repository_is_checked_without_its_weights_and_leaves_no_cache(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        variables |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "CUDA_VISIBLE_DEVICES": ""}
        result = run_handrail("check", "org/big", env=variables)
        misfit = run_handrail("check", "org/big", "--weights", "int4", env=variables)
        hub.shutdown()
    assert "--weights applies to checkpoints" in misfit.stderr
    assert "org/big/handler.py:3: error: The model in this folder needs" in result.stdout, result.stderr
    assert "going by the Hub's metadata" in result.stdout
    assert not any(path.endswith(".safetensors") for path in hub.paths)
    assert not list(tmp_path.glob("models--*"))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "8192"}),
        ("5:cpu:/c\n4:memory:/on/host", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, groups, files):
    assert memory.memory_limit_bytes(tmp_path) > 2**20
    write_files(tmp_path, {"proc/self/cgroup": groups})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert memory.memory_limit_bytes(tmp_path) == 4096
