"""The manual's page on commands and routes."""

import re
import shlex

import pytest

from handrail.cli.commands import commands
from tests.support.servers import run_handrail


@pytest.fixture(scope="module")
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs/api.md").read_text(encoding="utf-8")


def test_the_command_prints_what_the_page_shows(page):
    command, output = re.search(r"^\$ handrail (.*)\n(.*\n)", page, re.MULTILINE).groups()
    result = run_handrail(*shlex.split(command))
    assert result.stdout == output
    assert "; device: " in result.stderr


def test_the_pages_list_every_flag_and_no_other(page, pytestconfig):
    triton_page = (pytestconfig.rootpath / "docs/triton-repository.md").read_text(encoding="utf-8")
    accepted, _, refused = triton_page.partition("### Refused")
    options = [option for one in commands.commands.values() for option in one.params]
    flags = {flag for option in options for flag in option.opts if flag.startswith("--")}
    documented = set(re.findall(r"`(--[a-z-]+)", page + accepted))
    assert documented <= flags
    assert flags - documented <= set(re.findall(r"`(--[a-z-]+)", refused))  # they take only "off"
