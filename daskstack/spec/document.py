"""One YAML file as plain data, with the line of every key."""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from daskstack.errors import Problem, SpecError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000  # with aliases expanded; 600 models take about 20,000

KeyPath = tuple[str | int, ...]

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"


class Unquoted(str):
    """A scalar without quotes. It stays text until its key says otherwise, so 3.10 is not 3.1."""

    def typed(self) -> object:
        """The number or boolean that YAML would make of it, for keys that take any type."""
        if re.fullmatch(r"[-+]?[0-9.]+[eE][-+]?[0-9]{1,2}", self) and self.count(".") <= 1:
            return float(self)
        if re.fullmatch(r"[-+.\w]{1,32}", self):
            try:
                value = yaml.safe_load(self)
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


def read_document(path: Path, shown_as: str) -> Document:
    """Read a file. Raises OSError if it cannot be opened, and SpecError if it is not YAML."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    builder = _Builder(shown_as)
    if len(raw) > MAX_BYTES:
        builder.refuse(None, f"the file is over the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError as error:
        builder.refuse(raw.count(b"\n", 0, error.start) + 1, "this is not UTF-8 or UTF-16. Save it as UTF-8.")
    return builder.build(text)


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8-sig"


class _Builder:
    """Builds from the parser's events, so that the limits hold before anything large exists."""

    def __init__(self, file: str) -> None:
        self._document = Document(file)
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def refuse(self, line: int | None, message: str) -> NoReturn:
        raise SpecError([*self._document.problems, Problem((), message, self._document.file, line)])

    def build(self, text: str) -> Document:
        self._events = yaml.parse(text, Loader=_Parser)
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    self._take_root(event)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            self.refuse(line, _explain_syntax(error, text))
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, text.find(chr(max(int(error.character), 0)))) + 1
            self.refuse(line, "this line holds a control character. Remove it.")
        return self._document

    def _take_root(self, event: yaml.NodeEvent) -> None:
        root = self._value(event, ())
        if root is None:
            return
        if self._document.data:
            self.refuse(_line(event), "a second YAML document starts here. Join the two, or use extends.")
        if not isinstance(root, dict):
            self.refuse(_line(event), "a stack file is a map of keys, such as groups and models.")
        self._document.data = root

    def _count(self, event: yaml.Event, path: KeyPath) -> None:
        self._values += 1
        if len(path) > MAX_DEPTH:
            self.refuse(_line(event), f"values are nested over the limit of {MAX_DEPTH} levels.")
        if self._values > MAX_VALUES:
            self.refuse(_line(event), f"with aliases expanded, the file is over {MAX_VALUES:,} values.")

    def _value(self, event: yaml.Event, path: KeyPath) -> Any:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self.refuse(_line(event), f"no complete anchor &{event.anchor} stands above this alias.")
            return self._copy(self._anchors[event.anchor], event, path)
        self._count(event, path)
        tag = getattr(event, "tag", None)
        if tag and not tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            self.refuse(_line(event), f"the tag {tag} is not supported. Remove it, or quote the value.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or (tag or "").endswith(":str")
            value = event.value if is_text else None if event.value in _NULLS else Unquoted(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _copy(self, value: Any, alias: yaml.Event, path: KeyPath) -> Any:
        self._count(alias, path)
        if isinstance(value, dict):
            return {key: self._copy(item, alias, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, alias, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            self._values += len(value) // 64  # an alias repeats long text too
        return value

    def _sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._document.lines[(*path, len(items))] = _line(event)
            items.append(self._value(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines = self._document.lines
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self.refuse(_line(event), "a key must be plain text. Quote a value that starts with {.")
            key, key_path = event.value, (*path, event.value)
            if key in own:
                message = f"this key is already set on line {lines[key_path]}. Keep one of the two."
                self._document.problems.append(Problem(key_path, message, self._document.file, _line(event)))
            lines[key_path] = _line(event)
            value = self._value(next(self._events), key_path)
            if key != _MERGE_KEY:
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    self.refuse(_line(event), "<< takes a map, or a list of maps.")
                merged |= {key: item for key, item in source.items() if key not in merged}
        return merged | own


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> str:
    line = "".join(text.splitlines()[error.problem_mark.line :][:1]) if error.problem_mark else ""
    if "\t" in line:
        return "YAML does not allow a tab here. Use spaces."
    if "\N{NO-BREAK SPACE}" in line:
        return "this line holds a no-break space. Replace it with a plain one."
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"this is not valid YAML: {error.problem}{context}. Check the indentation, brackets and quotes."
