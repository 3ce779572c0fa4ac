"""A handler whose load and calls a test can hold up, and the settings of a server that may be changed."""

from tests.support.servers import write_files

ADMIN_KEY = '[[keys]]\nname = "ops"\nsecret = "ops-secret"\nadmin = true\n'

# It answers with WORD. It loads while the file that GATE names is absent, and a call likewise with its input.
_HANDLER = """
    import os, time

    def wait_at(gate, stage):
        if gate:
            print(stage, os.environ.get("WORD"))
        while gate and not os.path.exists(gate):
            time.sleep(0.01)

    class EndpointHandler:
        def __init__(self, path):
            self.ballast = b"x" * (int(os.environ.get("MIB", 0)) << 20)
            wait_at(os.environ.get("GATE"), "loading")
            self.word = os.environ["WORD"]

        def __call__(self, data):
            wait_at(data["inputs"], "answering")
            return [self.word, os.getpid()]
"""


def write_speaker(folder):
    return write_files(folder, {"handler.py": _HANDLER})


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def speak(server, name, gate=""):
    """Its word and its process."""
    reply = server.client.post(f"/models/{name}", json={"inputs": str(gate)})
    assert reply.status_code == 200, reply.text
    return tuple(reply.json())


def put(server, name, /, **table):
    return server.client.put(f"/admin/models/{name}", json=table)


def listed(server):
    return {model["name"]: model for model in server.client.get("/admin/models").json()["models"]}
