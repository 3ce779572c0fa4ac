"""Downloads by the Hub's own client, from a stand-in on loopback."""

import errno
import json
import os
import shutil
import socket
import sys
import threading
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from handrail.check.machine import Conditions, Machine
from handrail.check.targets import check_target
from handrail.core.errors import HandrailError
from handrail.core.specs import EngineSpec
from handrail.targets.container_variables import target_from_variables
from handrail.targets.hub import download as hub_module
from handrail.targets.hub import progress as hub_progress
from handrail.targets.hub.download import download_repository, list_repository
from handrail.worker.runtimes import load_runtime
from tests.support.hubs import TOKEN, mock_hub

MODEL = "owner/model"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CHECKPOINT = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
SHARDED = ["config.json", "model.safetensors.index.json", *SHARDS]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub({}, tmp_path / "home") as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        point_at(monkeypatch, hub.env["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def point_at(monkeypatch, url):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)


def publish(hub, names, version=1, repo_id=MODEL):
    content = {"weight_map": dict(zip("ab", SHARDS, strict=True)), "version": version}
    hub.repositories[repo_id] = {name: json.dumps({"name": name, **content}).encode() for name in names}


def held(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def end_downloads():
    """One that was given up would retry for long once the stand-in had closed."""
    for thread in threading.enumerate():
        if thread.name == "download":
            thread.join()


@pytest.fixture(params=["silent", "closed", 429, 503, "offline"])
def go_down(request, hub, monkeypatch):
    def go_down():
        hub.requests.clear()
        if request.param == "silent":
            hub.is_silent = True
            monkeypatch.setattr(hub_module, "CACHED_TIMEOUT_S", 0.05)
            monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        elif request.param == "closed":
            point_at(monkeypatch, f"http://127.0.0.1:{unheard.getsockname()[1]}")
        elif request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            hub.refusal = request.param

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield go_down


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (
            [*CHECKPOINT, "merges.txt", "README.md", "modeling_own.py", "1_Pooling/config.json"],
            ["onnx/config.json", "onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors"],
        ),
        (["config.json", "pytorch_model.bin"], ["training_args.bin", "tf_model.h5"]),
        (["pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"], ["optimizer.bin"]),
        ([*SHARDED, "pytorch_model.bin.index.json"], ["pytorch_model-00001-of-00001.bin"]),
        (["model.safetensors", "2_Dense/pytorch_model.bin"], ["pytorch_model.bin"]),
        (["adapter_config.json", "adapter_model.bin", "qwen.tiktoken"], ["checkpoint-500/adapter_model.bin"]),
        (["handler.py", "data/table[1].bin"], []),
        (["echo/config.pbtxt", "data/table.bin"], []),
    ],
)
def test_code_comes_whole_and_a_checkpoint_with_one_kind_of_weights(hub, wanted, others):
    publish(hub, [*wanted, *others])
    assert held(download_repository(MODEL)) == set(wanted)


def test_a_cached_copy_is_used_after_one_try(hub, go_down):
    publish(hub, files := [*SHARDED, "handler.py"])
    folder = download_repository(MODEL)
    go_down()
    assert download_repository(MODEL) == folder
    assert len(hub.requests) <= 1
    assert sorted(list_repository(MODEL)) == sorted(files)
    assert check_target(MODEL, Conditions(Machine(2**30))).facts == ("model will be served as a handler.",)


def test_with_no_copy_the_error_says_what_the_hub_did(hub, go_down):
    go_down()
    with pytest.raises(HandrailError, match=r"not a file or a folder, and .*(reached|status \d+|OFFLINE)"):
        download_repository(MODEL)


@pytest.mark.parametrize(
    ("files", "lost", "is_listed"),
    [
        (CHECKPOINT, "model.safetensors", True),
        (CHECKPOINT, "model.safetensors", False),
        (CHECKPOINT, "generation_config.json", True),
        (["config.json", "model.safetensors", "vocab.json", "merges.txt"], "merges.txt", True),
        (SHARDED, SHARDS[1], True),
        (SHARDED, SHARDS[1], False),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter_model.safetensors", False),
        (["config.json", "handler.py", "model.safetensors"], "handler.py", True),
        (["handler.py", "data/table.bin"], "data/table.bin", True),
    ],
)
def test_half_a_copy_is_refused_by_name_and_completed_later(hub, files, lost, is_listed):
    publish(hub, files)
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=lost, max_workers=1)
    if not is_listed:
        shutil.rmtree(f"{constants.HF_HUB_CACHE}/models--owner--model/trees")
    hub.refusal = 503
    with pytest.raises(HandrailError, match=f"lacks {lost}, and the Hub answered with status 503"):
        download_repository(MODEL)
    hub.refusal = None
    assert held(download_repository(MODEL)) == set(files)


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_copy_with_only_what_transformers_reads_is_whole(hub, is_listed):
    publish(hub, [*SHARDED, "README.md", "trainer_state.json", "pytorch_model.bin.index.json"])
    for name in SHARDED:
        huggingface_hub.hf_hub_download(MODEL, name)
    if is_listed:
        huggingface_hub.snapshot_download(MODEL, allow_patterns=SHARDS)
    hub.refusal = 503
    assert held(download_repository(MODEL)) == set(SHARDED)


def test_a_tokenizer_json_stands_for_the_older_files_beside_it(hub):
    publish(hub, [*CHECKPOINT, "vocab.json", "merges.txt"])
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], max_workers=1)
    hub.refusal = 503
    assert "merges.txt" not in held(download_repository(MODEL))


