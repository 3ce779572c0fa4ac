"""The guide and the examples print what they show, when their commands are run as written."""

import json

import pytest

from tests.support.manual import ROOT, follow

GUIDE = ROOT / "docs/guide"
ON_ONE_SERVER = [GUIDE / "chat.md", GUIDE / "from-vllm-or-ollama.md"]
ALONE = sorted(set(GUIDE.glob("*.md")) - {*ON_ONE_SERVER, GUIDE / "install.md"})


@pytest.mark.parametrize(
    "pages", [ON_ONE_SERVER, *([page] for page in ALONE)], ids=lambda pages: pages[0].stem
)
def test_a_page_prints_what_it_shows(pages, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # as a reader runs it
    follow(pages, tmp_path)


def test_the_4_bit_model_reads_the_receipt(tmp_path):
    def has_same_values(*outputs):
        """Calibration differs a little between CPUs, and may change the case and the spaces."""
        printed, shown = (json.loads(json.loads(output)["generated_text"].lower()) for output in outputs)
        return printed == shown == {"shop": "corner bakery", "total": 7.75}

    follow([ROOT / "examples/image-4bit/README.md"], tmp_path, has_same_values)
