import shutil

import pytest

from handrail.cluster import folder_sync
from handrail.core.errors import HandrailError
from tests.support.servers import write_files

FILES = {
    "handler.py": "code",
    "data/weights.bin": "0123456789" * 5,
    "data/empty": "",
    ".git/HEAD": "left out",
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(folder_sync, "PIECE_BYTES", 16)
    folder = write_files(tmp_path / "first/model", FILES)
    (folder / "1").mkdir()
    (folder / "linked").symlink_to(write_files(tmp_path, {"blob": "far"}) / "blob")
    (folder / "data/loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    (folder / "handler.py").chmod(0o755)
    return folder


def sync_folder(source, path_here, listing=None):
    listing = listing or folder_sync.list_folder(source)
    return folder_sync.sync_folder(
        path_here, listing, lambda _, places: folder_sync.read_pieces(source, places)
    )


def test_a_node_that_lacks_a_folder_copies_it_once(source, tmp_path):
    listing = folder_sync.list_folder(source)
    copy = sync_folder(source, tmp_path / "absent/model")
    found = {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()}
    assert found == {name: text for name, text in FILES.items() if name[0] != "."} | {"linked": "far"}
    assert (copy.name, (copy / "1").is_dir(), (copy / "handler.py").stat().st_mode & 0o100) == (
        "model",
        True,
        0o100,
    )
    shutil.rmtree(source)
    assert sync_folder(source, tmp_path / "absent/model", listing) == copy


def test_a_folder_at_the_same_path_is_used_only_if_it_is_the_same(source, tmp_path):
    here = shutil.copytree(sync_folder(source, tmp_path / "absent/model"), tmp_path / "second/model")
    assert sync_folder(source, here) == here
    (here / "handler.py").write_text("edit")
    assert (sync_folder(source, here) / "handler.py").read_text() == "code"


def test_a_copy_that_an_edit_overtakes_is_not_kept(source, tmp_path):
    listing = folder_sync.list_folder(source)
    (source / "handler.py").write_text("edit")
    with pytest.raises(HandrailError, match="changed while it was copied"):
        sync_folder(source, tmp_path / "absent/model", listing)
    (source / "handler.py").write_text("code")
    assert (sync_folder(source, tmp_path / "absent/model") / "handler.py").read_text() == "code"
