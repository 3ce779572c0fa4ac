import pytest

from handrail.core.errors import HandrailError
from handrail.targets.requirements import describe_requirements
from tests.support.servers import write_files


def descriptions(tmp_path, line):
    """Of two models with the same requirements.txt, whose other files differ."""
    files = {"requirements.txt": line, "base reqs.txt": "own=={}", "vendor/own.whl": "{}", "own.whl": "{}"}
    folders = (
        write_files(tmp_path / name, {file: text.format(name) for file, text in files.items()})
        for name in "12"
    )
    return [describe_requirements(folder / "requirements.txt") for folder in folders]


@pytest.mark.parametrize(
    "line",
    [
        *(
            "own.whl",
            "./vendor/own.whl ; os_name == 'posix'",
            "file:vendor/own.whl",
            "own @ file:vendor/own.whl",
        ),
        *('-r "base reqs.txt"', "-e .", ".", ".[fast]", "vendor/", "--find-links=vendor", "-f vendor"),
    ],
)
def test_a_local_package_keeps_two_models_apart(tmp_path, line):
    first, second = descriptions(tmp_path, line)
    assert first != second


@pytest.mark.parametrize(
    "line",
    [
        "own",
        "own[fast] >= 1",
        "own==1; os_name == 'posix'",
        "own @ git+https://example.com/own",
        "-i https://example.com",
    ],
)
def test_other_requirements_are_shared(tmp_path, line):
    first, second = descriptions(tmp_path, line)
    assert first == second == [line]


def test_a_file_is_read_as_windows_saves_it_or_its_encoding_is_named(tmp_path):
    file, text = tmp_path / "requirements.txt", "own==1\r\n# café\r\n"
    for data in (
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        f"# coding: cp1252\n{text}".encode("cp1252"),
    ):
        file.write_bytes(data)
        assert describe_requirements(file) == ["own==1"]
    file.write_bytes(text.encode("cp1252"))
    with pytest.raises(HandrailError, match="line 2: the text is not UTF-8"):
        describe_requirements(file)
