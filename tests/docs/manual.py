"""Reads the manual: its pages, and their code blocks, links, anchors and tables."""

import re
import textwrap
from dataclasses import dataclass

from tests.jobs import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}

_BLOCK = re.compile(
    r"(?:<!-- (?P<note>.+) -->\n+)?^(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    """A fenced block. `note` is the comment above it, which docs/development.md explains."""

    language: str
    code: str
    line: int
    note: str


def blocks(path, language=None):
    text = path.read_text()
    return [
        Block(
            found["language"],
            textwrap.dedent(found["code"]),
            text.count("\n", 0, found.start("code")) + 1,
            found["note"] or "",
        )
        for found in _BLOCK.finditer(text)
        if language in (None, found["language"])
    ]


def prose(path):
    return _BLOCK.sub("", path.read_text())


def links(path):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(path)))


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(path):
    """The cells of each table row that starts with code, without their backticks."""
    lines = [line for line in prose(path).splitlines() if line.startswith("| `")]
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]
