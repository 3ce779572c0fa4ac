"""What the sdist holds, and the wheel that is built from it."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

_BUILT = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so")  # an old file list would hide a gap


def files_under(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_with_no_compiler_the_wheel_has_every_source_file_and_no_other(pytestconfig, tmp_path):
    root, tree, built = pytestconfig.rootpath, tmp_path / "tree", tmp_path / "dist"
    for folder in ("src", "kernels"):
        shutil.copytree(root / folder, tree / folder, ignore=_BUILT)
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(root / file, tree)
    sources, needed = files_under(tree / "src"), files_under(tree)

    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", built, tree]
    subprocess.run(command, env={**os.environ, "CC": str(tmp_path / "absent")}, check=True)

    with tarfile.open(next(built.glob("*.tar.gz"))) as sdist:
        assert needed - {name.partition("/")[2] for name in sdist.getnames()} == set()
    with zipfile.ZipFile(next(built.glob("*-abi3-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
