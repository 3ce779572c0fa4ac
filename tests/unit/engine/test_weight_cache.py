"""Packed weights on disk: a second start reads them, and nothing that happens to them changes an answer."""

import os

import pytest
import torch

from handrail.core.specs import EngineOptions, Weights
from handrail.engine import loader
from handrail.engine.checkpoint_files import read_config
from handrail.engine.engine import Engine, Prompt
from handrail.engine.ops import choose_ops, native
from handrail.engine.ops.memory import reserve
from handrail.engine.ops.packing import CpuTraits, pack
from handrail.engine.ops.weight_cache import WeightCache
from tests.support.checkpoints import greedy_run, tiny_llama

MATRICES = 9  # four in each of two layers, and the output layer


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads the checkpoint, and returns its logits and the number of matrices that it had to pack."""
    torch.manual_seed(0)
    tiny_llama(num_hidden_layers=2).save_pretrained(folder := tmp_path / "model")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "_LEAST_CACHED_BYTES", 0)
    packed = []
    monkeypatch.setattr(native, "pack", lambda *given, **more: packed.append(1) or pack(*given, **more))

    def load(weights=Weights.INT8, **options):
        packed.clear()
        ops = choose_ops(weights, "cpu")
        network = loader.load_network(folder, read_config(folder), ops, EngineOptions(**options))
        ops.finish_caching()
        return greedy_run(Engine(network), [Prompt([5, 6, 7])], 2)[0][1].tolist(), len(packed)

    return load


def cached_files(tmp_path):
    return sorted(tmp_path.glob("cache/handrail/weights/*/*"))


def test_a_second_start_packs_nothing_in_any_format(start, tmp_path):
    first = {weights: start(weights) for weights in Weights}
    for weights, (logits, _) in first.items():
        assert start(weights) == (logits, 0)
    assert first[Weights.INT8][1] == MATRICES
    assert first[Weights.INT4][1] == 2 * MATRICES - 1  # the layers' are rounded, and then fitted
    assert cached_files(tmp_path)[0].parent.stat().st_mode & 0o077 == 0


def test_a_checkpoint_that_is_overwritten_with_its_old_size_and_time_is_packed_again(start, tmp_path):
    old, _ = start()
    before = (file := tmp_path / "model/model.safetensors").stat()
    other = tiny_llama(num_hidden_layers=2)
    other.model.layers[0].mlp.down_proj.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    file.write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start() == start(weight_cache_bytes=0)
    assert start()[0] != old


def test_damaged_files_are_packed_again(start, tmp_path):
    logits, _ = start()
    missing, empty, short, ragged, holed, *_ = cached_files(tmp_path)
    missing.unlink()
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:-64])
    ragged.write_bytes(ragged.read_bytes()[:-3])
    whole = holed.read_bytes()
    holed.write_bytes(whole[:200] + bytes(100) + whole[300:])
    assert [start(), start()] == [(logits, 5), (logits, 0)]


def test_calibration_gives_the_same_weights_whatever_part_of_them_was_cached(start, tmp_path):
    logits, _ = start(Weights.INT4)
    for file in cached_files(tmp_path)[::2]:
        file.unlink()
    assert start(Weights.INT4)[0] == logits
    assert start(Weights.INT4) == (logits, 0)


def test_a_cache_that_is_off_or_cannot_be_written_does_not_stop_the_start(start, tmp_path):
    expected = start(weight_cache_bytes=0)
    assert not (tmp_path / "cache").exists()
    (tmp_path / "cache").write_text("not a folder")
    assert start() == start() == expected


def test_the_checkpoint_used_longest_ago_makes_room_and_the_limit_holds(tmp_path):
    matrix = pack(torch.randn(64, 64), Weights.INT8, CpuTraits())
    limit = int(2.5 * len(matrix.data))

    def use(key, *names):
        cache = WeightCache(tmp_path, key, limit)
        found = [cache.read(name, reserve) is not None for name in names]
        for name in names:
            cache.write_later(name, matrix)
        cache.wait()
        for folder in tmp_path.iterdir():  # a file system's clock is coarse
            os.utime(folder, (0, folder.stat().st_mtime - 10))
        assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= limit
        return found

    use("a", "x"), use("b", "x")
    assert WeightCache(tmp_path, "a", limit).read("x", reserve) is not None
    use("c", "x")
    assert [WeightCache(tmp_path, key, limit).read("x", reserve) is not None for key in "abc"] == [1, 0, 1]
    use("large", "x", "y", "z")
    assert use("large", "x", "y", "z") == [True, True, False]
