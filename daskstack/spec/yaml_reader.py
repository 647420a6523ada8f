"""YAML files as plain data, with the line of every key."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from daskstack.errors import Problem, SpecError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded; 600 models take about 20,000
MAX_PROBLEMS = 2000

KeyPath = tuple[str | int, ...]

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "map", "seq")}
_MERGE_KEY = "<<"
_TOO_DEEP = f"values are nested over the limit of {MAX_DEPTH} levels."
# Long text counts as several values, or aliases could repeat it without limit.
_CHARACTERS_PER_VALUE = 64
_LINE_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_COLON = re.compile(r"\s*:")
# What editors and web pages leave in a file, and the parser does not name.
_STRAYS = {
    "\t": "YAML does not allow a tab here. Use spaces.",
    "\N{NO-BREAK SPACE}": "there is a no-break space here. Replace it with a plain one.",
    "```": "``` is Markdown, not YAML. Remove the line.",
}
# To YAML, * starts an alias and @ is reserved.
_BARE_CRON = re.compile(r"\bcron\s*:\s+([*@?](?:[^#,}]|,(?=[^\s:]+(?:[\s}]|$)))*)")
_CURLY_QUOTED = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")


class Unquoted(str):
    """A scalar without quotes. It stays text until its key says otherwise, so 3.10 is not 3.1."""

    def typed(self) -> object:
        """The number or boolean that YAML would make of it, for keys that take any type."""
        if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}", self):
            return float(self)
        if re.fullmatch(r"[-+]?[.0-9][-+.\w]{0,31}|(?i:true|false|yes|no|on|off)", self):
            try:
                value = yaml.load(str(self), Loader=_Parser)
            except (yaml.YAMLError, ValueError):
                return str(self)
            if isinstance(value, bool | int | float):
                return value
        return str(self)


@dataclass
class Document:
    file: str
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)
    # Faults that leave the rest of the file readable.
    problems: list[Problem] = field(default_factory=list)
    # Its values, with aliases expanded.
    size: int = 0


def read_document(path: Path, shown_as: str) -> Document:
    """Read a file of one document. Raises OSError if it cannot be opened, and SpecError if it is not YAML."""
    first, *others = read_documents(path, shown_as) or [Document(shown_as)]
    if others:
        message = "a second YAML document starts here. Join the two, or use extends."
        raise SpecError([*first.problems, Problem((), message, shown_as, others[0].lines[()])])
    return first


def read_documents(path: Path, shown_as: str) -> list[Document]:
    """Read every document of a file, but for empty ones."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise SpecError([Problem((), f"the file is over the limit of {MAX_BYTES // 2**20} MiB.", shown_as)])
    try:
        # YAML and JSON share their rule for telling UTF-8, UTF-16 and UTF-32 apart.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = "this is not UTF-8 or UTF-16. Save it as UTF-8."
        raise SpecError([Problem((), message, shown_as, line)]) from None
    return _Builder(shown_as, text.lstrip("\ufeff")).build()


@dataclass(frozen=True, slots=True)
class _Node:
    """A value as written. Aliases share one, so its size is known before anything is expanded."""

    content: "str | list[_Entry] | dict[str, _Entry] | None"
    size: int = 1
    height: int = 0


# A value with the line of its key, or of its place in a list.
_Entry = tuple[int, _Node]


class _Builder:
    """Builds from the parser's events, so that the limits hold before anything large exists."""

    def __init__(self, file: str, text: str) -> None:
        self._file, self._lines = file, _LINE_BREAK.split(text)
        self._text = text
        self._anchors: dict[str, _Node] = {}
        self._problems: list[Problem] = []
        self._values = 0

    def build(self) -> list[Document]:
        if control := yaml.reader.Reader.NON_PRINTABLE.search(self._text):
            line = len(_LINE_BREAK.findall(self._text, 0, control.start())) + 1
            self._refuse(line, f"this line holds the control character {control[0]!a}. Remove it.")
        self._events = yaml.parse(self._text, Loader=_Parser)
        try:
            roots = (event for event in self._events if isinstance(event, yaml.NodeEvent))
            return [document for root in roots if (document := self._document(root))]
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            # An unclosed bracket shows only past the last line.
            last = len(self._lines) - (not self._lines[-1])
            lines = [place.line + 1 for place in (mark, error.context_mark) if place]
            # A key that was taken for text fails only on the next line.
            if mark and "mapping values" in (error.problem or ""):
                lines.append(mark.line)
            for line in lines:
                if advice := self._stray_character(line):
                    self._refuse(line, advice)
            self._refuse(min(mark.line + 1, last) if mark else None, _explain_syntax(error))

    def _refuse(self, line: int | None, message: str) -> NoReturn:
        raise SpecError([*self._problems, Problem((), message, self._file, line)])

    def _note(self, path: KeyPath, event: yaml.Event, message: str) -> None:
        if len(self._problems) == MAX_PROBLEMS:
            self._refuse(_line(event), f"reading stopped here, after {MAX_PROBLEMS:,} faults.")
        self._problems.append(Problem(path, message, self._file, _line(event)))

    def _document(self, event: yaml.NodeEvent) -> Document | None:
        root = self._node(event, ())
        if root.content is None:
            return None
        if not isinstance(root.content, dict):
            expected = "expected a map of keys and values, with lines like `key: value`."
            self._refuse(_line(event), self._stray_character(_line(event)) or expected)
        lines: dict[KeyPath, int] = {(): _line(event)}
        problems, self._problems = self._problems, []
        return Document(self._file, _expand(root, (), lines), lines, problems, root.size)

    def _count(self, event: yaml.Event, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            self._refuse(_line(event), _TOO_DEEP)
        if self._values > MAX_VALUES:
            self._refuse(
                _line(event), f"with aliases expanded, the file is over the limit of {MAX_VALUES:,} values."
            )

    def _node(self, event: yaml.Event, path: KeyPath) -> _Node:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(_line(event), f"no complete anchor &{event.anchor} stands above this alias.")
            node = self._anchors[event.anchor]
            self._count(event, node.size, len(path) + node.height)
            return node
        tag = getattr(event, "tag", None)
        if tag and tag not in _TAGS:
            self._refuse(_line(event), "a value that starts with ! is a YAML tag. Put it in quotes.")
        before = self._values
        self._count(event, 1, len(path))
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(self._scalar(event, path), self._values - before)
        else:
            content = self._mapping(path) if isinstance(event, yaml.MappingStartEvent) else self._list(path)
            entries = content.values() if isinstance(content, dict) else content
            height = max((item.height + 1 for _, item in entries), default=0)
            node = _Node(content, self._values - before, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: yaml.ScalarEvent, path: KeyPath) -> str | None:
        text: str = event.value
        self._count(event, len(text) // _CHARACTERS_PER_VALUE, 0)
        if event.style or (event.tag or "").endswith(":str"):
            return text
        if _CURLY_QUOTED.fullmatch(text):
            self._note(path, event, 'curly quotes would become part of the value. Use straight ones: "...".')
            return text[1:-1]
        if event.anchor and not text:
            self._note(path, event, "a value that starts with & is a YAML anchor. Put it in quotes.")
        return None if text in _NULLS else Unquoted(text)

    def _list(self, path: KeyPath) -> list[_Entry]:
        items: list[_Entry] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append((_line(event), self._node(event, (*path, len(items)))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, _Entry]:
        own: dict[str, _Entry] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self._refuse(_line(event), "a key must be plain text. Quote a value that starts with {.")
            key = event.value
            self._count(event, len(key) // _CHARACTERS_PER_VALUE, 0)
            entry = (_line(event), self._node(next(self._events), (*path, key)))
            # {cpu, gpu} names two groups. Elsewhere, a key alone is the half of a value cut at its comma.
            if entry[1].content is None and not self._has_colon(event) and path[-1:] != ("groups",):
                message = (
                    "an entry here is not `key: value`. Put a space after each colon, "
                    "and quotes around a value that holds a comma."
                )
                self._note(path, event, message)
            elif key in own:
                message = f"this key is already set on line {own[key][0]}. Keep one of the two."
                self._note((*path, key), event, message)
                own[key] = _both(own[key], entry)
            else:
                own[key] = entry
        return self._merged(own.pop(_MERGE_KEY)) | own if _MERGE_KEY in own else own

    def _merged(self, entry: _Entry) -> dict[str, _Entry]:
        merged: dict[str, _Entry] = {}
        for line, source in entry[1].content if isinstance(entry[1].content, list) else [entry]:
            if not isinstance(source.content, dict):
                self._refuse(line, "<< takes a map, or a list of maps.")
            merged |= {key: item for key, item in source.content.items() if key not in merged}
        return merged

    def _has_colon(self, key: yaml.Event) -> bool:
        end = key.end_mark
        return (
            not end or end.line >= len(self._lines) or bool(_COLON.match(self._lines[end.line], end.column))
        )

    def _stray_character(self, line: int) -> str | None:
        text = "".join(self._lines[line - 1 : line])
        if (bare := _BARE_CRON.search(text)) and re.search(r"\s|@", cron := bare[1].strip()[:100]):
            return f'YAML needs quotes around a value that starts with {cron[0]}. Write cron: "{cron}".'
        return next((advice for stray, advice in _STRAYS.items() if stray in text), None)


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    # The parser reads ahead, and may meet its own, higher limit first.
    if "nesting depth" in (error.problem or ""):
        return _TOO_DEEP
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"this is not valid YAML: {error.problem}{context}. Check the indentation, brackets and quotes."


def _both(first: _Entry, second: _Entry) -> _Entry:
    """Two blocks under one key are read as one, so that neither hides the other's faults."""
    (_, one), (line, other) = first, second
    if isinstance(one.content, dict) and isinstance(other.content, dict):
        return line, _Node(one.content | other.content, one.size + other.size, max(one.height, other.height))
    return first if other.content is None else second


def _expand(node: _Node, path: KeyPath, lines: dict[KeyPath, int]) -> Any:
    if isinstance(node.content, dict):
        lines.update(((*path, key), line) for key, (line, _) in node.content.items())
        return {key: _expand(item, (*path, key), lines) for key, (_, item) in node.content.items()}
    if isinstance(node.content, list):
        for index, (line, item) in enumerate(node.content):
            lines[(*path, index)] = line
            if isinstance(item.content, str):
                lines[(*path, item.content)] = line  # a list of names is found by name too
        return [_expand(item, (*path, index), lines) for index, (_, item) in enumerate(node.content)]
    return node.content


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
