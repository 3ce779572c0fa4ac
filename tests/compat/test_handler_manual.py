"""The examples on the manual's page on handlers."""

import re
import shlex

from tests.support.servers import run_handrail, write_files


def test_the_examples_print_what_the_page_shows(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/handlers.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL))
    monkeypatch.chdir(write_files(tmp_path, files))
    examples = re.findall(r"^\$ handrail (.*)\n((?:[^$`].*\n)+)", page, re.MULTILINE)
    assert examples
    for command, output in examples:
        assert run_handrail(*shlex.split(command)).stdout == output
