"""How a loaded model lives in its caller's process, and ends."""

import asyncio
import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import handrail
from tests.support.servers import has_ended, wait_until, write_files
from tests.support.triton_repositories import write_model

HANDLER = """
import itertools, os, pathlib, signal, time

def interrupt_the_caller():
    os.kill(os.getppid(), signal.SIGINT)

class EndpointHandler:
    def __init__(self, path):
        if os.environ.get("INTERRUPT"):
            interrupt_the_caller()
            time.sleep(600)

    def __call__(self, data):
        if data["inputs"] == "die":
            os._exit(3)
        if data["inputs"] == "hang":
            interrupt_the_caller()
            time.sleep(600)
        return os.getpid() if data["inputs"] == "pid" else self.count(data["inputs"])

    def count(self, action):
        for number in itertools.count():
            yield number
            if action == "interrupt" and number == 0:
                interrupt_the_caller()
            time.sleep(0.01)
"""
# A shell starts its background jobs with SIGINT ignored, and their children inherit that.
PRELUDE = """
import os, signal, sys, psutil, handrail
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, {"handler.py": HANDLER})


def run_script(code, folder):
    """What it prints. It must say nothing on standard error, where a warning at its exit would go."""
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_models_work_inside_an_event_loop_and_after_the_thread_that_loaded_them(folder):
    async def in_a_notebook():
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(handrail.load, folder).result()
        with first, handrail.load(folder) as second:
            return {first("pid"), second("pid"), await asyncio.to_thread(first, "pid")}

    pids = asyncio.run(in_a_notebook())
    assert len(pids) == 2
    assert all(map(has_ended, pids))


def test_leaving_a_stream_frees_the_handler_and_a_dead_worker_is_replaced(folder):
    with handrail.load(folder) as model:
        pid = model("pid")
        for number in model.stream("count"):
            if number == 2:
                break
        assert model("pid") == pid
        with pytest.raises(handrail.Error, match="exited with status 3"):
            model("die")
        assert model("pid") != pid


def test_closing_cancels_an_open_stream_and_refuses_later_calls(folder, caplog):
    model = handrail.load(folder)
    pid, stream = model("pid"), model.stream("count")
    next(stream)
    model.close()
    model.close()
    assert has_ended(pid)
    assert not caplog.messages  # as there would be of a worker that had to be killed
    for attempt in (lambda: list(stream), lambda: model("pid"), lambda: model.stream("pid")):
        with pytest.raises(handrail.Error, match="has been closed"):
            attempt()


def test_a_model_is_collected_but_not_while_it_streams(folder):
    model = handrail.load(folder)
    pid, stream = model("pid"), model.stream("count")
    del model
    gc.collect()
    assert [next(stream) for _ in range(5)] == [0, 1, 2, 3, 4]
    del stream
    wait_until(lambda: has_ended(pid))


def test_a_failed_load_leaves_no_worker(tmp_path):
    write_model(tmp_path / "good")
    write_model(tmp_path / "bad", word="1 / 0")
    before = set(psutil.Process().children())
    with pytest.raises(handrail.Error, match=r"'bad' failed to load.*division by zero"):
        handrail.load(tmp_path)
    assert set(psutil.Process().children()) <= before


def test_ctrl_c_cancels_a_load_or_a_call(folder):
    code = """
        from contextlib import suppress
        with suppress(KeyboardInterrupt):
            handrail.load(".", env={"INTERRUPT": "1"})
        print(psutil.Process().children())
        model = handrail.load(".")
        pid = model("pid")
        with suppress(KeyboardInterrupt):
            model("interrupt")
        print(model("pid") == pid)
        with suppress(KeyboardInterrupt), model:
            model("hang")
        print(psutil.Process().children())
    """
    assert run_script(code, folder) == "[]\nTrue\n[]\n"


def test_the_exit_finalizes_a_model_and_a_fork_leaves_it_alone(tmp_path):
    code = (write_model(tmp_path / "model") / "1/model.py").read_text()
    finalize = "    def finalize(self):\n        pathlib.Path('finalized').write_text(str(os.getpid()))\n"
    write_files(tmp_path, {"model/1/model.py": code + finalize})
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
        model = handrail.load("model")
        if not os.fork():
            warnings.simplefilter("ignore")
            try:
                model({"IN": [""]})
            except handrail.Error as error:
                print(error)
            sys.exit()
        os.wait()
        print(model({"IN": [""]})["OUT"][0].decode())
    """
    refusal, answer = run_script(script, tmp_path).splitlines()
    pid = (tmp_path / "finalized").read_text()
    assert "belongs to the process that loaded it" in refusal
    assert answer == f" model:{pid}"
    assert has_ended(int(pid))


def test_the_callers_process_is_left_as_it_was(folder):
    code = """
        import logging, pathlib, re
        def state():
            status = pathlib.Path("/proc/self/status").read_text()
            caught = int(re.search(r"SigCgt:\\s*(\\w+)", status)[1], 16) % 2**31  # libc has those above
            return caught, dict(os.environ), list(logging.root.handlers), logging.root.level
        os.environ["HANDRAIL_API_KEY"] = "secret"
        before = state()
        with handrail.load(".") as model:
            model("pid")
            print(state() == before, "torch" in sys.modules, psutil.Process().net_connections())
    """
    assert run_script(code, folder) == "True False []\n"
