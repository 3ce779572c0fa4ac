"""The command's entry point, and how it ends. It imports late, so that an early Ctrl-C ends quietly too."""

import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    try:
        sys.exit(_run())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python may still wait for a download's threads


def _run() -> str | None:
    """Returns the line that says why it failed."""
    from handrail.cli.commands import commands
    from handrail.cli.logs import start_logging
    from handrail.core.errors import HandrailError
    from handrail.core.shortages import is_disk_full
    from handrail.logs.lines import defuse

    start_logging()
    try:
        commands(prog_name="handrail")
    except HandrailError as error:
        return f"error: {defuse(error.message)}".replace("\r\n", "\n").replace("\r", "\\r")
    except OSError as error:
        if not is_disk_full(error):
            raise
        _drop_unwritten_output()
        what = defuse(f"'{error.filename}'") if error.filename else "The output"
        return f"error: {what} cannot be written: {error.strerror}. Free some space, or write elsewhere."
    return None


def _drop_unwritten_output() -> None:
    """Python would try again as it exits, and complain."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
