"""Help is quick because of what it does not import."""

import re
import shlex
import subprocess
import sys

import pytest

from handrail import __version__
from handrail.cli.commands import commands

SLOW_PACKAGES = {
    "asyncio",
    "google",
    "grpc",
    "huggingface_hub",
    "numpy",
    "pydantic",
    "rich",
    "starlette",
    "torch",
}


def run_module(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "handrail", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, env={"COLUMNS": "80"})


@pytest.mark.parametrize("line", ["", "--help", "serve -h", "run model --help", "check -h", "bench --help"])
def test_help_imports_little_fits_80_columns_and_has_examples_that_parse(line):
    result = run_module(*line.split())
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "click" in imported
    assert not imported & SLOW_PACKAGES
    assert all(len(row) < 80 and row.isprintable() for row in result.stdout.splitlines())
    examples = re.findall(r"^  handrail (.*)", result.stdout, re.MULTILINE)
    assert examples
    for name, *words in map(shlex.split, examples):
        commands.commands[name].make_context(name, words)


def test_a_value_that_looks_like_the_help_flag_is_a_value():
    command = commands.commands["run"]
    assert command.make_context("run", ["model", "--prompt", "--help"]).params["prompt"] == "--help"


def test_version():
    assert run_module("--version").stdout == f"handrail {__version__}\n"
