"""Links between the README, the manual and the examples, read as GitHub reads them."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")]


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


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_manuals_index_has_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {file for file, _ in links(index)} == {index}


def test_the_examples_index_has_every_folder():
    listed = {file.parent for file, _ in links(ROOT / "examples/README.md")}
    assert {path for path in ROOT.glob("examples/*") if path.is_dir()} <= listed
