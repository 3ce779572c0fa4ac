"""`handrail run --input`, with a handler and a Triton model."""

import base64
import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from handrail.cli.commands import commands
from handrail.core.errors import HandrailError
from tests.support.clips import make_picture
from tests.support.servers import has_ended, wait_until, write_files
from tests.support.triton_repositories import request_body, write_model

HANDLER = """
    import os, pathlib, time, zlib

    class EndpointHandler:
        def __init__(self, path):
            assert not os.path.exists("broken")
            self.calls, self.job = 0, os.getppid()

        def __call__(self, data):
            given, self.calls = data["inputs"], self.calls + 1
            while self.calls == int(os.environ.get("STALL_AT", 0)) and os.getppid() == self.job:
                time.sleep(0.01)
            if given == "break":
                pathlib.Path("broken").touch()
            if given in ("crash", "break"):
                os._exit(1)
            if given == "count":
                return (number for number in range(2))
            if isinstance(given, bytes):
                given = zlib.crc32(given)
            return {"saw": getattr(given, "size", given), **data.get("parameters", {})}
"""


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"app/handler.py": HANDLER}))
    monkeypatch.setattr("handrail.cli.batch._LOG_EVERY_S", 0)


def run(*words, target="app"):
    """The lines of standard output, and the last word on the job."""
    result = CliRunner().invoke(commands, ["run", target, *words])
    if not isinstance(result.exception, HandrailError | None):
        raise result.exception
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    return lines, result.exception.message if result.exception else result.stderr


def outcomes(lines):
    assert len({line["source"] for line in lines}) == len(lines)
    return {line["source"]: line["answer"] if "answer" in line else line["error"] for line in lines}


def saved(name="out.jsonl"):
    return outcomes([json.loads(line) for line in Path(name).read_bytes().splitlines()])


