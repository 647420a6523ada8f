"""The public API as data: for each name, what it offers callers and what it requires of them.

A caller breaks when a name goes, offers less or requires more. Anything else is an addition.
"""

import ast
import inspect
import re
import textwrap
from importlib import import_module

import typer
from pydantic import BaseModel

from daskstack import cli, marks, testing
from daskstack.cli.app import app
from daskstack.runtime.calls import Model
from daskstack.runtime.client import StackClient
from daskstack.runtime.cluster import ModelHandle
from daskstack.runtime.report import GroupUsage
from daskstack.spec.schema import stack_schema

_MODULES = ("daskstack", "daskstack.components", "daskstack.spec")
# Clients pickle the marks by name.
_BY_FULL_NAME = (testing.stack_fixture, testing.local_stack, marks.Mark, marks.Marked, marks.Guarded)
# Callers are handed these, and never make one.
_RETURNED = {
    "connect()": StackClient,
    "connect().cluster": ModelHandle,
    "model()": Model,
    "report().groups[*]": GroupUsage,
}
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")
_PLAIN = (str, int, float, type(None))


def current():
    api = {}
    for module in map(import_module, _MODULES):
        for name in module.__all__:
            api |= of_python(f"{module.__name__}.{name}", getattr(module, name))
    for value in _BY_FULL_NAME:
        api |= of_python(f"{value.__module__}.{value.__name__}", value)
    for name, cls in _RETURNED.items():
        api |= _of_instances(f"daskstack.{name}", cls)
    api |= of_command("$ daskstack", typer.main.get_command(app))
    statuses = ("FAILED", "BAD_INPUT", "NOT_UP", "INTERRUPTED")
    api["$ daskstack"]["offers"] += [f"status {getattr(cli, name)} for {name}" for name in statuses]
    return api | of_schema("stack file", stack_schema())


def breaks(recorded, now):
    found = []
    for name, before in recorded.items():
        if name not in now:
            found.append(f"{name} is gone")
            continue
        after = now[name]
        found += [f"{name} lost {one}" for one in before["offers"] if one not in after["offers"]]
        found += [f"{name} now requires {one}" for one in after["requires"] if one not in before["requires"]]
    return found


def of_python(name, value):
    if not inspect.isclass(value):
        return {name: _of_signature(value)}
    if issubclass(value, BaseModel):
        fields = value.model_fields
        required = [key for key, field in fields.items() if field.is_required()]
        return {name: _entry([f"keyword {key}" for key in fields], required)}
    api = _of_instances(name, value)
    return api | {f"{name}()": _of_signature(value.__init__, is_method=True)}


def of_command(name, command):
    offers, requires = [], []
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            label = f"argument {arguments.index(parameter)}"
            offers.append(f"{label}, {parameter.metavar or parameter.name.upper()}")
        else:
            label = max(parameter.opts, key=len)
            kind = "flag" if parameter.is_flag else "option"
            offers += [f"{kind} {spelling}" for spelling in (*parameter.opts, *parameter.secondary_opts)]
        if parameter.nargs == -1 or parameter.multiple:
            offers.append(f"{label} repeated")
        if parameter.default and isinstance(parameter.default, _PLAIN):
            offers.append(f"default {label}={parameter.default!r}")
        requires += [label] * parameter.required
    api = {name: _entry(offers, requires)}
    for word, subcommand in getattr(command, "commands", {}).items():
        api |= of_command(f"{name} {word}", subcommand)
    return api


def of_schema(name, schema):
    """One entry for each key. `*` stands for a name that users choose, or an item of a list."""
    api = {}

    def visit(path, node, inside):
        offers = api.setdefault(path, _entry())["offers"]
        if (reference := node.get("$ref")) and reference not in inside:
            visit(path, schema["$defs"][reference.rpartition("/")[2]], {*inside, reference})
        kinds = [node["type"]] if isinstance(node.get("type"), str) else node.get("type", [])
        values = node.get("enum", [node["const"]] if "const" in node else [])
        facts = [*kinds, *["integer"] * ("number" in kinds), *(f"value {value!r}" for value in values)]
        facts += [f"default {node['default']!r}"] if "default" in node else []
        offers += [fact for fact in facts if fact not in offers]
        for choice in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            visit(path, choice, inside)
        for key, child in node.get("properties", {}).items():
            visit(f"{path} {key}", child, inside)
        for child in (node.get("additionalProperties"), node.get("items")):
            if isinstance(child, dict):
                visit(f"{path} *", child, inside)

    visit(name, schema, set())
    return api


def _entry(offers=(), requires=()):
    return {"offers": list(offers), "requires": list(requires)}


def _of_signature(function, *, is_method=False):
    offers = ["await"] * inspect.iscoroutinefunction(function) or ["call"]
    requires = []
    for position, one in enumerate(list(inspect.signature(function).parameters.values())[is_method:]):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            offers.append(f"*args from position {position}" if one.kind is one.VAR_POSITIONAL else "**kwargs")
            continue
        label = f"position {position}" if one.kind is one.POSITIONAL_ONLY else one.name
        if one.kind is not one.KEYWORD_ONLY:
            offers.append(f"position {position}")
        if one.kind is one.POSITIONAL_OR_KEYWORD:
            offers.append(f"{one.name} at position {position}")
        if one.kind is not one.POSITIONAL_ONLY:
            offers.append(f"keyword {one.name}")
        if one.default is one.empty:
            requires.append(label)
        elif isinstance(one.default, _PLAIN):
            offers.append(f"default {label}={one.default!r}")
    return _entry(offers, requires)


def _of_instances(name, cls):
    """What the class's own package gives it. The members of Dask's and Pulumi's bases are theirs to keep."""
    own = [base for base in cls.__mro__ if _package(base) == _package(cls)]
    bases = {base.__name__ for child in own for base in child.__bases__} - {"object"}
    attributes = {attribute for base in own for attribute in _attributes(base)}
    api = {}
    for key in sorted({key for base in own for key in vars(base) if key[0] != "_" or key in _PROTOCOLS}):
        member = inspect.getattr_static(cls, key)
        if inspect.isfunction(member):
            api[f"{name}.{key}"] = _of_signature(member, is_method=True)
        else:
            attributes.add(key)
    offers = [*(f"base {base}" for base in sorted(bases)), *(f"attribute {a}" for a in sorted(attributes))]
    return {name: _entry(offers)} | api


def _package(cls):
    return cls.__module__.partition(".")[0]


def _attributes(cls):
    """Those that it sets. Where its docstring lists attributes, only those are promised."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    names = {node.attr for node in stored if ast.unparse(node.value) == "self"} | {
        *inspect.get_annotations(cls)
    }
    if listed := (cls.__doc__ or "").partition("Attributes:")[2]:
        names &= set(re.findall(r"(\w+)(?=[\w, ]*:)", listed))
    return {name for name in names if not name.startswith("_")}
