"""`--reload`, and what a handler's output looks like in the log."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.changes import speak, write_speaker
from tests.support.servers import serve, wait_until, write_files

HANDLER = """
    import pathlib, sys, time
    import words

    class EndpointHandler:
        def __init__(self, path):
            self.folder = pathlib.Path(path)
            print("loaded", words.WORD)

        def __call__(self, data):
            (self.folder / "notes.json").write_text("data, which is no edit")
            if data["inputs"] == "wait":
                print("waiting")
                while not (self.folder / "go").exists():
                    time.sleep(0.01)
            if data["inputs"] == "fail":
                print("one\\ntwo", end="")
                raise KeyError("text")
            return words.WORD
"""


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "speaker", {"handler.py": HANDLER, "words.py": "WORD = 1"})


def ask(server, inputs=""):
    return server.client.post("/", json={"inputs": inputs}).raise_for_status().json()


@pytest.mark.parametrize("flags", [[], ["--workers", 2, "--shared-tmp"]], ids=["one copy", "two"])
def test_edits_take_effect_under_load_and_a_broken_one_changes_nothing(folder, flags):
    done = threading.Event()

    def keep_asking():
        return [ask(server) for _ in itertools.takewhile(lambda _: not done.is_set(), itertools.count())]

    with serve(folder, "--reload", *flags) as server, ThreadPoolExecutor(2) as pool:
        copies, clients = len(server.workers()), [pool.submit(keep_asking) for _ in range(2)]
        try:
            (folder / "words.py").write_text("WORD = 2")
            server.wait_for_log("Reloaded speaker")
            assert ask(server) == 2
            (folder / "words.py").write_text("WORD = (")
            server.wait_for_log("SyntaxError.*goes on serving")
            assert (ask(server), server.client.get("/health").status_code) == (2, 200)
            (folder / "words.py").write_text("WORD = 1 / 0")
            server.wait_for_log("ZeroDivisionError.*goes on serving")
            assert ask(server) == 2
            (folder / "words.py").write_text("WORD = 3")
            wait_until(lambda: server.log.count("Reloaded speaker") == 2)
            assert ask(server) == 3
        finally:
            done.set()
        assert all(2 in client.result() for client in clients)
        wait_until(lambda: len(server.workers()) == copies)


def test_the_old_version_answers_while_the_edited_one_loads(tmp_path):
    (loaded := tmp_path / "loaded").touch()
    file = write_speaker(tmp_path / "m") / "handler.py"
    with serve(file.parent, "--reload", "--env=WORD=old", f"--env=GATE={loaded}") as server:
        loaded.unlink()
        file.write_text(file.read_text().replace('os.environ["WORD"]', '"new"'))
        wait_until(lambda: server.log.count("loading old") == 2)
        assert speak(server, "m")[0] == "old"
        loaded.touch()
        server.wait_for_log("Reloaded m")
        assert speak(server, "m")[0] == "new"


def test_code_that_writes_a_fixed_file_is_not_even_built_during_a_call_of_the_old_one(folder):
    with serve(folder, "--reload") as server, ThreadPoolExecutor(2) as pool:
        running = pool.submit(ask, server, "wait")
        server.wait_for_log("waiting")
        (folder / "words.py").write_text("import os; assert os.path.exists(f'{__file__[:-8]}go'); WORD = 2")
        server.wait_for_log(r"wait while it loads, as both versions might use the file in \S+handler.py:11")
        queued = pool.submit(ask, server)
        wait_until(lambda: "inf_queue_size 1" in server.client.get("/metrics").text)
        (folder / "go").touch()
        assert (running.result(), queued.result()) == (1, 2)


def test_prints_and_tracebacks_are_logged_under_the_models_name(folder):
    with serve(folder) as server:
        server.client.post("/", json={"inputs": "fail"})
        server.wait_for_log(r"\[speaker\] KeyError: 'text'")
        for start in ("loaded 1", "one", "two", "Traceback"):
            assert f"\n[speaker] {start}" in server.log
        assert f'[speaker]   File "{folder}/handler.py", line 18' in server.log
