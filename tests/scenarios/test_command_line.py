"""Each flag is honoured, or refused in one sentence."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import HANDRAIL, run_handrail, serve, write_files
from tests.support.unruly import tell, write_unruly_handler

ECHO = """
    class EndpointHandler:
        def __init__(self, path):
            print("a line from the handler")

        def __call__(self, data):
            return data
"""


@pytest.fixture(autouse=True)
def echo_folder(tmp_path, monkeypatch):
    write_files(tmp_path, {"echo/handler.py": ECHO, "empty/notes.txt": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def assert_refused(result, reason):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert reason in line


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("serve empty", "'empty' is nothing that Handrail can serve"),
        ("serve ./missing", "'./missing' does not exist"),
        ("serve nobody/nothing", "'nobody/nothing' is not a file or a folder"),
        ("serve ./eccho", "Did you mean './echo'?"),
        ("serve eccho", "unset HF_HUB_OFFLINE. Did you mean 'echo'?"),
        ("run echo --data {} --json", "--json goes with --prompt"),
        ("serve echo ./echo", "2 models are named 'echo'"),
        ("serve echo --weights int8", "--weights applies to checkpoints"),
        ("serve echo --env KEY", "--env takes a name, '=' and a value"),
        ("serve echo --alias a/b=missing", "The alias of 'a/b' must be a folder"),
        ("serve echo --host ''", "--host is empty"),
        ("serve", "Say what to serve"),
        ("serve --env HF_MODEL_DIR=missing", "is missing or empty"),
        ("serve echo --env HF_DEFAULT_PIPELINE_NAME=other.py", "has no such file"),
        ("serve echo --device cpu", "--device applies to checkpoints"),
        ("serve echo --python ./missing", "'./missing' is neither"),
        ("serve echo --python /bin/true", "does not run as a Python"),
        ("run echo", "Say what to send"),
        ("run echo --prompt caf\udce9", "--prompt is not valid UTF-8"),
        ("run echo --data {", "not valid JSON"),
        ("run echo --data @missing.json", "Cannot read 'missing.json'"),
        ("run echo --data {} --max-new-tokens 3", "--data is the whole request"),
        ("run echo --prompt hi --image echo/handler.py", "send one with --data"),
        ("run echo --prompt hi --video missing.mp4", "Cannot read 'missing.mp4'"),
    ],
)
def test_a_mistake_gets_one_sentence(command, reason):
    free_port = ["--port", "0"] if command.startswith("serve") else []
    assert_refused(run_handrail(*shlex.split(command), *free_port), reason)


def test_a_port_in_use_is_reported_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run_handrail("serve", "./missing", "--port", port), f"Port {port} is in use")


@pytest.mark.parametrize("locale", [{}, {"LC_ALL": "C", "PYTHONUTF8": "0"}], ids=["usual", "ascii"])
def test_run_prints_only_the_answer_on_standard_output(locale):
    result = run_handrail("run", "echo", "--prompt", "héllo", "--max-new-tokens", 3, env=locale)
    assert result.stdout == '{"inputs":"héllo","parameters":{"max_new_tokens":3}}\n'
    assert "a line from the handler" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_reads_a_body_from_a_file(tmp_path, encoding):
    (tmp_path / "body.json").write_text('{"inputs": ["é"],\r\n "other": 1}\r\n', encoding=encoding)
    result = run_handrail("run", "echo", "--data", "@body.json")
    assert json.loads(result.stdout) == {"inputs": ["é"], "other": 1}


def test_run_fails_with_the_text_of_the_handlers_exception(tmp_path):
    result = run_handrail("run", write_unruly_handler(tmp_path / "unruly"), "--prompt", "missing_key")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1] == "error: 'text'"


def test_env_adds_to_the_environment_of_every_worker_including_a_restarted_one(tmp_path):
    folder = write_unruly_handler(tmp_path / "unruly")
    flags = ["--env", "COLOUR=a=b", "--env", "BLANK="]
    with serve(folder, *flags, env={"COLOUR": "overridden", "INHERITED": "yes"}) as server:
        for _ in range(2):
            values = [tell(server, "variable", name=name).json() for name in ("COLOUR", "BLANK", "INHERITED")]
            assert values == ["a=b", "", "yes"]
            tell(server, "hard_exit")


def test_a_full_disk_and_a_closed_pipe_end_without_a_traceback():
    reader, closed_pipe = os.pipe()
    os.close(reader)
    with os.fdopen(closed_pipe, "wb") as pipe, Path("/dev/full").open("wb") as full:
        closed, filled = (
            subprocess.run([HANDRAIL, "check", "echo"], stdout=output, stderr=subprocess.PIPE, text=True)
            for output in (pipe, full)
        )
    assert (closed.returncode, closed.stderr) == (1, "")
    filled.stdout = ""
    assert_refused(filled, "No space left on device")


def test_check_prints_its_findings_as_json(tmp_path):
    write_files(tmp_path, {"echo/handler.py": "x = ("})
    result = run_handrail("check", "echo", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["will_fail"], report["drafts"]) == (1, True, [])
    assert report["facts"] == ["echo will be served as a handler."]
    (finding,) = report["findings"]
    assert all((finding.pop("problem"), finding.pop("remedy")))
    assert finding == {"file": "echo/handler.py", "line": 1, "severity": "error", "kind": "syntax"}


def test_a_file_in_the_working_directory_does_not_shadow_a_workers_modules(tmp_path):
    write_files(tmp_path, {"json.py": "raise SystemExit(5)"})
    assert run_handrail("run", "echo", "--prompt", "hi").stdout == '{"inputs":"hi"}\n'


def test_the_front_process_loads_no_model_library():
    code = "import sys, handrail.cli.commands, handrail.app.run, handrail.app.serve; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "starlette" in modules
    assert not re.search(r"\b(torch|transformers)\b", modules)


def test_with_no_target_the_containers_variables_name_the_folder_and_the_file(tmp_path):
    source = ECHO.replace('print("a line from the handler")', "self.path = path").replace(
        "n data", "n self.path"
    )
    write_files(tmp_path, {"model/code/main.py": source})
    with serve(env={"HF_MODEL_DIR": "model", "HF_DEFAULT_PIPELINE_NAME": "code/main.py"}) as server:
        assert server.client.post("/invocations", json={"inputs": ""}).json() == str(tmp_path / "model")
