"""How `run` prints an answer, with the model stood in for."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from handrail.cli.commands import commands
from handrail.core.model import Catalog, ModelInfo, ModelKind, ModelState


@pytest.mark.parametrize(
    ("kind", "expected"), [(ModelKind.ENGINE, {"generated_text": '["é"]'}), (ModelKind.HANDLER, ["é"])]
)
def test_json_wraps_a_checkpoints_text_and_leaves_a_handlers_answer(monkeypatch, kind, expected):
    def run(settings, request, write, on_ready):
        on_ready(Catalog([SimpleNamespace(info=ModelInfo("m", kind), state=ModelState.READY, details={})]))
        write('["é')
        write('"]')

    monkeypatch.setattr("handrail.app.run.run", run)
    result = CliRunner().invoke(commands, ["run", "m", "--prompt", "hi", "--json"], catch_exceptions=False)
    assert json.loads(result.stdout) == expected
