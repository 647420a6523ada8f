"""Every message survives the wire, damaged ones are refused, and those of version 1 are still read."""

import dataclasses
import json
import math
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack import errors
from daskstack.protocol import (
    calls,
    client_controller,
    client_scheduler,
    scheduler_controller,
    scheduler_worker,
)
from daskstack.protocol.calls import Call, CallFailure, CallResult, CallRoute, Cancel, News
from daskstack.protocol.client_controller import Refusal, StatusReport, Wake, WakeProgress
from daskstack.protocol.messages import VERSION, MalformedError, Message, UnknownKindError, decode, encode
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.units import Declaration, Shape, UnitKind

MODULES = (calls, client_controller, client_scheduler, scheduler_controller, scheduler_worker)
KINDS = [
    kind
    for module in MODULES
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Message) and kind.__module__ == module.__name__
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def values_of(hint):
    """Small values of a type, with every field of a dataclass filled in."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        return st.builds(hint, **{one.name: values_of(hints[one.name]) for one in dataclasses.fields(hint)})
    if origin is dict:
        return st.dictionaries(*map(values_of, arguments), max_size=2)
    if origin in (list, frozenset) or ... in arguments:
        return st.lists(values_of(arguments[0]), max_size=2).map(origin)
    if origin is tuple:
        return st.tuples(*map(values_of, arguments))
    if origin in (typing.Union, types.UnionType):
        return st.one_of(*map(values_of, arguments))
    plain = {float: st.floats(allow_nan=False), typing.Any: st.text(max_size=3), str: st.text(max_size=3)}
    return plain[hint] if hint in plain else st.from_type(hint)


def test_no_two_kinds_share_an_op():
    assert len({kind.OP for kind in KINDS}) == len(KINDS) > 20


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(data=st.data())
def test_a_message_comes_back_as_it_was_sent_and_a_damaged_one_is_refused(kind, data):
    message = data.draw(values_of(kind))
    sent = json.loads(json.dumps(encode(message)))
    assert decode(sent, *KINDS) == message
    assert decode(sent | {"from a newer version": 1}, *KINDS) == message
    try:
        damaged = decode(sent | {data.draw(st.sampled_from(sorted(sent))): data.draw(JSON)}, *KINDS)
    except MalformedError:
        return
    assert isinstance(damaged, Message)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"op": "wake"}, MalformedError, "model is missing"),
        ({"op": "wake", "model": 3}, MalformedError, "model: expected str, not int"),
        ({"op": "demand", "workers": {"cpu": 1.5}}, MalformedError, "workers: expected int, not 1.5"),
        ({"op": "supply", "units": []}, UnknownKindError, "'supply' is not one of wake, demand"),
        ({}, MalformedError, "has no `op`"),
    ],
)
def test_a_refusal_names_the_field(data, error, message):
    with pytest.raises(error, match=message):
        decode(data, Wake, Demand)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"units": []}, Supply([])),
        ({"models": {}, "metrics_port": 9}, StatusReport({}, 9)),
        ({"address": "a", "ready": True, "reason": "", "fatal": False}, WakeProgress("a", True)),
        ({"error": "no such model", "known": ["m"]}, Refusal("no such model", ["m"])),
        ({"call": 1, "function": "m:f", "arguments": b"", "mark": {}}, Call(1, "m:f", b"", CallRoute())),
        ({"call": 1}, Cancel(1)),
        ({"call": 1, "result": b""}, CallResult(1, b"")),
        ({"call": 1, "error": "RoutingError", "message": "no"}, CallFailure(1, "RoutingError", "no")),
        ({"news": "waiting"}, News("waiting")),
    ],
)
def test_messages_of_version_1_have_no_op_and_are_still_read(data, expected):
    assert expected.version == VERSION
    assert decode(data, *KINDS) == dataclasses.replace(expected, version=1)


def test_a_declaration_names_its_kind_and_one_of_version_1_implies_it():
    assert (
        json.loads(Declaration.of_scheduler("m").to_json()).items()
        >= {"kind": "scheduler", "version": VERSION}.items()
    )
    scheduler = Declaration.from_json('{"model":"m","shape":null,"address":"a","idle_timeout":Infinity}')
    assert scheduler == Declaration(UnitKind.SCHEDULER, "m", None, "a", math.inf)
    assert Declaration.from_json('{"model":"m","shape":{"name":"cpu"}}') == Declaration.of_group(
        "m", Shape("cpu")
    )
    with pytest.raises(MalformedError, match="kind: 'placeholder' is not one of"):
        Declaration.from_json('{"kind":"placeholder","model":"m"}')


def test_only_listed_errors_keep_their_class_on_the_way_to_a_caller():
    assert type(CallFailure.from_error(1, errors.RoutingError("no")).to_error()) is errors.RoutingError
    for name in ("SpecError", "suggest", "KilledWorker"):
        assert type(CallFailure(1, name, "no").to_error()) is errors.RemoteError
