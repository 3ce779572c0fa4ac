"""Tensor models that play a script, behind the real application."""

from contextlib import contextmanager

from starlette.testclient import TestClient

from handrail.core.custom_metrics import CustomMetrics
from handrail.core.events import TensorResult
from handrail.core.model import Activity, Catalog, ModelInfo, ModelKind, ModelsByName
from handrail.core.signature import Signature, TensorSpec
from handrail.core.statistics import Statistics
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from tests.unit.protocols.scripted import ScriptedModel


def spec(name, datatype, *shape, **fields):
    return TensorSpec(name, datatype, shape, shape, **fields)


def signature(*specs, max_batch_size=0):
    """Each tensor is both an input and an output."""
    by_name = {one.name: one for one in specs}
    return Signature(by_name, by_name, max_batch_size)


class InventedModel(ScriptedModel):
    def __init__(self, tensors, script=None, name="net", version=1):
        """With no script, it answers with its inputs."""
        super().__init__(script or [])
        self.info = ModelInfo(name, ModelKind.TRITON, version, tensors, "{}")
        self.statistics = Statistics()
        self.activity = Activity(0, 0)
        self._echoes = script is None

    def answer(self, request):
        if self._echoes:
            self._scripts = [[TensorResult(request.inputs)]]
        return super().answer(request)


class InventedRepository(ModelsByName):
    def __init__(self, *models):
        super().__init__(models)
        self.custom_metrics = CustomMetrics()
        self.changes = []

    async def load(self, name, config_json=None):
        self.changes.append(("load", name, config_json))

    async def unload(self, name, *, with_dependents=False):
        self.changes.append(("unload", name, with_dependents))


@contextmanager
def client_of(repository, **options):
    client = TestClient(
        AsgiApplication(build_application(Catalog(repository), repository, **options).everything)
    )
    try:
        yield client
    finally:
        client.close()


def post(model, action, headers=None, **body):
    with client_of(InventedRepository(model)) as client:
        return client.post(f"/v2/models/net/{action}", headers=headers, **body)
