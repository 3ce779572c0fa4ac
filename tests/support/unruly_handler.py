"""A handler that does whatever `inputs` names. Files in its folder steer it and tell how far it has got."""

import atexit
import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path


def _wait_while(condition):
    while condition():
        time.sleep(0.005)


def magnitude(number):
    return abs(number)


class EndpointHandler:
    def __init__(self, path):
        self.folder = Path(path)
        self.notes = []
        self.calls_in_progress = 0
        (self.folder / "loading").touch()
        _wait_while((self.folder / "hold_load").exists)
        if (self.folder / "break_load").exists():
            raise RuntimeError("the weights are missing")
        atexit.register((self.folder / "exited_cleanly").touch)

    def __call__(self, data):
        return getattr(self, data["inputs"])(**data.get("parameters", {}))

    def pid(self):
        return os.getpid()

    def variable(self, name):
        return os.environ.get(name)

    def note(self, text):
        self.notes.append(text)
        return self.notes

    def hold(self, then="pid"):
        (self.folder / "holding").touch()
        _wait_while(lambda: not (self.folder / "release").exists())
        return getattr(self, then)()

    def hang_holding_the_gil(self):
        (self.folder / "holding").touch()
        ctypes.PyDLL(None).sleep(120)

    def echo_through_self(self, text):
        self.calls_in_progress += 1
        self.text, seen = text, self.calls_in_progress
        time.sleep(0.005)  # room for another call to slip in
        self.calls_in_progress -= 1
        return [self.text, seen]

    def repeat(self, text, times):
        return text * times

    def missing_key(self):
        return {}["text"]

    def hard_exit(self):
        os._exit(7)

    def segfault(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def start_thread(self):
        threading.Thread(target=threading.Event().wait).start()

    def exit_with_thread(self):
        self.start_thread()
        sys.exit(3)

    def chatter(self, text):
        print("printed", text)
        os.write(1, b"raw \xff\x00 bytes\n")
        os.write(2, b"on standard error\n")
        return sys.stdin.read()

    def fork(self):
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
            os._exit(0)
        return pid

    def fork_and_return_twice(self):
        if (pid := os.fork()) == 0:
            return "child"
        os.waitpid(pid, 0)
        return "parent"

    def start_program(self):
        self.program = subprocess.Popen(["sleep", "600"])
        return self.program.pid

    def use_pool(self, method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.map(magnitude, [-1, -2])
