"""Samples for `handrail check`, in which a comment marks every line that must have a finding."""

import re


def assert_as_marked(files, folder, findings):
    marked = [
        (name, number, *mark)
        for name, text in files.items()
        for number, line in enumerate(text.splitlines(), 1)
        for mark in re.findall(r"# (error|warning|note) ([\w-]+)", line)
    ]
    found = [(str(f.file.relative_to(folder)), f.line, f.severity.value, f.kind.value) for f in findings]
    assert sorted(found) == sorted(marked), findings
