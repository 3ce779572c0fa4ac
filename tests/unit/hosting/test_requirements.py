import pytest

from handrail.hosting.requirements import describe_requirements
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
