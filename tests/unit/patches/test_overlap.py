import threading
from types import SimpleNamespace

import pytest
import torch

from handrail.core.errors import ErrorCode
from handrail.core.events import Done
from handrail.core.runtime import Call
from handrail.patches.overlap import OverlappingRuntime
from handrail.patches.user_code_lock import UserCodeLock


def overlapping(answer):
    """`answer(turns, request)` plays the user's code. Returns the runtime, its caller and the replies."""
    code_lock, replies = UserCodeLock(), []

    def execute(calls):
        answer(code_lock, calls[0].request)
        calls[0].finish(Done())

    runtime = OverlappingRuntime(SimpleNamespace(details={}, execute=execute, close=lambda: None), code_lock)
    return runtime, lambda number: runtime.execute([Call(number, number, replies.append)]), replies


def test_a_request_that_never_yields_has_ended_when_execute_returns():
    _, send, replies = overlapping(lambda code_lock, request: None)
    send(0)
    assert [reply.content for reply in replies] == [Done()]


def test_a_request_that_was_cancelled_before_its_turn_is_not_run():
    runtime, _, replies = overlapping(lambda code_lock, request: None)
    call = Call(0, 0, replies.append)
    call.cancelled = True
    runtime.execute([call])
    assert [reply.content.code for reply in replies] == [ErrorCode.CANCELLED]


def test_requests_wait_together_but_run_one_at_a_time():
    everyone, inside, seen = threading.Barrier(16, timeout=60), [], []

    def work(request):
        inside.append(request)
        threading.Event().wait(0.002)  # lets any other thread in that could run
        seen.append(len(inside))
        inside.remove(request)

    def answer(code_lock, request):
        work(request)
        with code_lock.yielded():
            everyone.wait()
        work(request)

    runtime, send, replies = overlapping(answer)
    for number in range(16):
        send(number)
    runtime.close()
    assert seen == [1] * 32
    assert [reply.content for reply in replies] == [Done()] * 16


def test_a_thread_of_the_users_cannot_yield_the_turn():
    found = []

    def answer(code_lock, request):
        thread = threading.Thread(target=lambda: found.append(code_lock.can_yield))
        thread.start()
        thread.join()
        found.append(code_lock.can_yield)

    overlapping(answer)[1](0)
    assert found == [False, True]


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_request_has_the_gradient_mode_that_the_constructor_left(has_gradients):
    found = []
    _, send, _ = overlapping(lambda code_lock, request: found.append(torch.is_grad_enabled()))
    with torch.set_grad_enabled(has_gradients):
        send(0)
    assert found == [has_gradients]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)])
def test_a_request_has_the_modes_that_the_constructor_entered(mode):
    def look(*_):
        result = torch.ones(2, 2) @ torch.ones(2, 2)
        found.append((result.dtype, result.is_inference()))

    found = []
    with mode():
        look()
        overlapping(look)[1](0)
    assert found[0] == found[1] != (torch.float32, False)


def test_a_request_that_exits_fails_alone():
    def answer(code_lock, request):
        if request == 0:
            raise SystemExit

    _, send, replies = overlapping(answer)
    send(0)
    send(1)
    assert (replies[0].content.code, replies[1].content) == (ErrorCode.INTERNAL, Done())
