"""Reads a requirements.txt just far enough to tell when it has changed. pip does the real reading."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from handrail.core.errors import HandrailError

_CODING = re.compile(rb"(.*\n)?#.*coding[:=]")  # pip reads such a file in the encoding that it states
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUSION = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*[\"']?([^\"']+)[\"']?")
_PREFIX = re.compile(r"""^((-\w|--[\w-]+)[\s=]*|[\w.-]+(\[.*\])?\s*@\s*)?["']?(file:(//)?)?""")
# A name and its versions, a hash or a remote URL: none of these depends on the folder that it is read in.
_FOLDERLESS = re.compile(r"\w[\w.-]*\s*($|[\[(<>=!~;])|--hash|.*\b(?!file)\w+://")


def describe_requirements(file: Path) -> list[str]:
    """Its lines, those of the files that it includes, and the state of the local packages that they name."""
    return list(_describe(file, file.parent, set()))


def _describe(file: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(file.resolve())
    for line in filter(None, (_COMMENT.sub("", line).strip() for line in _read(file).splitlines())):
        if (inclusion := _INCLUSION.fullmatch(line)) and _is_file(included := file.parent / inclusion[2]):
            yield inclusion[1]
            if included.resolve() not in seen:
                yield from _describe(included, root, seen)
            continue
        yield line
        place = re.split(r"""[;\["']""", _PREFIX.sub("", line))[0].strip()
        if _is_file(root / place):
            facts = (root / place).stat()
            yield f"{root / place} {facts.st_size} {facts.st_mtime_ns}"
        elif line.startswith(".") or not _FOLDERLESS.match(line):
            yield str(root)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # a line need not be a possible name
        return False


def _read(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise HandrailError(f"{file} cannot be read: {error.strerror}.") from error
    try:  # PowerShell writes UTF-16
        return data.decode(json.detect_encoding(data), "replace" if _CODING.match(data) else "strict")
    except UnicodeDecodeError as error:  # pip would end in a traceback
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HandrailError(f"{file}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
