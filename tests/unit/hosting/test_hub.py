"""Downloads, with the Hub client's network calls replaced."""

import errno
import os
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from handrail.core.errors import HandrailError
from handrail.hosting.hub import download_repository
from handrail.hosting.variables import target_from_variables
from tests.support.servers import write_files


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = SimpleNamespace(listing=[], patterns=None)

    def list_repo_files(self, repo_id, **options):
        if isinstance(hub.listing, Exception):
            raise hub.listing
        return hub.listing

    def snapshot_download(repo_id, allow_patterns, revision, token, tqdm_class):
        hub.asked = (repo_id, revision, token)
        hub.patterns = allow_patterns
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", list_repo_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return hub


def refusal(error_type, status):
    return error_type("no", response=httpx.Response(status, request=httpx.Request("GET", "http://localhost")))


def test_a_checkpoints_other_exports_are_not_fetched(hub):
    wanted = [
        "config.json",
        "merges.txt",
        "model.safetensors",
        "README.md",
        "modeling_own.py",
        "1_Pooling/config.json",
    ]
    hub.listing = [
        *wanted,
        "onnx/config.json",
        "onnx/model.onnx",
        "pytorch_model.bin",
        "consolidated.safetensors",
    ]
    download_repository("owner/model")
    assert hub.patterns == wanted


@pytest.mark.parametrize("code", ["handler.py", "echo/config.pbtxt"])
def test_a_repository_with_code_is_fetched_whole(hub, code):
    hub.listing, hub.patterns = [code, "data/table.bin"], "not called"
    download_repository("owner/model")
    assert hub.patterns is None


def test_a_cached_copy_is_used_when_the_hub_cannot_be_reached(hub, tmp_path):
    snapshot = tmp_path / "models--owner--model/snapshots/abc"
    write_files(tmp_path / "models--owner--model", {"refs/main": "abc", "snapshots/abc/config.json": "{}"})
    hub.listing = ConnectionError()
    assert download_repository("owner/model") == snapshot


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (ConnectionError("no route\nmore"), r"the Hub cannot be reached \(no route\)"),
        (refusal(errors.RepositoryNotFoundError, 404), "the Hub has no such model"),
        (refusal(errors.HfHubHTTPError, 503), "the Hub answered with status 503"),
        (refusal(errors.GatedRepoError, 403), "is gated"),
        (errors.HFValidationError(), "is not a file, a folder or a Hub id"),
    ],
)
def test_a_failure_names_its_cause(hub, failure, reason):
    hub.listing = failure
    with pytest.raises(HandrailError, match=reason):
        download_repository("owner/model")


def test_the_containers_variables_download_a_revision_into_an_empty_folder_once(
    hub, tmp_path, tmp_path_factory
):
    write_files(tmp_path, {"handler.py": "the code"})
    folder = tmp_path_factory.mktemp("root") / "repository"
    variables = {"HF_MODEL_ID": "owner/model", "HF_REVISION": "v2", "HF_HUB_TOKEN": "secret"}
    assert target_from_variables(variables, {}) == f"model={tmp_path}"
    assert hub.asked == ("owner/model", "v2", "secret")
    for _ in range(2):
        assert target_from_variables(variables | {"HF_MODEL_DIR": str(folder)}, {}) == f"model={folder}"
        assert (folder / "handler.py").read_text() == "the code"
        hub.listing = ConnectionError()


def test_a_handler_under_another_name_has_its_repository_fetched_whole(hub):
    hub.listing, hub.patterns = ["own.py", "data/table.bin"], "not called"
    target_from_variables({"HF_MODEL_ID": "owner/model", "HF_DEFAULT_PIPELINE_NAME": "own.py"}, {})
    assert hub.patterns is None


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "is full. Free some space, or set HF_HUB_CACHE"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "is full"),
        (OSError(errno.EROFS, "Read-only file system"), "cannot be written"),
    ],
)
def test_a_cache_that_takes_no_more_is_named(hub, monkeypatch, failure, reason):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=failure))
    with pytest.raises(HandrailError, match=reason):
        download_repository("owner/model")
