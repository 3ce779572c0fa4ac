import pytest

from handrail.core.errors import HandrailError
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec, Weights
from handrail.targets.resolve import identify_target
from tests.support.servers import write_files


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    files = {
        "both/handler.py": "",
        "both/pipeline.py": "",
        "both/config.json": "{}",
        "old/pipeline.py": "",
        "lr=3/handler.py": "",
        "checkpoint/config.json": "{}",
        "bare.py": "class EndpointHandler: ...",
        "script.py": "print()",
        "ollama/q4.gguf": "GGUF",
    }
    monkeypatch.chdir(write_files(tmp_path, files))


def plan(target, aliases=None):
    only = identify_target(target, EngineOptions(Weights.EXACT), aliases or {}, {})
    return only.info.name, only.spec


@pytest.mark.parametrize(
    ("target", "name", "file", "class_name"),
    [
        ("both", "both", "both/handler.py", "EndpointHandler"),
        ("./both/", "both", "both/handler.py", "EndpointHandler"),
        ("mine=both", "mine", "both/handler.py", "EndpointHandler"),
        ("lr=3", "lr=3", "lr=3/handler.py", "EndpointHandler"),
        ("old", "old", "old/pipeline.py", "PreTrainedPipeline"),
        ("bare.py", "bare", "bare.py", "EndpointHandler"),
    ],
)
def test_a_handler_is_found_and_named(tmp_path, target, name, file, class_name):
    assert plan(target) == (name, HandlerSpec(str(tmp_path / file), class_name))


def test_the_working_directory_is_named_after_its_folder(monkeypatch):
    monkeypatch.chdir("old")
    assert plan(".")[0] == "old"


def test_a_linked_handler_stays_in_the_folder_of_the_link(tmp_path):
    (tmp_path / "checkpoint/handler.py").symlink_to(tmp_path / "bare.py")
    assert plan("checkpoint/handler.py")[1].file == str(tmp_path / "checkpoint/handler.py")


def test_an_aliased_checkpoint_keeps_the_name_of_its_hub_id(tmp_path):
    folder = str(tmp_path / "checkpoint")
    assert plan("owner/big", {"owner/big": folder}) == (
        "big",
        EngineSpec(folder, EngineOptions(Weights.EXACT)),
    )


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("script.py", "defines neither EndpointHandler nor TritonPythonModel"),
        ("checkpoint/config.json", "is nothing that Handrail can serve"),
        ("ollama", "is in GGUF"),
        ("ollama/q4.gguf", "is in GGUF"),
        ("missing.py", "does not exist"),
        ("name=./missing", "does not exist"),
        ("~no-such-user/model", "does not exist"),
        pytest.param("./" + "x" * 5000, "does not exist", id="overlong"),
        ("", "does not exist"),
    ],
)
def test_anything_else_is_refused(target, reason):
    with pytest.raises(HandrailError, match=reason):
        plan(target)