def test_an_update_that_breaks_off_leaves_the_older_copy_in_use(hub, caplog):
    publish(hub, CHECKPOINT)
    older = download_repository(MODEL)
    publish(hub, CHECKPOINT, version=2)
    hub.withheld = {"model.safetensors"}
    assert download_repository(MODEL) == older
    assert "Using the cached copy of owner/model" in caplog.text
    hub.refusal = 503
    assert download_repository(MODEL) == older
    hub.withheld, hub.refusal = set(), None
    assert (newer := download_repository(MODEL)) != older
    hub.refusal = 503
    assert download_repository(MODEL) == newer


@pytest.mark.parametrize("action", ["tree", "resolve"])
def test_a_hub_that_falls_silent_after_the_lookup_leaves_the_copy_in_use(hub, monkeypatch, caplog, action):
    publish(hub, CHECKPOINT)
    older = download_repository(MODEL)
    publish(hub, CHECKPOINT, version=2)
    hub.unanswered = {action}
    monkeypatch.setattr(hub_module, "CACHED_TIMEOUT_S", 0.5 if action == "tree" else 60)
    monkeypatch.setattr(hub_module, "UPDATE_SILENCE_S", 0.1)
    assert download_repository(MODEL) == older
    assert "could not be updated: no answer in 0." in caplog.text
    hub.unanswered = set()
    end_downloads()
    hub.refusal = 503
    assert download_repository(MODEL) == older


def test_with_no_copy_a_listing_that_never_comes_fails_the_start(hub, monkeypatch):
    publish(hub, CHECKPOINT)
    hub.unanswered = {"tree"}
    monkeypatch.setattr(hub_module, "LISTING_TIMEOUT_S", 0.05)
    with pytest.raises(HandrailError, match="Downloading 'owner/model' failed: no answer"):
        download_repository(MODEL)
    hub.unanswered = set()
    end_downloads()


@pytest.mark.parametrize("options", [{}, {"timeout": None}])
def test_a_library_that_asks_a_silent_hub_while_a_checkpoint_loads_is_timed_out(hub, monkeypatch, options):
    """As bitsandbytes does on some CPUs, when it is imported."""
    library = Mock(load_generator=lambda *_: huggingface_hub.get_session().get(constants.ENDPOINT, **options))
    monkeypatch.setitem(sys.modules, "handrail.worker.runtimes.generate.runtime", library)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.is_silent = True
    try:
        with pytest.raises(Exception, match="timed out"):
            load_runtime(EngineSpec("folder"), Mock())
    finally:
        huggingface_hub.set_client_factory(default_client_factory)


def test_the_branch_moves_to_what_was_downloaded_with_no_second_lookup(hub):
    publish(hub, CHECKPOINT)
    folder = download_repository(MODEL, "refs/pr/1")
    assert sum("/revision/" in path for path in hub.requests) == 1
    assert huggingface_hub.try_to_load_from_cache(MODEL, "config.json", revision="refs/pr/1") == str(
        folder / "config.json"
    )


@pytest.mark.parametrize(
    ("repo_id", "reason"),
    [
        ("owner/other", "the Hub has no such model"),
        ("owner/gated", "is gated"),
        ("a/b/c", "is not a file, a folder or a Hub id"),
    ],
)
def test_a_failure_names_its_cause(hub, repo_id, reason):
    publish(hub, CHECKPOINT, repo_id="owner/gated")
    with pytest.raises(HandrailError, match=reason):
        download_repository(repo_id)


def test_the_containers_variables_download_a_revision_into_an_empty_folder_once(hub, tmp_path):
    hub.repositories["owner/gated"], folder = {"handler.py": b"the code"}, tmp_path / "repository"
    variables = {"HF_MODEL_ID": "owner/gated", "HF_REVISION": "v2", "HF_HUB_TOKEN": TOKEN}
    assert target_from_variables(variables, {}).startswith(f"gated={constants.HF_HUB_CACHE}")
    assert hub.requests[0].endswith("/revision/v2")
    for _ in range(2):
        assert target_from_variables(variables | {"HF_MODEL_DIR": str(folder)}, {}) == f"gated={folder}"
        assert (folder / "handler.py").read_text() == "the code"
        hub.refusal = 503


def test_an_adapters_base_is_checked_at_its_revision(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("handrail.check.checkpoints.is_installed", lambda _: False)  # so no dry load
    hub.repositories[MODEL] = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights"}
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": MODEL, "revision": "v2"})
    )
    check_target(str(tmp_path), Conditions(Machine(2**30)))
    assert hub.requests[:2] == [f"/api/models/{MODEL}/revision/v2"] * 2


def test_a_handler_under_another_name_has_its_repository_fetched_whole(hub):
    publish(hub, ["own.py", "data/table.bin"])
    target_from_variables({"HF_MODEL_ID": MODEL, "HF_DEFAULT_PIPELINE_NAME": "own.py"}, {})
    assert "data/table.bin" in hub.fetched


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "is full. Free some space, or set HF_HUB_CACHE"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "is full"),
        (OSError(errno.EROFS, "Read-only file system"), "cannot be written"),
    ],
)
def test_a_cache_that_takes_no_more_is_named(hub, monkeypatch, failure, reason):
    publish(hub, CHECKPOINT)
    monkeypatch.setattr(hub_progress, "follow_download", Mock(side_effect=failure))
    with pytest.raises(HandrailError, match=reason):
        download_repository(MODEL)
