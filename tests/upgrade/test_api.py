"""Code, commands and stack files that were written for the recorded release still work."""

import json
from typing import Annotated, Literal

import pytest
import typer
from pydantic import create_model

from tests.upgrade import api, recorded


def test_no_caller_breaks():
    assert api.breaks(json.loads(recorded.API.read_text()), api.current()) == [], recorded.ADVICE


@pytest.mark.parametrize(
    ("now", "told"),
    [
        (lambda env, model=None, *, check="strict": 0, None),
        (lambda env="dev", model=None, check="strict", *, timeout=5, **more: 0, None),
        (lambda env, model=None: 0, "f lost keyword check"),
        (lambda env, name=None, *, check="strict": 0, "f lost keyword model"),
        (lambda env, stack=None, model=None, *, check="strict": 0, "f lost model at position 1"),
        (lambda env, *, model=None, check="strict": 0, "f lost position 1"),
        (lambda env, model=None, *, check="warn": 0, "f lost default check='strict'"),
        (lambda env, model=None, *, check="strict", stack: 0, "f now requires stack"),
    ],
)
def test_a_function_may_only_grow(now, told):
    before = api.of_python("f", lambda env, model=None, *, check="strict": 0)
    assert_told(told, api.breaks(before, api.of_python("f", now)))


def test_a_class_may_only_grow():
    class Before(TimeoutError):
        def __init__(self):
            self.address = ""

        def close(self): ...

    class Grown(Before):
        def open(self): ...

    class Shrunk(Exception):
        def __init__(self):
            self._address = ""

    before = api.of_python("C", Before)
    assert api.breaks(before, api.of_python("C", Grown)) == []
    assert api.breaks(before, api.of_python("C", Shrunk)) == [
        "C lost base TimeoutError",
        "C lost attribute address",
        "C.close is gone",
    ]


def test_a_command_may_only_grow():
    def before(env: str, yes: Annotated[bool, typer.Option("--yes", "-y")] = False): ...
    def grown(env: str, yes: Annotated[bool, typer.Option("--yes", "-y")] = False, check: bool = False): ...
    def broken(env: str, model: str, yes: Annotated[bool, typer.Option("--yes")] = False): ...

    def described(function):
        app = typer.Typer()
        app.command()(function)
        return api.of_command("up", typer.main.get_command(app))

    assert api.breaks(described(before), described(grown)) == []
    assert api.breaks(described(before), described(broken)) == [
        "up lost flag -y",
        "up now requires argument 1",
    ]


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"max": (float | str, 10), "kind": (Literal["a", "b", "c"], "a"), "new": (int, 0)}, None),
        ({"most": (int, 10), "kind": (Literal["a", "b"], "a")}, "file groups * max is gone"),
        ({"max": (str, 10), "kind": (Literal["a", "b"], "a")}, "file groups * max lost integer"),
        ({"max": (int, 5), "kind": (Literal["a", "b"], "a")}, "file groups * max lost default 10"),
        ({"max": (int, 10), "kind": (Literal["a"], "a")}, "file groups * kind lost value 'b'"),
    ],
)
def test_stack_keys_may_only_grow(keys, told):
    def described(**keys):
        stack = create_model("Stack", groups=(dict[str, create_model("Group", **keys)], {}))
        return api.of_schema("file", stack.model_json_schema())

    before = described(max=(int, 10), kind=(Literal["a", "b"], "a"))
    assert_told(told, api.breaks(before, described(**keys)))


def assert_told(told, breaks):
    assert told in breaks if told else breaks == []
