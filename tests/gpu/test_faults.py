"""What a checkpoint's worker does after a GPU's errors. They are planted, as a real one would end the run."""

from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest
import torch

from handrail.core.errors import ErrorCode
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.worker.runtimes.generate.engine_loop import EngineJob, EngineLoop
from handrail.worker.runtimes.generate.fallback import runtime as fallback
from tests.support.fallbacks import ask, save_tiny

CUDA = torch.device("cuda:0")
FROM_CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")


def break_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", Mock(side_effect=RuntimeError("an illegal address")))


def test_the_engine_stops_only_if_the_gpu_stays_broken(monkeypatch):
    engine, job = Mock(), EngineJob(Mock(), Mock(), ExitStack())
    engine.network.ops.device, engine.step.side_effect = CUDA, FROM_CUBLAS
    loop = EngineLoop(engine, Mock())
    loop._start(job)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock())
    loop._step()
    job.reply.call.fail.assert_called_once()
    break_gpu(monkeypatch)
    with pytest.raises(RuntimeError, match="CUBLAS"):
        loop._step()


def test_generate_survives_a_lack_of_memory_but_not_a_broken_gpu(monkeypatch, tmp_path):
    model, exits = save_tiny(tmp_path), []
    spec = EngineSpec(str(tmp_path), EngineOptions(Weights.EXACT, "cpu"))
    with closing(fallback.load_fallback(spec, "the test says so")) as runtime:
        errors = [torch.OutOfMemoryError(), FROM_CUBLAS, FROM_CUBLAS]
        monkeypatch.setattr(fallback, "generate", Mock(side_effect=errors))
        monkeypatch.setattr(fallback, "os", Mock(_exit=exits.append))
        monkeypatch.setattr(type(model), "device", CUDA)
        monkeypatch.setattr(torch.cuda, "synchronize", Mock())
        assert [ask(runtime).failure.code for _ in range(2)] == [ErrorCode.UNAVAILABLE, ErrorCode.INTERNAL]
        assert not exits
        break_gpu(monkeypatch)
        ask(runtime)
    assert exits == [1]
