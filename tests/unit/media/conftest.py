import pytest

from handrail.media.decoders import Decoders


@pytest.fixture(scope="module")
def decoders():
    pool = Decoders()
    yield pool
    pool.close()
