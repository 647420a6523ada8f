"""Git's rules for ignoring files.

Importing `pathspec` takes as long as collecting a whole project, and it compiles every rule. Here a rule is
compiled only when a folder has a name with the rule's plain text in it.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

_TOKEN = r"\\.|\[(?:[!^]\]?|\])?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\*+|."
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_NOTHING = "(?!)"


class Rule(NamedTuple):
    # The folder of the rule's file, with a final slash.
    base: str
    pattern: str
    is_negated: bool
    is_anchored: bool
    is_for_folders: bool
    # Text that "/NAME/" has if the rule matches NAME.
    clue: str

    def matches(self, folder: str, entries: Mapping[str, bool]) -> list[str]:
        prefix = f"{folder}/"[len(self.base) :] if self.is_anchored else ""
        is_plain = self.clue == f"/{self.pattern}/"
        is_match = self.pattern.__eq__ if is_plain else _compile(self.pattern)
        return [
            name for name in entries if is_match(prefix + name) and (entries[name] or not self.is_for_folders)
        ]


Rules = tuple[Rule, ...]


def read(folder: str) -> Rules:
    """The rules in a folder's own .gitignore."""
    file = Path(folder, ".gitignore")
    try:
        text = os.fsdecode(file.read_bytes()).removeprefix("\ufeff") if file.is_file() else ""
    except OSError:
        return ()
    base = folder.rstrip("/") + "/"
    lines = (line for line in f"{text}\n".replace("\r\n", "\n").split("\n") if line and line[0] != "#")
    return tuple(rule for line in lines if (rule := _parse(base, line)))


def inherited(folder: str) -> Rules:
    """The rules of a folder's parents. It was asked for, so those that ignore it are dropped."""
    rules: Rules = ()
    chain = _chain(folder)
    for parent, child in pairwise(chain):
        rules += read(parent)
        name = child.rpartition("/")[2]
        if ignored(rules, parent, {name: True}):
            rules = tuple(rule for rule in rules if not rule.matches(parent, {name: True}))
    return rules


def ignored(rules: Rules, folder: str, entries: Mapping[str, bool]) -> set[str]:
    """Which of a folder's entries are ignored. `entries` says of each name whether it is a folder."""
    found: set[str] = set()
    names = f"/{'/'.join(entries)}/"
    for rule in [rule for rule in rules if rule.clue in names]:
        (found.difference_update if rule.is_negated else found.update)(rule.matches(folder, entries))
    return found


def _chain(folder: str) -> list[str]:
    """The folders from the repository's root down to this one. With none, from the project's root."""
    chain = [folder]
    while parent := chain[-1].rpartition("/")[0]:
        if os.access(f"{chain[-1]}/.git", os.F_OK):
            return chain[::-1]
        chain.append(parent)
    for marks in ((".git",), ("pyproject.toml", "setup.py")):
        for index, one in enumerate(chain):
            if any(os.access(f"{one}/{mark}", os.F_OK) for mark in marks):
                return chain[index::-1]
    # A `src` folder is a part of the project above it.
    return chain[1::-1] if folder.endswith("/src") else [folder]


def _parse(base: str, line: str) -> Rule | None:
    pattern = line.rstrip(" ")
    if pattern != line and (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        pattern += " "
    is_negated, is_for_folders = pattern.startswith("!"), pattern.endswith("/")
    pattern = pattern.removeprefix("!").removesuffix("/")
    is_anchored = "/" in pattern
    pattern = pattern.removeprefix("/")
    if not pattern:
        return None
    if "\\" in pattern or ("[" in pattern and "/" in pattern):
        clue = ""
    else:
        plain = f"/{pattern.rpartition('/')[2]}/".partition("[")[0]
        clue = max(plain.replace("?", "*").split("*"), key=len)
    return Rule(base, pattern, is_negated, is_anchored, is_for_folders, clue)


@functools.cache
def _compile(pattern: str) -> Callable[[str], object]:
    tokens = re.findall(_TOKEN, pattern, re.DOTALL)
    parts = []
    for index, token in enumerate(tokens):
        before, after = tokens[index - 1] if index else "/", tokens[index + 1 : index + 2]
        if token.startswith("**") and before == "/" and after in ([], ["/"]):
            parts.append("(?:.*/)?" if after else ".*")
        elif token != "/" or parts[-1:] != ["(?:.*/)?"] or not before.startswith("**"):
            parts.append(_translate(token))
    return re.compile("".join(parts), re.DOTALL).fullmatch


def _translate(token: str) -> str:
    if token[0] == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token in ("[", "\\"):
        # To git, a pattern with an open bracket or escape matches nothing.
        return _NOTHING
    if token[0] != "[":
        return re.escape(token[-1])
    is_negated = token[1] in "!^"
    members = ""
    for name, low, high in re.findall(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", token[1 + is_negated : -1]):
        members += _CLASSES.get(name, "") + re.escape(low) + (f"-{re.escape(high)}" if high > low else "")
    return f"(?!/)[{'^' * is_negated}{members}]" if members else _NOTHING
