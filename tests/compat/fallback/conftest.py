from contextlib import ExitStack, closing

import pytest

from handrail.core.specs import EngineSpec
from handrail.worker.runtimes.generate.fallback.runtime import load_fallback


@pytest.fixture
def load():
    with ExitStack() as loaded:
        yield lambda folder, **spec: loaded.enter_context(
            closing(load_fallback(EngineSpec(str(folder), **spec), "the test says so"))
        )
