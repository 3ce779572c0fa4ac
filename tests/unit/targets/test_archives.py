import asyncio
import io
import os
import tarfile

import pytest

from handrail.core.errors import HandrailError
from handrail.targets.archives import unpack


def unpack_members(tmp_path, *members):
    with tarfile.open(tmp_path / "env.tar.gz", "w:gz") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o4777
            member.size = 4 if member.isfile() else 0
            archive.addfile(member, io.BytesIO(b"text"))
    asyncio.run(unpack(tmp_path / "env.tar.gz", tmp_path / "env"))
    return tmp_path / "env"


def test_files_and_links_are_kept_but_not_privileges_or_devices(tmp_path):
    folder = unpack_members(
        tmp_path,
        ("./bin/python", tarfile.SYMTYPE, "/usr/bin/python3"),
        ("./bin/tool", tarfile.REGTYPE, ""),
        ("./bin/twin", tarfile.LNKTYPE, "./bin/tool"),
        ("./pipe", tarfile.FIFOTYPE, ""),
    )
    assert str((folder / "bin/python").readlink()) == "/usr/bin/python3"
    assert ((folder / "bin/twin").read_text(), (folder / "bin/tool").stat().st_mode & 0o7777) == (
        "text",
        0o755,
    )
    assert not os.path.lexists(folder / "pipe")


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/new", tarfile.REGTYPE, "")],
        [("{outside}/new", tarfile.REGTYPE, "")],
        [("door", tarfile.SYMTYPE, "{outside}"), ("door/new", tarfile.REGTYPE, "")],
        [("door", tarfile.SYMTYPE, "{outside}"), ("door/new", tarfile.SYMTYPE, "anything")],
        [("twin", tarfile.LNKTYPE, "../outside/kept"), ("twin", tarfile.REGTYPE, "")],
    ],
)
def test_nothing_is_written_outside_the_folder(tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("as it was")
    filled = [
        (name.format(outside=outside), kind, link.format(outside=outside)) for name, kind, link in members
    ]
    with pytest.raises(HandrailError, match="cannot be unpacked"):
        unpack_members(tmp_path, *filled)
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"kept": "as it was"}
