"""Reads the manual: its pages, and their code blocks, links, anchors and tables."""

import re
import textwrap
from dataclasses import dataclass

from tests.jobs import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}

_BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\n+)?^(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    code: str
    line: int
    runs: bool


def blocks(path, language):
    text = path.read_text()
    return [
        Block(
            textwrap.dedent(found["code"]),
            text.count("\n", 0, found.start("code")) + 1,
            runs=not found["skip"],
        )
        for found in _BLOCK.finditer(text)
        if found["language"] == language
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
