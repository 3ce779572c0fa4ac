"""Models with different settings, from one file, in real processes."""

import json

import pytest

from tests.support.manual import ROOT
from tests.support.servers import run_handrail, serve, write_files

HANDLER = """
    import os

    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            return [os.environ.get(name) for name in data["inputs"].split()]
"""
ONE_MODEL = """
    port = 1
    env = { COLOUR = "grey", SHAPE = "round", SIZE = "small" }

    [[models]]
    name = "first"
    target = "le modèle"
    workers = 2
    env = { COLOUR = "écru", SIZE = "medium" }
"""
TWO_MODELS = f"""
    api-key = "secret"
    {ONE_MODEL}
    [[models]]
    name = "second"
    target = "le modèle"
"""


@pytest.fixture
def site(tmp_path):
    files = {"le modèle/handler.py": HANDLER, "one.toml": ONE_MODEL, "two.toml": TWO_MODELS}
    return write_files(tmp_path / "my site", files)


def test_each_model_is_served_with_its_own_settings(site):
    with serve(site / "two.toml", "--env", "SIZE=large") as server:
        assert server.client.post("/", json={"inputs": ""}).status_code == 401
        server.client.headers["Authorization"] = "Bearer secret"
        answers = [
            server.client.post(path, json={"inputs": "COLOUR SHAPE SIZE"}).json()
            for path in ("/", "/models/second")
        ]
        assert answers == [["écru", "round", "large"], ["grey", "round", "large"]]
        colours = sorted(worker.environ()["COLOUR"] for worker in server.workers())
        assert colours == ["grey", "écru", "écru"]


def test_run_takes_a_file_of_one_model_and_keeps_the_key_from_its_worker(site):
    arguments = ("--prompt", "COLOUR HANDRAIL_API_KEY")
    result = run_handrail("run", site / "one.toml", *arguments, env={"HANDRAIL_API_KEY": "secret"})
    assert json.loads(result.stdout) == ["écru", None]
    assert (
        "`run` takes a file with one [[models]]" in run_handrail("run", site / "two.toml", *arguments).stderr
    )


def test_check_reports_on_each_model_whatever_the_locale(site):
    result = run_handrail("check", site / "two.toml", env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert result.returncode == 0
    assert "first will be served as a handler.\nsecond will be served as a handler." in result.stdout


def test_check_warns_of_a_key_whose_secret_is_missing(tmp_path):
    file = tmp_path / "keys.toml"
    file.write_text(
        f'[[models]]\ntarget = "{ROOT}/examples/handler/redact"\n'
        '[[keys]]\nname = "ada"\nsecret-env = "ADA_KEY"\n'
    )
    missing, given = (run_handrail("check", file, env={"ADA_KEY": secret}) for secret in ("", "secret"))
    assert (missing.returncode, given.returncode) == (0, 0)
    assert "keys.toml: warning: The variable in the secret-env of the key 'ada' is unset" in missing.stdout
    assert "The server needs every key's secret." in missing.stdout
    assert "will not start" not in missing.stdout  # the verdict under a warning says the opposite
    assert "It is clean" in given.stdout
