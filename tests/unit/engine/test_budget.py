import pytest

from handrail.engine import budget
from handrail.engine.engine import Engine, capacity_within
from handrail.engine.speculation import Drafting
from tests.support.checkpoints import tiny_llava
from tests.support.engines import make_engine, make_ops


@pytest.mark.parametrize(
    ("memory_bytes", "given_bytes", "has_draft_model", "context"),
    [
        (2**30, None, False, 512),
        (2**19, None, False, 288),
        (2**30, 2**16, False, 128),
        (2**30, None, True, 512),
        (2**30, 2**16, True, 64),
    ],
)
def test_the_default_cache_holds_one_context_if_the_machine_can(
    monkeypatch, memory_bytes, given_bytes, has_draft_model, context
):
    """A token takes 384 bytes in each model here, and the vision cache an eighth of the whole."""
    monkeypatch.setattr(budget, "CACHE_BYTES", 1)
    monkeypatch.setattr(budget, "memory_limit_bytes", lambda: memory_bytes)
    ops = make_ops("torch")
    network = make_engine(tiny_llava(), ops).network
    drafting = Drafting(model=network if has_draft_model else None)
    kv_bytes, _ = budget.divide_cache(given_bytes, network, drafting)
    assert Engine(network, capacity_within(kv_bytes, network, drafting), drafting).context_tokens == context
