import pytest

from handrail.engine import budget
from handrail.engine.engine import Engine, capacity_within
from tests.support.checkpoints import tiny_llava
from tests.support.engines import make_engine, make_ops


@pytest.mark.parametrize(
    ("memory_bytes", "given_bytes", "context"), [(2**30, None, 512), (2**19, None, 288), (2**30, 2**16, 128)]
)
def test_the_default_cache_holds_one_context_if_the_machine_can(
    monkeypatch, memory_bytes, given_bytes, context
):
    """A token takes 384 bytes here, and the vision cache an eighth of the whole."""
    monkeypatch.setattr(budget, "CACHE_BYTES", 1)
    monkeypatch.setattr(budget, "memory_limit_bytes", lambda: memory_bytes)
    ops = make_ops("torch")
    network = make_engine(tiny_llava(), ops).network
    kv_bytes, _ = budget.divide_cache(given_bytes, network)
    assert Engine(network, capacity_within(kv_bytes, network)).context_tokens == context
