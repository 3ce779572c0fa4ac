"""What a server does with a repository from its start: modes, failures, ports and environments."""

import json
import os
import re
import shutil
import site
import sysconfig
import tarfile
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import pytest
import tritonclient.grpc as triton_grpc

from tests.support.servers import has_ended, run_handrail, serve, wait_until, write_files
from tests.support.triton_actors import actor, evaluate
from tests.support.triton_repositories import (
    answerers,
    index,
    model_code,
    readiness,
    request_body,
    write_ensemble,
    write_model,
)
from tests.support.wheels import write_wheel

HANDLER = """
    class EndpointHandler:
        def __init__(self, path): ...
        def __call__(self, data): return "handled"
"""


def failure_of(*arguments):
    result = run_handrail("serve", *arguments, "--port", "0", timeout_s=120)
    assert result.returncode == 1
    return result.stderr.rpartition("error: ")[2]


def test_the_rest_is_served_on_three_ports_when_errors_do_not_stop_the_start(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write_model(first / "good", config="instance_group { kind: KIND_GPU }")
    write_model(first / "twin")
    write_model(second / "twin")
    write_files(second, {"vision/1/model.plan": ""})
    write_ensemble(second / "whole", "good", "vision")
    flags = [
        f"--model-repository={first}",
        "--model-store",
        second,
        "--compat",
        "--env=CUDA_VISIBLE_DEVICES=",
    ]
    assert re.search(r"named 'twin'.*tensorrt.*--exit-on-error=false", failure_of(*flags), re.DOTALL)
    with serve(*flags, "--exit-on-error=false") as server:
        assert ([*answerers(server, "good")], readiness(server)) == (["good"], [400, 503])
        assert "2 models are named 'twin'" in index(server, "twin")[0][-1]
        assert 'backend "tensorrt"' in index(server, "whole")[0][-1]
        assert server.client.post("/v2/repository/models/good/unload").status_code == 503
        assert re.search(r"loopback only.*--compat runs the instance_group", server.log, re.DOTALL)
        with triton_grpc.InferenceServerClient(server.wait_for_log(r"gRPC is at (\S+)\.")[1]) as client:
            assert (client.is_model_ready("good"), client.is_model_ready("twin")) == (True, False)
        metrics = httpx.get(server.wait_for_log(r"http://\S+/metrics")[0], trust_env=False)
        assert 'nv_inference_count{model="good",version="1"} 1' in metrics.text


def test_explicit_mode_starts_what_is_named_beside_a_handler(tmp_path):
    write_files(tmp_path, {"greeter/handler.py": HANDLER, "models/unread/config.pbtxt": "nonsense"})
    hooked = f"{model_code(0)}\n    auto_complete_config = staticmethod(lambda config: 1 / 0)"
    write_files(write_model(tmp_path / "models/named"), {"1/model.py": hooked})
    write_model(tmp_path / "models/broken", "1 / 0")
    flags = ["--model-control-mode=explicit", "--load-model=named", "--load-model=broken"]
    flags += ["--exit-on-error=false", "--strict-readiness=false", "--disable-auto-complete-config"]
    with serve(tmp_path / "greeter", tmp_path / "models", *flags) as server:
        assert [index(server, name) for name in ("greeter", "named", "unread")] == [[("1", "READY")]] * 2 + [
            [()]
        ]
        assert (index(server, "broken")[0][1], readiness(server)) == ("UNAVAILABLE", [200, 200])
        assert "stays loaded" in server.client.post("/v2/repository/models/greeter/unload").text
        assert server.client.post("/", json={"inputs": ""}).json() == "handled"


def test_while_the_start_goes_on_clients_may_load_and_calls_between_models_wait(tmp_path):
    (gate := tmp_path / "gate").touch()
    held = f"""
        class TritonPythonModel(Actor):  # with a base, it may have a hook, so its tensors are not yet known
            def initialize(self, args):
                while os.path.exists("{gate}"):
                    time.sleep(0.01)
    """
    write_files(tmp_path, actor("caller") | actor("held", held))
    write_model(tmp_path / "later")
    call = """pb_utils.InferenceRequest(
        model_name="held", requested_output_names=[], inputs=[pb_utils.Tensor("ACT", np.array(["[say(1)]"]))]
    ).exec().has_error()"""
    flags = ["--model-control-mode=explicit", "--load-model=caller", "--load-model=held"]
    with ThreadPoolExecutor() as threads, serve(tmp_path, *flags, wait=False) as server:
        assert server.client.post("/v2/repository/models/later/load").status_code == 200
        assert server.client.post("/v2/repository/models/caller/unload").status_code == 503
        wait_until(lambda: index(server, "caller") == [("1", "READY")])
        has_error = threads.submit(evaluate, server, "caller", call)
        wait_until(lambda: has_error.done() or "inf_queue_size 1" in server.client.get("/metrics").text)
        gate.unlink()
        assert has_error.result() is False


def test_a_load_runs_an_edit_that_pythons_bytecode_check_would_miss(tmp_path):
    code = write_model(tmp_path / "net", "'old'") / "1/model.py"
    flags = ["--model-control-mode=explicit", "--load-model=net"]
    with serve(tmp_path, *flags, "--env=PYTHONDONTWRITEBYTECODE=", "--env=PYTHONPYCACHEPREFIX=") as server:
        second_ns = code.stat().st_mtime_ns // 10**9 * 10**9
        write_model(tmp_path / "net", "'new'")
        (bytecode,) = code.parent.glob("__pycache__/model.*.pyc")
        for file, offset_ns in ((bytecode, 10**8), (code, 2 * 10**8)):
            os.utime(file, ns=(second_ns, second_ns + offset_ns))
        server.client.post("/v2/repository/models/net/load")
        assert [*answerers(server, "net")] == ["new"]


def test_poll_mode_follows_the_files(tmp_path):
    models = write_model(tmp_path / "models/steady").parent
    write_model(models / "edited", "'old'")
    write_model(models / "deleted")
    write_model(tmp_path / "added")
    with serve(
        "--model-repository", models, "--model-control-mode=poll", "--repository-poll-secs=1"
    ) as server:
        steady = answerers(server, "steady")
        (tmp_path / "added").rename(models / "added")
        write_model(models / "edited", "'newer'", version=2)
        shutil.rmtree(models / "deleted")
        wait_until(
            lambda: index(server, "added") == [("1", "READY")] and "newer" in answerers(server, "edited")
        )
        wait_until(lambda: index(server, "deleted") == [("1", "UNAVAILABLE", "unloaded")])
        assert (answerers(server, "steady"), readiness(server)) == (steady, [200, 200])
        assert server.client.post("/v2/repository/models/steady/load").status_code == 503


def test_an_edit_reloads_a_model_and_a_signal_ends_a_load_that_hangs(tmp_path):
    write_model(tmp_path / "edited", "'old'")
    write_model(tmp_path / "stuck", "print('stuck in', os.getpid(), '.') or time.sleep(600)")
    with serve(tmp_path, "--model-control-mode=explicit", "--load-model=edited", "--reload") as server:
        write_model(tmp_path / "edited", "'newer'")
        wait_until(lambda: "newer" in answerers(server, "edited"))
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v2/repository/models/stuck/load")
            pid = int(server.wait_for_log(r"stuck in (\d+) \.")[1])
            assert (index(server, "stuck"), readiness(server)) == ([("1", "LOADING")], [400, 503])
        server.process.terminate()
        assert (server.process.wait(60), has_ended(pid), "Traceback" in server.log) == (0, True, False)


def test_each_model_runs_in_its_own_environment(tmp_path):
    models, prefix = tmp_path / "models", "os.sys.prefix"
    parameter = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "%s" } }'
    venv.create(own := tmp_path / "own", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(own)}))
    (packages / "numpy.pth").write_text("\n".join(site.getsitepackages()))
    write_model(models / "folder", prefix, parameter % own)
    write_model(models / "packed", prefix, parameter % "$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    with tarfile.open(models / "packed/env.tar.gz", "w:gz") as archive:
        archive.add(own, ".")
    write_model(models / "listed", "__import__('tiny').__version__")
    write_files(models / "listed", {"requirements.txt": str(write_wheel(tmp_path / "wheels", "tiny", "0.7"))})
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": "/dev/null"}
    with serve(models, env=env) as server:
        assert [*answerers(server, "folder"), *answerers(server, "listed")] == [str(own), "0.7"]
        (unpacked,) = answerers(server, "packed")
        assert unpacked.startswith(str(tmp_path / "cache"))
    again = run_handrail("run", models / "packed", "--data", json.dumps(request_body()), env=env)
    assert (unpacked in again.stdout, "Unpacking" in again.stderr) == (True, False)
    (models / "packed/env.tar.gz").write_text("a Git LFS pointer")
    assert "cannot be unpacked" in run_handrail("run", models / "packed", "--data", "{}", env=env).stderr


def test_run_takes_an_ensembles_folder_and_finds_its_members_beside_it(tmp_path):
    write_model(tmp_path / "member")
    write_files(tmp_path, {"unrelated/config.pbtxt": "nonsense"})
    result = run_handrail(
        "run", write_ensemble(tmp_path / "whole", "member"), "--data", json.dumps(request_body())
    )
    assert re.search(r'"model_name":"whole".* member:', result.stdout), result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{0}/greeter --model-control-mode=poll", "--model-control-mode applies to Triton models"),
        ("--model-repository={0}/absent", "takes a folder"),
        ("--model-repository=s3://bucket/models", "s3:// is not supported"),
        ("--model-repository={0} --model-control-mode=explicit --load-model=absent", "names 'absent'"),
        ("--model-repository={0}", "EXECUTION_ENV_PATH names 'absent', which does not exist"),
    ],
)
def test_a_launch_that_cannot_work_says_why(tmp_path, arguments, cause):
    write_files(tmp_path, {"greeter/handler.py": HANDLER})
    write_model(
        tmp_path / "net", config='parameters { key: "EXECUTION_ENV_PATH" value { string_value: "absent" } }'
    )
    assert cause in failure_of(*arguments.format(tmp_path).split())
