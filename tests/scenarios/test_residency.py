"""Models that load on demand, idle, and take turns within a memory budget."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import handrail
from tests.support.changes import ADMIN_KEY, bearer, put, speak, write_speaker
from tests.support.checkpoints import tiny_llama
from tests.support.servers import has_ended, serve, wait_until, write_files
from tests.support.timings import phases_of, read_timing
from tests.support.triton_repositories import (
    TENSORS,
    answerers,
    index,
    readiness,
    write_ensemble,
    write_model,
)

MIB = 2**20
BALLAST = "b'x' * (100 << 20)"  # with its Python, two such models fit in the budget, and three do not
BUDGET_MIB = 310
HANDLER = """
import os, pathlib

class EndpointHandler:
    def __init__(self, path):
        self.name, self.ballast = pathlib.Path(path).name, {ballast}

    def __call__(self, data):
        return {{self.name: os.getpid()}}
"""
CALLER = f"""
import numpy as np
import triton_python_backend_utils as pb_utils

def call(name):
    inputs = [pb_utils.Tensor("IN", np.array([""], object))]
    return pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=["OUT"]).exec()

class TritonPythonModel:
    def initialize(self, args):
        self.ballast = {BALLAST}

    def execute(self, requests):
        return [call("first")]
"""
# In place of torch, a card on which each request reserves another GiB.
ON_A_GPU = """
import sys
from types import SimpleNamespace as Fake

class EndpointHandler:
    def __init__(self, path):
        self.reserved = 0
        cuda = Fake(is_initialized=lambda: True, device_count=lambda: 1)
        cuda.memory_reserved = lambda card: self.reserved
        sys.modules["torch"] = Fake(version=Fake(cuda="13.0"), cuda=cuda)

    def __call__(self, data):
        self.reserved += 2**30
        return {}
