"""Follows pages of the manual as a reader would, in a folder that has the clone's examples.

A block of `sh` or `python` is run, unless its first line is a comment that names a file: then it is saved.
A block of `text` or `json` straight after one is its output, in which `...` stands for anything.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from itertools import takewhile
from pathlib import Path

from tests.support.servers import serve, write_files

ROOT = Path(__file__).resolve().parents[2]
_WRITTEN_URL = "http://127.0.0.1:8000"
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```(?:json|text)\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# (\S+\.\w+)\n")
_SERVE = re.compile(r"(\w+=\S+ )*handrail serve ")
_INTERPRETERS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


def _matches(printed, shown):
    return re.fullmatch(".*".join(map(re.escape, shown.strip().split("..."))), printed, re.DOTALL)


def follow(pages, folder, matches=_matches):
    """A server runs on a free port until a block starts a different one."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    scripts = {path: path.read_text() for path in folder.glob("examples/**/*.py")}
    blocks = [block for page in pages for block in _BLOCK.findall(page.read_text(encoding="utf-8"))]
    url, serving, ran = "", None, 0
    with chdir(folder), ExitStack() as servers:
        for language, code, shown in blocks:
            if named := _FILE_NAME.match(code):
                write_files(folder, {named[1]: code})
            elif language == "sh" and _SERVE.match(code):
                if code != serving:
                    servers.close()
                    url, serving = servers.enter_context(_serve(code)).url, code
                    for path, text in scripts.items():
                        path.write_text(text.replace(_WRITTEN_URL, url))
            elif language in _INTERPRETERS:
                assert serving or _WRITTEN_URL not in code, "no server has been started"
                printed = _run([*_INTERPRETERS[language], code.replace(_WRITTEN_URL, url)])
                assert not shown or matches(printed, shown), f"{code}printed:\n{printed}\nnot:\n{shown}"
                ran += 1
    assert ran


def _serve(code):
    words = shlex.split(code.replace("\\\n", ""), comments=True)
    variables = dict(word.split("=", 1) for word in takewhile(lambda word: word != "handrail", words))
    return serve(*words[len(variables) + 2 :], env=variables)


def _run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "no_proxy": "127.0.0.1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)
    assert result.returncode == 0, f"{command[-1]}{result.stdout}{result.stderr}"
    return result.stdout.strip()
