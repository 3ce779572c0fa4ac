"""Which errors mean a lack of memory or of disk."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.shortages import is_disk_full, is_out_of_memory

FULL = "/dev/full"


def raised_by(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def wrapped(error, *, hides=False):
    def wrap():
        try:
            raise error
        except Exception as cause:
            raise HandrailError("Your input is wrong.") from (None if hides else cause)

    return raised_by(wrap)


def fill_database():
    database = sqlite3.connect(":memory:")
    try:
        database.executescript(
            "pragma max_page_count=2; create table a(b); insert into a values(zeroblob(9e4))"
        )
    finally:
        database.close()


@pytest.mark.parametrize(
    "error",
    [
        raised_by(lambda: bytearray(2**60)),
        raised_by(lambda: np.zeros(2**57)),
        raised_by(lambda: torch.empty(2**57)),
        torch.OutOfMemoryError("HIP out of memory."),
        RuntimeError("CUDA error: out of memory"),
        OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)),
        ExceptionGroup("tasks", [ValueError(), MemoryError()]),
    ],
)
def test_a_lack_of_memory_is_the_servers_fault(error):
    assert (is_out_of_memory(error), is_disk_full(error)) == (True, False)
    shown = reportable(wrapped(error))
    assert (shown.code, "out of memory" in shown.message) == (ErrorCode.INTERNAL, True)
    assert reportable(wrapped(error, hides=True)).code is ErrorCode.INVALID


@pytest.mark.skipif(not Path(FULL).exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "write",
    [
        lambda: Path(FULL).write_text("x"),
        lambda: torch.save(torch.ones(2**16), FULL),
        lambda: np.ones(2**16).tofile(FULL),
        lambda: shutil.copytree(
            Path(__file__).parent, "copy", copy_function=lambda *_: Path(FULL).write_text("x")
        ),
        fill_database,
    ],
)
def test_a_full_disk_is_the_servers_fault(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = reportable(wrapped(raised_by(write)))
    assert (shown.code, "disk is full" in shown.message) == (ErrorCode.INTERNAL, True)


@pytest.mark.parametrize(
    "text", ["CUDA out of memory", "std::bad_alloc", "database or disk is full", os.strerror(errno.ENOSPC)]
)
def test_an_error_that_quotes_a_client_is_no_shortage(text):
    for error in (ValueError(text), KeyError(text), RuntimeError(f"Bad input: {text}"), HandrailError(text)):
        assert not is_out_of_memory(error)
        assert not is_disk_full(error)
