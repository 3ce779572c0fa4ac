"""The advice to an install that lacks the `engine` extra."""

import json

import pytest

from handrail.app.extras import refuse_if_engine_needed
from handrail.core.errors import HandrailError
from handrail.settings.options import CodeOptions, ModelSettings
from handrail.system.installation import install_command
from tests.support.servers import write_files

ACCELERATED = ModelSettings(code=CodeOptions(accelerate=True))
TRITON = {"echo/config.pbtxt": "", "echo/1/model.py": ""}


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        (
            {"url": "file:///a/b", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "pip install 'handrail[engine] @ git+file:///a/b@c0'",
        ),
        ({"url": "file://HERE", "dir_info": {"editable": True}}, "pip install -e 'HERE[engine]'"),
        ({"url": "file://HERE/gone.whl"}, "pip install '.[engine]', in a checkout of Handrail"),
        (None, "pip install '.[engine]', in a checkout of Handrail"),
    ],
)
def test_the_extra_comes_from_where_handrail_came(tmp_path, monkeypatch, origin, command):
    record = json.dumps(origin).replace("HERE", str(tmp_path)) if origin else ""
    write_files(tmp_path / "handrail-1.dist-info", {"METADATA": "Name: handrail", "direct_url.json": record})
    monkeypatch.syspath_prepend(tmp_path)
    assert install_command("engine") == command.replace("HERE", str(tmp_path))


@pytest.mark.parametrize(
    ("files", "command"),
    [({}, "uv pip install --python HERE"), ({"pipx_metadata.json": "{}"}, "pipx runpip handrail install")],
)
def test_the_extra_goes_into_a_tools_own_environment(tmp_path, monkeypatch, files, command):
    write_files(tmp_path / "handrail-1.dist-info", {"METADATA": "Name: handrail", "INSTALLER": "uv\n"})
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    assert install_command("ray").startswith(f"{command.replace('HERE', str(tmp_path))} '.[ray]'")


@pytest.mark.parametrize(
    ("files", "own_packages"),
    [
        ({"handler.py": ""}, {"requirements.txt": "torch"}),
        (TRITON, {"echo/requirements.txt": "torch"}),
        (TRITON, {"echo/config.pbtxt": 'parameters { key: "EXECUTION_ENV_PATH" }'}),
    ],
)
def test_accelerated_code_is_refused_unless_it_may_bring_its_own_torch(tmp_path, files, own_packages):
    with pytest.raises(HandrailError, match="--accelerate needs torch"):
        refuse_if_engine_needed(str(write_files(tmp_path, files)), ACCELERATED, {})
    refuse_if_engine_needed(str(write_files(tmp_path, own_packages)), ACCELERATED, {})