"""
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"


def write_handler(folder, ballast=BALLAST):
    return write_files(folder, {"handler.py": HANDLER.format(ballast=ballast)})


def metric(server, name):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = (one for family in families for one in family.samples if one.name == f"handrail_{name}")
    return {one.labels["model"]: one.value for one in samples}


def loaded(server):
    return {name for name, size in metric(server, "model_memory_bytes").items() if size}


def ask(server, name):
    return server.client.post(f"/models/{name}", json={"inputs": ""})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("residency")
    word = f"setattr(self, 'ballast', {BALLAST}) or args['model_name']"
    for name, config in {"first": "", "second": "", "stateful": SEQUENCES}.items():
        write_model(folder / "repository" / name, word, config)
    write_ensemble(folder / "repository/both", "first", "second")
    write_files(folder / "repository/caller", {"config.pbtxt": TENSORS, "1/model.py": CALLER})
    for name in "abc":
        write_handler(folder / name)
    write_files(folder / "gpu", {"handler.py": ON_A_GPU})
    write_handler(folder / "huge", f"b'x' * ({BUDGET_MIB} << 20)")
    write_handler(folder / "broken", "open(f'{path}/weights').read()")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    targets = [folder / name for name in ("a", "b", "c", "gpu", "huge", "broken", "repository")]
    with serve(*targets, "--lazy", f"--memory-budget={BUDGET_MIB}MiB") as server:
        yield server
        assert "beyond --memory-budget" not in server.log
        assert "inside Handrail" not in server.log


def test_probes_wake_nothing_and_the_model_unused_longest_makes_room(server):
    for path in (
        "/v2/models/both/ready",
        "/v2/models/first/config",
        "/models/a/health",
        "/info",
        "/v1/models",
    ):
        assert server.client.get(path).status_code == 200, path
    assert (readiness(server), index(server, "first")) == ([200, 200], [("1", "READY")])
    assert (loaded(server), server.workers()) == (set(), [])

    pids = {name: ask(server, name).json()[name] for name in "aba"}
    assert all(100 * MIB < metric(server, "model_memory_bytes")[name] < 150 * MIB for name in "ab")
    assert list(ask(server, "c").json()) == ["c"]
    assert (loaded(server), has_ended(pids["b"])) == ({"a", "c"}, True)
    assert server.log.index("Unloaded 'b'") < server.log.index("Loaded 'c'")
    assert ask(server, "a").json() == {"a": pids["a"]}


def test_mixed_models_take_turns_under_load_and_an_open_sequence_keeps_its_process(server):
    began = answerers(server, "stateful", sequence_id=7, sequence_start=True)
    expected = {"a": ["a"], "b": ["b"], "both": ["first", "second"], "second": ["second"]}

    def names(model):
        return list(ask(server, model).json() if len(model) == 1 else answerers(server, model))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(names, [*expected] * 4)) == [*expected.values()] * 4
    assert answerers(server, "stateful", sequence_id=7, sequence_end=True) == began

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(names, ["caller", "a"] * 3)) == [["first"], ["a"]] * 3
    assert len(server.workers()) == 2


def test_a_failed_load_gives_its_cause_and_is_tried_again(server, folder):
    failed = ask(server, "broken")
    assert failed.status_code == 503
    assert "FileNotFoundError: [Errno 2] No such file or directory: 'broken/weights'" in failed.text
    assert (server.client.get("/models/broken/health").status_code, readiness(server)) == (503, [200, 200])
    (folder / "broken/weights").touch()
    wait_until(lambda: ask(server, "broken").status_code == 200)
    assert server.client.get("/models/broken/health").status_code == 200


def test_a_model_larger_than_the_budget_is_refused_and_not_loaded_twice(server):
    for _ in range(2):
        refused = ask(server, "huge")
        assert refused.status_code == 503
        assert f"may have {BUDGET_MIB} MiB (--memory-budget)" in refused.text
    assert server.log.count("'huge' needs at least") == 1
    assert list(ask(server, "a").json()) == ["a"]


def test_a_model_that_grows_on_a_gpu_displaces_the_others(server):
    assert [ask(server, name).status_code for name in ("a", "gpu")] == [200, 200]
    wait_until(lambda: loaded(server) == {"gpu"})
    assert metric(server, "model_memory_bytes")["gpu"] > 2**30
    assert list(ask(server, "a").json()) == ["a"]
    assert loaded(server) == {"a"}


def test_requests_that_wait_for_an_old_version_to_load_go_to_the_new_one(tmp_path):
    def replace(word, gate=""):
        table = {"target": "./speaker", "env": {"WORD": word, "GATE": str(gate), "MIB": "100"}}
        return put(server, "a", **table).status_code

    write_speaker(tmp_path / "speaker")
    write_model(tmp_path / "hanging", "time.sleep(600)", SEQUENCES)
    write_model(tmp_path / "mended", "'mended'", SEQUENCES)
    (file := tmp_path / "site.toml").write_text(f'{ADMIN_KEY}[[models]]\nname = "net"\ntarget = "hanging"')
    flags = ("--allow-model-changes", "--lazy", "--memory-budget=200MiB", "--access-log")
    with ThreadPoolExecutor() as pool, serve(file, *flags) as server:
        server.client.headers.update(bearer("ops-secret"))
        assert replace("old") == 201
        replacing = pool.submit(replace, "new", tmp_path / "loaded")
        server.wait_for_log("loading new")  # for which the old one had to go
        waiting = pool.submit(ask, server, "a")
        wait_until(lambda: metric(server, "requests_waiting")["a"])
        (tmp_path / "loaded").touch()
        assert (replacing.result(), tuple(waiting.result().json())) == (200, speak(server, "a"))
        timing = read_timing(waiting.result().headers["server-timing"])
        assert (timing["model"], timing["key"], phases_of(timing)[0]) == ("a", "ops", "load")
        assert ("Loaded 'a'" in server.log, "error=" in server.log) == (False, False)

        stuck = []
        for mark in ("sequence_start", "sequence_end"):
            stuck.append(pool.submit(answerers, server, "net", sequence_id=7, **{mark: True}))
            wait_until(lambda: metric(server, "requests_waiting")["net"] == len(stuck))
        wait_until(lambda: "net" in loaded(server))
        put(server, "net", target="mended").raise_for_status()
        assert [list(one.result(60)) for one in stuck] == [["mended"]] * 2
        wait_until(lambda: len(server.workers()) == len(loaded(server)))


def test_a_checkpoint_whose_files_exceed_the_budget_stops_even_a_lazy_start(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "llama")
    with pytest.raises(handrail.Error, match=r"'llama' needs at least \d+ KiB, and .* may have 1 KiB"):
        handrail.load(tmp_path / "llama", lazy=True, memory_budget="1KiB")


def test_in_python_a_file_chooses_which_models_idle(tmp_path):
    for name in ("kept", "idling"):
        write_handler(tmp_path / name, "None")
    text = (
        "idle-unload = 0.2\n[[models]]\ntarget = './kept'\nidle-unload = 0\n[[models]]\ntarget = './idling'"
    )
    with handrail.load(write_files(tmp_path, {"site.toml": text}) / "site.toml", lazy=True) as models:
        kept, idling = (models({"inputs": ""}, model=name)[name] for name in ("kept", "idling"))
        wait_until(lambda: has_ended(idling))
        assert models({"inputs": ""}, model="idling")["idling"] != idling
        assert models({"inputs": ""}, model="kept") == {"kept": kept}