def write_mixed_files():
    """Returns what the handler is to see of each."""
    expected, picture = {}, make_picture()
    for number in range(40):
        sound, text = b"RIFF....WAVE" + bytes([number]), f"é {number}\n"
        files = {
            f"{number}.png": (picture, list(map(int.from_bytes, (picture[16:20], picture[20:24])))),
            f"sounds/[{number}] loud.wav": (sound, zlib.crc32(sound)),
            f"a/b/{number}\n.txt": (text.encode(), text),
            os.fsdecode(b"caf\xe9-%d.json" % number): (b'{"inputs": %d}' % number, number),
            f"{number}.jpg": (base64.b64encode(sound), None),
        }
        for name, (data, seen) in files.items():
            (path := Path("files", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            expected[str(path)] = seen
    Path("files/.DS_Store").write_bytes(b"\0")
    return expected


def test_200_mixed_files_are_each_answered_once_though_the_job_is_killed_twice():
    expected, output = write_mixed_files(), Path("files/out.jsonl")
    words = ["--input", "./files/", "--prompt", "What?", "--output", str(output)]
    kept = b""
    for stall_at in (50, 70):
        command = [sys.executable, "-m", "handrail", "run", "app", *words, "--env", f"STALL_AT={stall_at}"]
        with subprocess.Popen(command) as job:
            try:
                least = kept.count(b"\n") + stall_at - 1
                wait_until(lambda least=least: output.exists() and output.read_bytes().count(b"\n") >= least)
                workers = psutil.Process(job.pid).children()
                assert "Another job is writing" in run(*words)[1]
            finally:
                job.kill()
        wait_until(lambda workers=workers: all(has_ended(worker.pid) for worker in workers))
        assert output.read_bytes().startswith(kept)
        output.write_bytes(cut := output.read_bytes()[:-20])
        kept = cut[: cut.rindex(b"\n") + 1]
    for earlier in (kept.count(b"\n"), 200):
        assert re.fullmatch(
            f"200 of 200 done, 40 failed; .* {earlier} were done before this run.", run(*words)[1]
        )
        assert output.read_bytes().startswith(kept)
        Path("broken").touch()  # with nothing left, no model is loaded
    answers = saved(output)
    assert answers.keys() == expected.keys()
    for source, seen in expected.items():
        assert (
            "image" in answers[source]
            if seen is None
            else answers[source] == {"saw": seen, "prompt": "What?"}
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_line_is_a_body_and_a_bad_one_fails_alone(encoding):
    orders = ["é\u2028", "crash", "count", "x" * 2000]
    lines = [json.dumps({"inputs": order}, ensure_ascii=False) for order in orders]
    Path("in.jsonl").write_bytes("\r\n".join([*lines, " ", "{oops", '{"inputs": 7}']).encode(encoding))
    lines, ending = run("--input", "in.jsonl", "--max-body-size", "1kB")
    answers = outcomes(lines)
    assert [answers.pop(f"in.jsonl:{number}") for number in (1, 3, 7)] == [
        {"saw": "é\u2028"},
        [0, 1],
        {"saw": 7},
    ]
    for number, cause in ((2, "is being restarted"), (4, "--max-body-size"), (6, "not valid JSON")):
        assert cause in answers.pop(f"in.jsonl:{number}")
    assert (answers, ending[:21]) == ({}, "6 of 6 done, 3 failed")


def test_a_model_that_cannot_come_back_stops_the_job_and_costs_no_other_input():
    Path("in.jsonl").write_text('{"inputs": "break"}\n{"inputs": 2}\n')
    words = ["--input", "in.jsonl", "--output", "out.jsonl"]
    assert "failed to restart" in run(*words)[1]
    assert list(saved()) == ["in.jsonl:1"]
    Path("broken").unlink()
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes().rstrip())  # as an editor may leave it
    run(*words)
    assert saved()["in.jsonl:2"] == {"saw": 2}


def test_a_pattern_of_bodies_for_a_triton_model_and_an_output_that_is_kept_from_other_jobs():
    write_model(Path("net"))
    body = json.dumps(request_body())
    write_files(
        Path(), {"a/1.json": body, "a/b/2.json": body, "a/3.txt": "", "in.jsonl": body, "notes": "mine"}
    )
    Path("array.jsonl").write_text(f"[{body}]")
    Path("mine.json").write_text('{"source": "a book"}')
    ending = run("--input", "a/**/*.json", "--output", "out.jsonl", target="net")[1]
    assert "1 of 2 done, 0:00:" in ending
    assert ending.endswith("\n2 of 2 done.\n")
    assert {source: answer["model_name"] for source, answer in saved().items()} == dict.fromkeys(
        ("a/1.json", "a/b/2.json"), "net"
    )
    before = {name: Path(name).read_bytes() for name in ("out.jsonl", "in.jsonl", "notes", "mine.json")}
    for target, words, cause in (
        ("app", "--input a --output out.jsonl", "answers 'a/1.json', 'a/b/2.json' for another model"),
        ("net", "--input in.jsonl --output out.jsonl", "none for 'in.jsonl'"),
        ("net", "--input a --output notes", "Line 1 of 'notes' is not a job's result"),
        ("net", "--input a --output mine.json", "is not a job's result"),
        ("net", "--input in.jsonl --output ./in.jsonl", "both the input and the output"),
        ("net", "--input a --output a", "not a plain file"),
        ("net", "--input a --prompt why", "takes no prompt"),
        ("app", "--input in.jsonl --max-new-tokens 3", "takes no max_new_tokens"),
        ("app", "--input a/*.png", "matches no file"),
        ("app", "--input absent.jsonl", "Cannot read 'absent.jsonl'"),
        ("app", "--input array.jsonl", "one object on each line"),
        ("app", "--input a --data {}", "leave out --data"),
        ("app", "--prompt hi --output out.jsonl", "go with --input"),
    ):
        assert cause in run(*words.split(), target=target)[1]
    assert before == {name: Path(name).read_bytes() for name in before}


def test_an_answer_never_passes_for_that_of_a_file_that_has_changed():
    write_files(Path("in"), {"a.txt": "one", "b.txt": "two", "c.txt": "three", "empty.txt": ""})
    words = ["--input", "in", "--output", "out.jsonl"]
    assert "4 of 4 done, 1 failed" in run(*words)[1]
    Path("in/empty.txt").unlink()
    os.utime("in/c.txt", (0, 0))  # as a copy does
    assert run(*words)[1].startswith("3 of 3 done. ")
    write_files(Path("in"), {"a.txt": "two", "b.txt": "one"})
    assert "answers 'in/a.txt', 'in/b.txt' for another" in run(*words)[1]


def test_an_answer_never_passes_for_that_of_other_weights_with_the_same_name():
    Path("in.jsonl").write_text('{"inputs": 1}')
    for run_name, weights in (("first", "a"), ("copy", "a"), ("second", "b")):
        write_files(Path(run_name), {"app/handler.py": HANDLER, "app/model.safetensors": "0" * 999 + weights})
    words = ["--input", "in.jsonl", "--output", "out.jsonl"]
    assert "1 of 1 done" in run(*words, target="first/app")[1]
    assert "1 of 1 done" in run(*words, target="copy/app")[1]
    assert "for another model" in run(*words, target="second/app")[1]


def test_standard_output_that_goes_to_the_input_is_not_read_as_more_of_it():
    Path("in.jsonl").write_text(line := '{"inputs": 1}\n')
    with Path("in.jsonl").open("a") as output:
        command = [sys.executable, "-m", "handrail", "run", "app", "--input", "in.jsonl"]
        ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, timeout=60, check=False)
    assert b"both the input and the output" in ended.stderr
    assert Path("in.jsonl").read_text() == line


def test_a_job_that_overfills_the_queue_fails_no_input_for_that():
    batching = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    code = write_model(Path("net"), config=f"max_batch_size: 1 {batching}") / "1/model.py"
    code.write_text(
        code.read_text().replace("as_numpy()[0]", "as_numpy()[0, 0]").replace("[text]", "[[text]]")
    )
    body = request_body()
    body["inputs"][0]["shape"] = [1, 1]
    Path("in.jsonl").write_text(f"{json.dumps(body)}\n" * 30)
    answers = outcomes(run("--input", "in.jsonl", target="net")[0])
    assert [one if isinstance(one, str) else one["model_name"] for one in answers.values()] == ["net"] * 30


def test_a_pattern_in_a_folder_with_brackets_and_a_prompt_that_a_body_would_drop():
    write_files(Path("[2020] trip"), {"a.txt": "one", "b.txt": '{"inputs": 2, "parameters": {}}'})
    Path("[2020] trip/c.txt").write_bytes(b"\xff\xfe{")  # broken UTF-16
    answers = outcomes(run("--input", "[2020] trip/*.txt", "--prompt", "Why?")[0])
    assert isinstance(answers.pop("[2020] trip/c.txt"), str)
    assert answers == {
        "[2020] trip/a.txt": {"saw": "one", "prompt": "Why?"},
        "[2020] trip/b.txt": "The file has its own 'parameters', so it takes no prompt.",
    }
