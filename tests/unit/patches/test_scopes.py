"""Work that may be one key's never runs in another's scope."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import SimpleNamespace

import pytest

from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.patches.scopes import Scopes


class Worker:
    def __init__(self):
        self.scopes = Scopes()
        self.lasting = []  # calls that outlive their batch, as a decoupled model's do

    def run(self, scope, work):
        call, results = Call(0, HandlerRequest(b""), print, scope), []
        self.scopes.admit(scope, [*self.lasting, call])
        self.scopes.execute(SimpleNamespace(execute=lambda _: results.append(work())), [call])
        return results[0]

    def here(self):
        return self.scopes.current

    def on_a_new_thread(self):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.here).result()


@pytest.fixture
def worker():
    return Worker()


def test_a_batch_and_the_threads_that_it_starts_have_its_scope(worker):
    for scope in ("a", "b", None, "a"):
        assert worker.run(scope, lambda: (worker.here(), worker.on_a_new_thread())) == (scope, scope)


def test_a_thread_that_has_lived_through_two_keys_has_no_scope(worker):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(worker.here).result()  # as a constructor starts it
        seen = [worker.run(scope, lambda: pool.submit(worker.here).result()) for scope in "aaba"]
    assert seen == ["a", "a", None, None]


def test_a_task_that_an_earlier_key_began_has_no_scope(worker):
    context = worker.run("a", copy_context)
    assert [worker.run(scope, lambda: context.run(worker.here)) for scope in "ab"] == ["a", None]


def test_only_the_batchs_own_thread_has_a_scope_while_another_keys_request_is_open(worker):
    worker.run("a", worker.here)
    worker.lasting.append(Call(1, HandlerRequest(b""), print, "a"))
    assert worker.run("b", lambda: (worker.here(), worker.on_a_new_thread())) == ("b", None)
    worker.lasting.clear()
    assert worker.run("b", worker.on_a_new_thread) == "b"
