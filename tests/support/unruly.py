"""Serves and drives `unruly_handler.py`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import wait_until


def write_unruly_handler(folder):
    folder.mkdir()
    shutil.copyfile(Path(__file__).with_name("unruly_handler.py"), folder / "handler.py")
    return folder


def tell(server, action, **parameters):
    return server.client.post("/", json={"inputs": action, "parameters": parameters})


@contextmanager
def held_call(server, folder, then="pid"):
    """Keep the handler inside a call until the block ends. Yields the future of that call's response."""
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(tell, server, "hold", then=then)
        try:
            wait_until((folder / "holding").exists)
            yield response
        finally:
            (folder / "release").touch()
