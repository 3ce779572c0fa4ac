"""What a user is told while a model comes from the Hub, or when it cannot."""

import signal

import pytest

from tests.support.hubs import SLOW, TOKEN, mock_hub
from tests.support.servers import run_handrail, write_files
from tests.support.terminals import on_terminal

ECHO = b"class EndpointHandler:\n def __init__(self, path): pass\n def __call__(self, data): return data"
REPOSITORIES = {
    "owner/draft": {"config.json": b"{}", "model.safetensors": b"weights"},
    "owner/gated": {"handler.py": ECHO},
    "owner/large": {"config.json": b"{}", "model.safetensors": SLOW},
    "owner/large-handler": {"handler.py": ECHO, "model.safetensors": SLOW},
}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(REPOSITORIES, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def base_install(tmp_path):
    write_files(tmp_path, {"site/sitecustomize.py": "import sys; sys.modules['torch'] = None"})
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_a_gated_model_asks_for_a_token_and_then_comes_with_one_plain_line(hub):
    def run(token, target="owner/gated"):
        return run_handrail("run", target, "--prompt", "hi", env=hub.env | {"HF_TOKEN": token})

    page = f"{hub.env['HF_ENDPOINT']}/owner/gated"
    assert run("").stderr.startswith(
        f"error: 'owner/gated' is gated: accept its terms at {page}, then set HF_TOKEN"
    )
    assert "your token does not open it" in run("hf_other").stderr
    result = run(TOKEN)
    assert result.stdout == '{"inputs":"hi"}\n'
    assert result.stderr == f"Downloading owner/gated into {hub.env['HF_HUB_CACHE']}.\ngated (handler)\n"
    assert run("", "owner/gaited").stderr.endswith("token that may read it. Did you mean 'owner/gated'?\n")


def test_a_terminal_shows_a_downloads_bytes_and_ctrl_c_ends_it(hub, tmp_path):
    with on_terminal("serve", "owner/large", "--port", 0, env=hub.env) as terminal:
        terminal.wait_for(r"Downloading owner/large  \[[#-]{20}\] [1-9]\d*/1,000 MB")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(20) == 130
        assert terminal.screen == [f"Downloading owner/large into {hub.env['HF_HUB_CACHE']}.", ""]
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("arguments", "subject"),
    [
        (["owner/large"], "'owner/large' is a checkpoint, which"),
        (["--env", "HF_MODEL_ID=owner/large"], "'owner/large' is a checkpoint, which"),
        (["owner/large-handler", "--accelerate"], "--accelerate"),
    ],
)
def test_a_base_install_names_the_extra_before_it_fetches_anything(hub, base_install, arguments, subject):
    result = run_handrail("serve", *arguments, "--port", 0, env=hub.env | base_install)
    assert result.stderr.startswith(f"error: {subject} needs torch and transformers.")
    assert result.stderr.endswith("[engine]'\n")
    assert not hub.fetched


def test_a_base_install_runs_a_handler_that_has_a_checkpoint_beside_it(tmp_path, base_install):
    folder = write_files(tmp_path / "model", {"handler.py": ECHO.decode(), "config.json": "{}"})
    assert run_handrail("run", folder, "--prompt", "hi", env=base_install).stdout == '{"inputs":"hi"}\n'


def test_check_fetches_no_draft_and_still_refuses_what_it_can(hub, tmp_path):
    def check(lines):
        (tmp_path / "m.toml").write_text(f'[[models]]\ntarget = "./echo"\n{lines}')
        return run_handrail("check", tmp_path / "m.toml", env=hub.env)

    write_files(tmp_path, {"echo/handler.py": ECHO.decode()})
    assert "draft applies to checkpoints that generate" in check('draft = "owner/draft"').stderr
    assert "has no config.json" in check('accelerate = true\ndraft = "./echo"').stderr
    assert not hub.fetched
