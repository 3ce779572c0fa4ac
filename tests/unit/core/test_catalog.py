from types import SimpleNamespace

import pytest

from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, ModelInfo, ModelKind, ModelState


@pytest.fixture
def catalog():
    infos = [ModelInfo(name, ModelKind.TRITON, version) for name, version in [("z", 10), ("a", 1), ("z", 2)]]
    return Catalog(SimpleNamespace(info=info, state=ModelState.READY) for info in infos)


def test_the_first_model_is_the_highest_version_of_the_first_name_given(catalog):
    assert (catalog.first().info.name, catalog.first().info.version) == ("z", 10)
    assert catalog.find("z", 2).info.version == 2


def test_an_unknown_name_or_version_is_an_error(catalog):
    with pytest.raises(HandrailError, match="this server has: z, a"):
        catalog.find("b")
    with pytest.raises(HandrailError, match="version 3 is not found"):
        catalog.find("z", 3)
