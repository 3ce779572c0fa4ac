"""The public names, and the settings that `load` takes."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import handrail
from handrail.core.specs import Weights
from handrail.settings import declarations
from handrail.settings.keywords import read_keywords
from tests.support.servers import write_files

# Each is a promise. A new flag for models becomes a setting too, and is added here on purpose.
SETTINGS = """
    accelerate alias backend_config cache_memory compat device disable_auto_complete_config draft env
    exit_on_error exit_timeout_secs idle_unload lazy load_model log_error log_file log_info log_verbose
    log_warning lora max_clip_seconds max_frames max_json_depth max_media_items max_pixels max_queue
    max_schema_size max_total_tokens media_host media_root memory_budget model_control_mode model_repository
    overlap python reload repository_poll_secs shared_tmp task timeout trust_remote_code weight_cache
    weights workers
"""


def test_the_public_names_are_these():
    assert handrail.__all__ == ["Error", "Model", "load"]
    assert dir(handrail) == ["Error", "Model", "__version__", "load"]
    assert [name for name in dir(handrail.Model) if not name.startswith("_")] == ["batch", "close", "stream"]
    assert list(inspect.signature(handrail.load).parameters) == ["target", "settings"]
    assert issubclass(handrail.Error, Exception)
    assert not hasattr(handrail, "Session")


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = {*sys.modules}; import handrail; print(*{*sys.modules} - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "handrail\n"


def test_the_settings_are_these():
    def is_taken(keyword):
        try:
            return read_keywords("./model", {keyword: None})
        except handrail.Error:
            return False

    keywords = [setting.keyword for setting in declarations.SETTINGS.values()]
    assert sorted(filter(is_taken, keywords)) == SETTINGS.split()


def test_settings_take_paths_tuples_and_dicts(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"media/.keep": "", "near/.keep": ""}))
    monkeypatch.setenv("HANDRAIL_API_KEY", "secret")
    lora = {"a": Path("absent"), "b": "near", "c": "owner/adapter"}
    given = {"lora": lora, "media_root": "media", "media_host": ("a", "b"), "env": {"FILE": Path("x")}}
    settings = read_keywords(Path("model"), {**given, "weights": "int4", "device": None})
    (target,) = settings.targets
    engine = target.settings.engine
    assert target.text == str(tmp_path / "model")
    assert settings.adapters == {"a": str(tmp_path / "absent"), "b": str(tmp_path / "near"), "c": lora["c"]}
    assert (engine.weights, engine.device) == (Weights.INT4, "auto")
    assert (engine.fetching.hosts, engine.fetching.root) == (("a", "b"), str(tmp_path / "media"))
    assert target.settings.environment == {"FILE": "x", "HANDRAIL_API_KEY": ""}


def test_a_keyword_beats_a_file_whose_server_settings_are_left_out(tmp_path):
    text = 'port = 1\nray = "local"\ntimeout = 5\n[[models]]\ntarget = "./a"\nworkers = 2\nmax-queue = 3'
    settings = read_keywords(write_files(tmp_path, {"site.toml": text}) / "site.toml", {"max_queue": 4})
    own = settings.targets[0].settings
    assert (settings.ray, own.queue.timeout_s, own.code.workers, own.queue.max_waiting) == (None, 5, 2, 4)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("./a", {"port": 80}, "port is a setting of `handrail serve`, and `load` starts no server"),
        ("./a", {"replicas": 2}, "replicas is a setting of `handrail serve`"),
        ("./a", {"max_queu": 1}, "no setting 'max_queu'; did you mean 'max_queue'"),
        ("./a", {"max_queue": -1}, "max_queue takes a whole number from 0, and '-1' is not that"),
        ("./a", {"max_queue": True}, "max_queue takes a whole number from 0, and this is a boolean"),
        ("./a", {"weights": {"int4"}}, "weights takes one of .* and this is of type set"),
        ("./a", {"lora": "a=b"}, "lora takes a dict, as in lora={"),
        ("./a", {"env": {"A": 1}}, "env.A takes a string"),
        ("./a", {"strict_model_config": True}, "is written disable_auto_complete_config"),
        ("./a", {"cache_memory": "1GB"}, "^cache_memory applies to checkpoints that generate"),
        (Path("absent"), {}, "absent' does not exist"),
        ("./empty.toml", {}, "empty.toml names no model"),
        (None, {}, "The target is a path or a Hub id, and None is neither"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(target, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a/handler.py": "", "empty.toml": ""}))
    with pytest.raises(handrail.Error, match=message):
        handrail.load(target, **settings)
