import shlex

import pytest
from click.testing import CliRunner

from handrail.cli.commands import commands


@pytest.fixture
def launch(monkeypatch):
    """Gives the settings, their server's part and the output of a `serve` that starts nothing."""

    def launch(line):
        calls = []
        monkeypatch.setattr("handrail.app.serve.serve", lambda given, **_: calls.append(given))
        result = CliRunner().invoke(commands, ["serve", *shlex.split(line)], catch_exceptions=False)
        return (calls[0], calls[0].server, result.output) if calls else result

    return launch
