"""How long a worker that was told to stop may take."""

import asyncio

import pytest

from handrail.core.model import ModelInfo, ModelKind
from handrail.core.requests import TensorRequest
from handrail.core.specs import TritonSpec
from handrail.core.streams import stream
from handrail.supervisor import instance
from handrail.supervisor.model import SupervisedModel
from handrail.supervisor.process import WorkerOptions
from handrail.targets.plan import ModelPlan
from tests.support.scripted_workers import script_workers


async def stop_slow_worker(monkeypatch, clean_up_s, is_busy):
    """It closes by itself, but only well after the grace period of every worker."""
    monkeypatch.setattr(instance, "_STOP_GRACE_S", 0)
    workers = script_workers(monkeypatch, {})
    plan = ModelPlan(ModelInfo("m", ModelKind.TRITON), TritonSpec("", "", "m", 1, "{}"))
    await (model := SupervisedModel(plan, WorkerOptions("m", clean_up_s=clean_up_s))).start()
    worker = workers.get_nowait()
    if is_busy:
        caller = asyncio.ensure_future(anext(stream(model, TensorRequest(()))))
        await worker.take()
        caller.cancel()
        await asyncio.wait([caller])
    worker.send = lambda frame: None
    stopping = asyncio.create_task(model.stop())
    for _ in range(100):
        await asyncio.sleep(0)
    worker.kill()
    await stopping


@pytest.mark.parametrize(
    ("clean_up_s", "is_busy", "cut_short"),
    [(600, False, None), (0, False, "its clean-up"), (600, True, "a request")],
)
def test_only_a_models_own_clean_up_gets_more_time(monkeypatch, caplog, clean_up_s, is_busy, cut_short):
    asyncio.run(stop_slow_worker(monkeypatch, clean_up_s, is_busy))
    warning = f"The worker of 'm' has not finished {cut_short} in time, and is ended."
    assert caplog.messages == ([warning] if cut_short else [])
