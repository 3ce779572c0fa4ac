import json

import pytest

from handrail.check.startup import vet_overlap
from handrail.core.specs import Acceleration, TritonSpec
from handrail.wire.frames import Load

MODEL = """\
import transformers
class TritonPythonModel:
    def execute(self, requests):
        return self.model.generate(requests)
"""


@pytest.mark.parametrize(
    ("scheduler", "overlaps"), [("dynamic_batching", True), ("sequence_batching", False)]
)
def test_the_requests_of_a_sequence_never_overlap(tmp_path, caplog, scheduler, overlaps):
    (tmp_path / "model.py").write_text(MODEL)
    spec = TritonSpec(str(tmp_path / "model.py"), str(tmp_path), "chat", 1, json.dumps({scheduler: {}}))
    load = vet_overlap(Load(spec, {}, acceleration=Acceleration(overlaps=True)))
    assert load.acceleration.overlaps is overlaps
    assert ("--overlap leaves it alone" in caplog.text) is not overlaps
