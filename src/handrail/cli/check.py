"""`handrail check`. Its output is plain text, as it quotes the user's code."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from handrail.cli.choices import read_choices
from handrail.cli.flags import TARGET_HELP, read_flags
from handrail.cli.server_settings import listeners
from handrail.cli.terminal import print_line

if TYPE_CHECKING:
    from handrail.app.check import Finding


def check(
    context: typer.Context, target: Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)]
) -> None:
    """Say what will fail here, without running the code."""
    from handrail.app.check import check

    choices = read_choices([target], read_flags(context))
    listeners(choices.shared)  # refuses a file's settings that contradict each other
    report = check(choices.settings())
    for fact in report.facts:
        print_line(fact)
    for finding in report.findings:
        _show(finding)
    for draft in report.drafts:
        for line in ("", f"# A draft of {_near(draft.file)}, from the code.", *draft.text.splitlines(), ""):
            print_line(line)
    counts = Counter(finding.severity.value for finding in report.findings)
    tally = ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in sorted(counts.items()))
    verdict = "This will fail here." if report.will_fail else "Nothing found will stop it here."
    print_line(f"{tally}. {verdict}" if counts else "It is clean: no faults were found.")
    raise typer.Exit(int(report.will_fail))


def _near(file: Path) -> Path:
    return file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file


def _show(finding: "Finding") -> None:
    file = _near(finding.file)
    place = f"{file}:{finding.line}" if finding.line else file
    print_line(f"{place}: {finding.severity.value}: {finding.problem} [{finding.kind.value}]")
    if finding.remedy:
        print_line(f"    {finding.remedy}")
