"""The parts of docs/reference/ that come from the code."""

import inspect
import re

from handrail.cli.commands import commands
from handrail.core import limits
from scripts import reference


def pages():
    return [page.read_text(encoding="utf-8") for page in reference.PAGES]


def test_the_generated_parts_are_current():
    marked = [name for page in pages() for _, name, _ in reference.MARKED.findall(page)]
    assert sorted(marked) == sorted(reference.SECTIONS)
    for page in pages():
        assert page == reference.regenerate(page), "Run `make reference`."


def test_every_fixed_limit_has_a_row():
    listed = set(re.findall(r"\blimits\.(\w+)", inspect.getsource(reference.limits)))
    missing = {name for name in vars(limits) if name.isupper()} - listed
    assert not missing, "Add them to scripts/reference/limits.py."


def test_every_flag_that_the_pages_name_exists():
    flags = {flag for command in commands.commands.values() for one in command.params for flag in one.opts}
    spans = " ".join(re.findall(r"`([^`\n]+)`", reference.MARKED.sub("", "".join(pages()))))
    assert set(re.findall(r"(?<![\w-])--[a-z-]+", spans)) <= {*flags, "--help", "--version"}
