"""The README and the pages in `docs/`, taken apart."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
README, WALKTHROUGH = ROOT / "README.md", ROOT / "docs/getting-started.md"
LIBRARIES = ROOT / "docs/libraries.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file(self):
        """The file that a comment on its first line names."""
        return (named := re.match(r"# (\S+\.\w+)\n", self.text)) and named[1]


def blocks(page, language=None):
    text = page.read_text(encoding="utf-8")
    found = (
        Block(page, text.count("\n", 0, match.start()) + 1, match[1], match[2])
        for match in _FENCED.finditer(text)
    )
    return [block for block in found if language in (None, block.language)]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]
