"""Each model's requirements.txt, installed by the real pip from wheels made here."""

import json
import signal
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

from tests.support.servers import has_ended, run_handrail, serve, wait_until, write_files
from tests.support.wheels import write_wheel

HANDLER = """
    import importlib
    import config

    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            modules = map(importlib.import_module, data["inputs"].split())
            return [config.NAME, *(module.__version__ for module in modules)]
"""
# A package whose build does not end. It needs nothing, so pip fetches nothing for it.
STALLING_PACKAGE = {
    "slow/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    "slow/backend.py": """
        import os, pathlib, time

        def build_wheel(*arguments, **options):
            pathlib.Path("../building").write_text(str(os.getpid()))
            time.sleep(600)
    """,
}


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", (tmp_path / "wheels").as_uri())
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.chdir(tmp_path)
    for number in ("0.1", "0.2"):
        write_wheel(tmp_path / "wheels", "starlette", number)
    return tmp_path / "wheels"


def write_model(folder, requirements):
    files = {"handler.py": HANDLER, "config.py": f"NAME = {folder.name!r}", "requirements.txt": requirements}
    return write_files(folder, files)


def versions(target, names, *flags):
    result = run_handrail("run", target, "--prompt", names, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)[1:], "Installing" in result.stderr


def environments(tmp_path):
    return [path for path in tmp_path.glob("cache/handrail/environments/v1/*") if path.is_dir()]


def test_two_pins_of_the_servers_own_library_serve_side_by_side(tmp_path):
    pins = {
        "old": "starlette==0.1",
        "new": "starlette==0.2\nnumpy",
        "same": "starlette==0.1  # a note",
        "none": "# no",
    }
    with serve(*(write_model(tmp_path / name, text) for name, text in pins.items())) as server:
        answers = [
            server.client.post(f"/models/{name}", json={"inputs": "starlette numpy"}).json() for name in pins
        ]
    expected = zip(pins, ["0.1", "0.2", "0.1", version("starlette")], strict=True)
    assert answers == [[name, number, version("numpy")] for name, number in expected]
    assert len(environments(tmp_path)) == 2
    assert not list(tmp_path.glob("cache/**/numpy"))


def test_a_second_start_installs_nothing_and_an_edit_to_an_included_file_does(tmp_path):
    folder = write_model(tmp_path / "my model", "-r more/pins.txt")
    pins = write_files(folder, {"more/pins.txt": "starlette==0.1"}) / "more/pins.txt"
    assert versions(folder, "starlette") == (["0.1"], True)
    pins.write_text("# für später\r\nstarlette==0.1\r\n", encoding="utf-16")
    assert versions(folder, "starlette") == (["0.1"], False)
    pins.write_text("starlette==0.2\r\n", encoding="utf-8-sig")
    assert versions(folder, "starlette") == (["0.2"], True)


def test_a_handler_from_the_hub_has_its_requirements_installed(tmp_path, monkeypatch):
    repository = write_files(tmp_path / "hub/models--owner--model", {"refs/main": "abc"})
    write_wheel(write_model(repository / "snapshots/abc", "./own-3.0-py3-none-any.whl"), "own", "3.0")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert versions("owner/model", "own") == (["3.0"], True)


def test_another_torch_brings_the_torchvision_that_was_built_for_it(tmp_path, wheels):
    for number in ("0.1", "0.2"):
        write_wheel(wheels, "torch", number)
        write_wheel(wheels, "torchvision", f"0.{number}", [f"torch=={number}"])
    assert versions(write_model(tmp_path / "model", "torch==0.1"), "torch torchvision")[0] == ["0.1", "0.0.1"]


def test_a_handlers_own_pip_is_that_of_its_environment(tmp_path):
    folder = write_model(tmp_path / "model", "starlette==0.1")
    asks_pip = "import subprocess; __version__ = subprocess.getoutput('pip show starlette')"
    assert "Version: 0.1" in versions(write_files(folder, {"asks_pip.py": asks_pip}), "asks_pip")[0][0]


def test_a_failed_install_is_reported_and_leaves_nothing(tmp_path):
    result = run_handrail("run", write_model(tmp_path / "model", "starlette==0.1\nabsent==1"), "--prompt", "")
    assert result.returncode == 1
    assert "[model] ERROR: No matching distribution found for absent==1" in result.stderr
    assert "requirements.txt failed" in result.stderr.splitlines()[-1]
    assert not environments(tmp_path)


def test_an_interrupted_install_is_stopped_and_leaves_nothing(tmp_path):
    folder = write_files(write_model(tmp_path / "model", "./slow"), STALLING_PACKAGE)
    with serve(folder, wait=False) as server:
        builder = int(
            wait_until(lambda: (folder / "building").exists() and (folder / "building").read_text())
        )
        assert server.client.get("/health").status_code == 503
        assert environments(tmp_path)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(60)
        assert "was stopped, and is undone" in server.log
    wait_until(lambda: has_ended(builder))
    assert not environments(tmp_path)


def test_what_a_killed_install_left_is_not_used(tmp_path):
    folder = write_model(tmp_path / "model", "starlette==0.1")
    versions(folder, "starlette")
    [environment] = environments(tmp_path)
    (environment / "complete").unlink()
    next(environment.glob("lib/*/site-packages/starlette/__init__.py")).write_text("half a fi")
    assert versions(folder, "starlette") == (["0.1"], True)


def test_python_names_an_environment_that_has_nothing_of_the_servers(tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", "own/bin/python", "install", "starlette==0.2"]
    subprocess.run(install, check=True, capture_output=True)
    folder = write_model(tmp_path / "model", "absent==1")
    for python in ("own", "own/bin/python"):
        assert versions(folder, "starlette", "--python", python) == (["0.2"], False)
    assert (
        "No module named 'numpy'"
        in run_handrail("run", folder, "--prompt", "numpy", "--python", "own").stderr
    )
