import os

import pytest

from handrail.core import limits
from handrail.core.errors import HandrailError


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "media"
    for file in (root / "sub" / "ş 1.png", tmp_path / "secret", tmp_path / "media-private" / "secret"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(file.name.encode())
    (root / "inward").symlink_to("sub/ş 1.png")
    (root / "outward").symlink_to(tmp_path / "secret")
    (root / "up").symlink_to(tmp_path)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    return root


def test_a_file_under_the_root_is_read(fetch, root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    urls = [(root / "sub" / "ş 1.png").as_uri(), f"FILE://localhost{root}/inward", f"file:{root}/inward"]
    assert fetch(*urls, root=str(tmp_path / "alias")) == ["ş 1.png".encode()] * 3


def test_no_file_is_read_without_a_root(fetch, root):
    with pytest.raises(HandrailError, match="only if started with --media-root"):
        fetch(f"file://{root}/inward")


@pytest.mark.parametrize(
    "path",
    [
        *("../secret", "%2e%2e/secret", "../media-private/secret", "outward", "up/secret", "../absent"),
        *("absent", "", "sub", "pipe", "pipe/a", "loop", "loop/../outward", "inward%00"),
    ],
)
def test_anything_else_gets_one_answer_that_names_no_path(fetch, root, path):
    with pytest.raises(HandrailError) as raised:
        fetch(f"file://{root}/{path}", root=str(root))
    assert (
        str(raised.value) == "The file: URL names no readable, regular file under the server's --media-root."
    )


def test_a_link_that_appears_after_the_check_is_not_followed(fetch, root, monkeypatch):
    def resolve_then_swap(path, resolve=os.path.realpath):
        resolved = resolve(path)
        if resolved.endswith("sub/secret"):
            (root / "sub").rename(root / "old")
            (root / "sub").symlink_to(root.parent)
        return resolved

    (root / "sub" / "secret").write_bytes(b"harmless")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "realpath", resolve_then_swap)
        with pytest.raises(HandrailError, match="no readable, regular file"):
            fetch(f"file://{root}/sub/secret", root=str(root))


@pytest.mark.parametrize("url", ["file://other.test{}/inward", "file:inward", "file://{}/inward?a"])
def test_a_malformed_file_url_is_explained(fetch, root, url):
    with pytest.raises(HandrailError, match="file:///PATH"):
        fetch(url.format(root), root=str(root))


def test_a_file_has_the_limit_of_a_download(fetch, root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCHED_IMAGE_BYTES", 2**20)
    (root / "a").write_bytes(bytes(2**20))
    (root / "b").write_bytes(bytes(2**20 + 1))
    assert fetch(f"file://{root}/a", root=str(root)) == [bytes(2**20)]
    with pytest.raises(HandrailError, match="limit of 1 MiB"):
        fetch(f"file://{root}/b", root=str(root))
