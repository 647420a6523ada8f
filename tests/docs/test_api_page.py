"""`docs/api.md` has every public name, with its real signature, its errors and an example."""

import inspect
import re
from importlib import import_module

import pytest
from pydantic import BaseModel

import daskstack
from daskstack import errors, testing
from daskstack.components import DaskStack
from daskstack.runtime.calls import Model
from daskstack.runtime.cluster import ModelHandle
from daskstack.spec import PodSettings
from tests.docs.pages import ROOT, blocks, prose
from tests.docs.test_links import links

PAGE = ROOT / "docs/api.md"
# Each row's first cell, and its others by their column's title.
ROWS = {}
for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(PAGE)):
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    ROWS |= {row[0].strip("`"): dict(zip(titles, row, strict=True)) for row in rows}
# daskstack's own client calls these.
INTERNAL = ("attach", "renew_holds")


def signature(name, value):
    if isinstance(value, property):
        return name
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    if inspect.isclass(value) and issubclass(value, BaseModel):
        inherited = PodSettings.model_fields if PodSettings in value.__mro__[1:] else {}
        keys = [key for key in value.model_fields if key not in inherited]
        return f"{name}(*, {', '.join([*keys, '**pod_settings'] if inherited else keys)})"
    parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
    bare = [one.replace(annotation=one.empty) for one in parameters.values() if one.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def public():
    names = {name: getattr(testing, name) for name in ("stack_fixture", "local_stack")}
    for module in map(import_module, ("daskstack", "daskstack.components", "daskstack.spec")):
        names |= {name: getattr(module, name) for name in module.__all__}
    for variable, cls in (
        ("cluster", ModelHandle),
        ("handle", Model),
        ("stack", DaskStack),
        ("job", daskstack.Job),
    ):
        members = {name: one for name, one in vars(cls).items() if name[0] != "_" and name not in INTERNAL}
        names |= {f"{variable}.{name}": one for name, one in members.items()}
    return names


def test_the_page_lists_exactly_the_public_names_with_their_signatures():
    assert sorted(ROWS) == sorted(signature(*entry) for entry in public().items())


@pytest.mark.parametrize("name", public())
def test_each_name_has_an_example_and_names_real_errors(name):
    (row,) = (row for text, row in ROWS.items() if text.partition("(")[0] == name)
    examples = [block.text for block in blocks(PAGE, "python")]
    examples += [file.read_text() for file, _ in links(PAGE) if file.suffix == ".py"]
    assert row.get("Example") or re.search(rf"\b{re.escape(name)}\b", "\n".join(examples))
    assert all(hasattr(errors, error) for error in re.findall(r"`([A-Z]\w+)`", row.get("Raises", "")))


def test_every_error_is_raised_by_something():
    raised = " ".join(row.get("Raises", "") for row in ROWS.values())
    assert [name for name in daskstack.__all__ if name.endswith("Error") and name not in raised] == [
        "DaskStackError"
    ]
