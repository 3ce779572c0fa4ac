"""The manual's links, read as GitHub reads them; the flags in its commands; and its length."""

import re
from collections import Counter
from pathlib import Path

from handrail.cli.commands import commands

ROOT = Path(__file__).resolve().parents[2]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("examples/**/README.md")]
SOURCES = [
    *(ROOT / name for name in ("Makefile", "Dockerfile", "pyproject.toml", ".ci/run")),
    *(file for folder in ("src", "benchmarks", "examples") for file in ROOT.glob(f"{folder}/**/*.py")),
    *ROOT.glob("kernels/*.[ch]"),
]
MAX_WORDS = 26_000


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {
        f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)
    }


def links(page):
    """The file and the anchor, which may be empty, of each relative link or picture."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r'(?:\]\(|\bsrc="|\bhref=")([^)"\s]+)', text):
        if not re.match(r"\w+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def named_pages(file):
    """The same for each path under docs/ that a comment or a message names."""
    for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.\w+)(?:#([\w-]+))?", file.read_text("utf-8")):
        yield ROOT / path, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{origin.relative_to(ROOT)}: {file}#{anchor}"
        for origins, find in ((PAGES, links), ([*PAGES, *SOURCES], named_pages))
        for origin in origins
        for file, anchor in find(origin)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_manuals_index_has_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {file for file, _ in links(index)} == {index}


def test_the_examples_index_has_every_folder():
    listed = {folder for file, _ in links(ROOT / "examples/README.md") for folder in file.parents}
    assert {path for path in ROOT.glob("examples/*") if path.is_dir()} <= listed


def test_every_command_that_is_shown_has_its_flags():
    """Of those in blocks marked `bash`, this is the only check."""
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    shown = {
        (name, flag)
        for name, words in re.findall(r"(?:^|[` /])handrail (serve|run|check|bench) ([^`#\n]*)", text, re.M)
        for flag in re.findall(r"(?<!\S)--[a-z-]+", words)
    }
    real = {(name, flag) for name, one in commands.commands.items() for it in one.params for flag in it.opts}
    assert shown
    assert shown - real == set()


def test_the_manual_is_short_enough_to_finish():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) < MAX_WORDS
