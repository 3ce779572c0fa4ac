"""What `serve` shows as it starts: on a terminal, in a pipe and as JSON."""

import json
import os
import re
import signal
import subprocess

import pytest
import trustme

from handrail.cli.status import describe
from handrail.logs.progress import ProgressStep
from tests.support.servers import serve, write_files
from tests.support.terminals import on_terminal
from tests.support.triton_repositories import write_ensemble, write_model

# It loads in two stages, each until the test makes a file.
CHATTY = r"""
    import os, sys, time

    class EndpointHandler:
        def __init__(self, path):
            for stage in ("first", "second"):
                sys.stderr.write(f"\r{stage}:  50%|#####     | 1/2 [00:01<00:01,  1.00it/s]\r")
                while not os.path.exists(f"{path}/{stage}"):
                    time.sleep(0.01)
                print(f"{stage} on stdout")
                print(f"{stage} on stderr", file=sys.stderr)

        def __call__(self, data):
            return data
"""


@pytest.fixture
def chatty(tmp_path):
    return write_files(tmp_path / "chatty", {"handler.py": CHATTY, "first": "", "second": ""})


def test_a_terminal_has_a_status_line_that_leaves_every_other_line_whole(chatty):
    stages = ["first", "second"]
    for stage in stages:
        (chatty / stage).unlink()
    with on_terminal("serve", chatty, "--port", 0) as terminal:
        for stage in stages:
            terminal.wait_for(rf"Loading chatty  \d+ s  {stage}:  50%")
            (chatty / stage).touch()
        url = terminal.wait_for(r"curl (\S+)/ .*\n")[1]
        for stream in ("stderr", "stdout"):
            terminal.wait_for(f"second on {stream}\r\n")
        loading, *rest = filter(None, terminal.screen)
    assert loading == f"Loading chatty; {url}/health answers 200 when that is done."
    printed = [f"[chatty] {stage} on {stream}" for stage in stages for stream in ("stderr", "stdout")]
    assert sorted(line for line in rest if line.startswith("[")) == printed
    assert [line for line in rest if not line.startswith(("[", "  curl"))] == [
        "chatty (handler)",
        f"HTTP        {url}",
        f"Metrics     {url}/metrics",
        f"Playground  {url}/ui",
        f"Ready at {url}. Try:",
    ]


def test_run_shows_its_load_and_ctrl_c_leaves_a_clean_terminal(chatty):
    (chatty / "first").unlink()
    with on_terminal("run", chatty, "--prompt", "hi") as terminal:
        terminal.wait_for(r"Loading chatty  \d+ s  first:")
        terminal.process.send_signal(signal.SIGINT)
        assert (terminal.process.wait(60), terminal.screen) == (130, [""])


@pytest.mark.parametrize("keys", ["", "secret-1 secret-2"])
def test_a_log_is_plain_and_its_request_works_as_printed(chatty, tmp_path, keys):
    flags, variables = [], {"HANDRAIL_API_KEY": keys} if keys else {}
    if keys:
        trustme.CA().issue_cert("models.example.com").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "pem"
        )
        flags = ["--tls-cert", tmp_path / "pem", "--tls-key", tmp_path / "pem"]
    with serve(chatty, *flags, env=variables) as server:
        command = server.wait_for_log(r"curl .*\n")[0]
        shell = {"PATH": os.environ["PATH"], **variables}
        answer = subprocess.run(command, shell=True, capture_output=True, env=shell, check=True)
        assert json.loads(answer.stdout) == {"inputs": "Hello"}
        server.wait_for_log(r"\[chatty\] second on stderr\n")
        assert not re.search(r"secret|50%|\x1b", server.log)


def test_the_request_for_a_repository_is_an_inference_of_its_ensemble(tmp_path):
    write_model(tmp_path / "member")
    write_ensemble(tmp_path / "whole", "member")
    with serve(tmp_path) as server:
        command = server.wait_for_log(r"curl .*\n")[0]
        answer = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert answer["model_name"] == "whole"
    assert answer["outputs"][0]["data"][0].startswith("Hello member:")


def test_a_name_cannot_start_a_line_or_steer_the_terminal(chatty):
    with serve(chatty.rename(chatty.with_name("a\nforged\r\x1b[2J"))) as server:
        server.wait_for_log(r"second on stderr\n")
        assert not re.search(r"\nforged|\x1b", server.log)


def test_a_narrow_status_line_keeps_a_downloads_figures():
    download = ProgressStep("Downloading HuggingFaceTB/SmolLM2-135M-Instruct", 0, 136_000_000, 272_000_000)
    assert describe(download, 2, 40)[2:] == "Downloading ...struct  136/272 MB  2 s"
    assert describe(download, 2, 76).endswith("[##########----------] 136/272 MB  2 s")


def test_a_json_log_has_no_status_line_even_on_a_terminal_and_gives_the_urls(chatty):
    with on_terminal("serve", chatty, "--port", 0, "--log-format", "json") as terminal:
        url = terminal.wait_for(r"Ready at (\S+)\. .*\n")[1]
        entries = [json.loads(line) for line in terminal.written.split("\r\n")[:-1]]
    assert [entry["urls"] for entry in entries if "urls" in entry] == [
        {"http": url, "metrics": f"{url}/metrics", "playground": f"{url}/ui"}
    ]
    assert not any("50%" in entry["message"] for entry in entries)
