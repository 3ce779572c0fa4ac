"""The remedies that a worker's log suggests."""

import threading

import pytest
import transformers

from handrail.patches.compat import hints

REMOVED = "transformers.AutoModelForVision2Seq"


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    for name in ("_only_turn", "_pin_turn"):
        monkeypatch.setattr(hints, name, threading.Lock())


def remedy(code):
    try:
        exec(code, {"transformers": transformers})
    except Exception as error:
        return hints.take_remedy(error) or ""
    pytest.fail("nothing was raised")


@pytest.mark.parametrize(
    ("code", "is_advised"),
    [
        (REMOVED, True),
        ("from transformers import AutoModelForVision2Seq", True),
        (f"try: {REMOVED}\nexcept AttributeError: raise RuntimeError('no model')", True),
        ("transformers.AutoConfig.from_pretrained('/no/such/folder')", False),
        ("import no_such_package", False),
        ("1 / 0", False),
    ],
)
def test_a_pin_is_advised_for_a_failure_inside_transformers(code, is_advised):
    assert ("transformers<5" in remedy(code)) == is_advised


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("line", "is_pin"),
    [
        ("transformers==5.1.0", True),
        ("transformers[torch] >=5", True),
        ("transformers>=4.40", False),
        ("# transformers==5.1.0", False),
        ("sentence-transformers==5.1.0", False),
    ],
)
def test_a_pin_is_not_advised_where_there_is_one(tmp_path, line, is_pin, encoding):
    (tmp_path / "requirements.txt").write_text(f"{line}\r\nnumpy<3\r\n", encoding)
    hints.note_pin(tmp_path)
    assert bool(remedy(REMOVED)) != is_pin


def test_an_unpacked_generation_config_points_to_the_flag():
    code = (
        "sizes = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0)\n"
        "options = transformers.GenerationConfig(num_return_sequences=1, bos_token_id=0).to_dict()\n"
        "transformers.GPT2LMHeadModel(sizes).generate(**options)"
    )
    assert "whole generation config" in remedy(code)
