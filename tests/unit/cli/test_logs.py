"""The log is a process's own, so each test starts one."""

import json
import subprocess
import sys
import textwrap

OPENING = """
    import logging, os, sys, warnings
    from handrail.cli.logs import start_logging, switch_to_json
    from handrail.logs.lines import REQUEST_LOGGER, open_request
    from handrail.logs.child_output import LabelledOutput
    start_logging()
"""


def command(script):
    return [sys.executable, "-c", textwrap.dedent(OPENING) + textwrap.dedent(script)]


def log_of(script):
    return subprocess.run(command(script), capture_output=True, text=True, timeout=60, check=False).stderr


def test_a_clients_text_neither_starts_an_entry_nor_steers_the_terminal():
    log = log_of(r"""
        open_request.set([b"id-1"])
        logging.error("%s", "a\x1b[2J\u202e\r2030-01-01 ERROR forged")
    """)
    assert log.partition(" ERROR ")[2] == "a\\x1b[2J\\u202e\n    2030-01-01 ERROR forged request_id=id-1\n"


def test_every_source_of_lines_becomes_json():
    log = log_of(r"""
        switch_to_json()
        output = LabelledOutput("m", all_to_stderr=False)
        traceback = b"Traceback (most recent call last):\n  File x\nKeyError: 1\n"
        os.write(output.stdout, b"\r5%\rW1225 10:00:00 low\n" + traceback + b"last \xff")
        output.start(), output.drain()
        print("two\nlines", file=sys.stderr)
        warnings.warn("old")
        1 / 0
    """)
    *entries, warning, crash = map(json.loads, log.splitlines())
    assert [(entry["level"], entry["message"], "traceback" in entry) for entry in entries] == [
        ("INFO", "5%", False),
        ("WARNING", "W1225 10:00:00 low", True),
        ("INFO", "last \\xff", False),
        ("INFO", "two\nlines", False),
    ]
    assert (warning["level"], crash["level"]) == ("WARNING", "ERROR")
    assert "ZeroDivisionError" in crash["traceback"]


def test_a_log_gets_no_progress_bars_but_keeps_what_was_printed_after_one():
    log = log_of(r"""
        output = LabelledOutput("m", all_to_stderr=False)
        bars = b"\rA:  50%|#  | 1/2 [00:01<00:01,  1.00it/s]careful\n\r3it [00:01,  2.00it/s]\n"
        os.write(output.stderr, bars + b"1 of 2\r[10:30] done\n")
        output.start(), output.drain()
    """)
    assert log == "[m] careful\n[m] 1 of 2\n[m] [10:30] done\n"


def test_request_lines_that_nobody_reads_hold_up_nothing():
    script = "for _ in range(11_000): logging.getLogger(REQUEST_LOGGER).info('x' * 100)"
    with subprocess.Popen(command(script), stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
