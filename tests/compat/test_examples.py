"""The folders of examples/, each run by the commands in its README."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.servers import HANDRAIL, serve

EXAMPLES = Path(__file__).parents[2] / "examples"
WRITTEN_URL = "http://127.0.0.1:8000"
# A block of commands, and the block of their output if one follows.
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```(?:json|text)\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def run_shell(script):
    path = f"{Path(HANDRAIL).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "no_proxy": "127.0.0.1"}
    result = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=600, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a README in a copy, on a free port. For each block but the server's, gives (printed, shown)."""

    def run(name):
        folder = shutil.copytree(EXAMPLES, tmp_path / "examples") / name
        monkeypatch.chdir(folder)
        steps, url = [], WRITTEN_URL
        with ExitStack() as servers:
            for commands, shown in STEP.findall((folder / "README.md").read_text()):
                if commands.startswith("handrail serve "):
                    url = servers.enter_context(serve(*shlex.split(commands)[2:])).url
                    for script in folder.glob("*.py"):
                        script.write_text(script.read_text().replace(WRITTEN_URL, url))
                else:
                    steps.append((run_shell(commands.replace(WRITTEN_URL, url)), shown.strip()))
        return steps

    return run


def test_the_video_is_understood_and_then_cached(follow):
    [(printed, shown)] = follow("video-questions")
    _, ball, cold, _, ground, warm = printed.lower().splitlines()
    assert "red" in ball
    assert "green" in ground
    assert [cold, warm] == shown.splitlines()[2::3]


def test_the_4_bit_model_reads_the_receipt(follow):
    [step] = follow("image-4bit")
    for output in step:
        assert json.loads(json.loads(output)["generated_text"].lower()) == {
            "shop": "corner bakery",
            "total": 7.75,
        }


def test_each_adapter_has_its_voice(follow):
    _, step = follow("adapters")
    for output in step:
        plain, pirate, butler = output.splitlines()
        assert plain.startswith("plain: The capital of France is Paris")
        assert re.match(r"pirate: Arr, matey!.*Paris", pirate)
        assert re.match(r"butler: Certainly, madam.*Paris", butler)


def test_the_handler_prints_what_is_shown(follow):
    _, *requests = follow("handler")  # `check` has passed, by its exit status
    printed, shown = zip(*requests, strict=True)
    assert printed == shown


def test_the_ensemble_prints_what_is_shown(follow):
    printed, shown = zip(*follow("triton-ensemble"), strict=True)
    assert printed == shown


def test_each_model_of_the_file_answers(follow):
    (chat, _), (redacted, shown), (faq, _) = follow("several-models")
    assert json.loads(chat)["choices"][0]["message"]["content"].startswith("The capital of France is Paris")
    assert redacted == shown
    assert json.loads(faq)["ANSWER"] == "Yes, within 30 days of delivery."
