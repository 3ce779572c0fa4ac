"""The example that opens the manual's page on handlers."""

import re
import shlex

from tests.support.servers import run_handrail, write_files


def test_the_example_prints_what_the_page_shows(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/handlers.md").read_text(encoding="utf-8")
    file, source = re.search(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    monkeypatch.chdir(write_files(tmp_path, {file: source}))
    examples = re.findall(r"^\$ handrail (.*)\n(.*\n)", page, re.MULTILINE)
    assert examples
    for command, output in examples:
        assert run_handrail(*shlex.split(command)).stdout == output
