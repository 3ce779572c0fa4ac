"""`handrail check`. Its output is plain text, as it quotes the user's code."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from handrail.cli.flags import TARGET_HELP, Texts, read_flags, with_flags
from handrail.cli.help import Subcommand
from handrail.cli.status import showing_progress
from handrail.cli.terminal import print_line
from handrail.settings.setting import CHECK
from handrail.settings.sources import read_sources

if TYPE_CHECKING:
    from handrail.app.check import CheckReport, Finding

EXAMPLES = """
    handrail check ./my-handler
    handrail check ./my-handler --accelerate --overlap
    handrail check HuggingFaceTB/SmolLM2-135M-Instruct --json
"""


@click.command(cls=Subcommand, epilog=EXAMPLES)
@click.argument("target", metavar="TARGET", help=TARGET_HELP)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@with_flags(CHECK)
def check(target: str, as_json: bool, **flags: Texts) -> None:
    """Say what will fail here, without running the code."""
    from handrail.app.check import CheckReport, check, check_keys

    settings = read_sources([target], read_flags(flags)).settings()
    with showing_progress("Checking"):
        report = CheckReport.joined([check(settings), check_keys(settings, Path(target))])
    if as_json:
        print(json.dumps(_as_object(report), indent=2), flush=True)
    else:
        _show_report(report)
    sys.exit(int(report.will_fail))


def _as_object(report: "CheckReport") -> dict[str, object]:
    findings = [
        {
            "file": str(_near(one.file)),
            "line": one.line or None,
            "severity": one.severity.value,
            "kind": one.kind.value,
            "problem": one.problem,
            "remedy": one.remedy or None,
        }
        for one in report.findings
    ]
    drafts = [{"file": str(_near(draft.file)), "text": draft.text} for draft in report.drafts]
    return {"will_fail": report.will_fail, "facts": report.facts, "findings": findings, "drafts": drafts}


def _show_report(report: "CheckReport") -> None:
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


def _near(file: Path) -> Path:
    return file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file


def _show(finding: "Finding") -> None:
    file = _near(finding.file)
    place = f"{file}:{finding.line}" if finding.line else file
    print_line(f"{place}: {finding.severity.value}: {finding.problem} [{finding.kind.value}]")
    if finding.remedy:
        print_line(f"    {finding.remedy}")
