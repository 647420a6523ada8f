"""Local stacks keep out of each other's ports."""

import shutil
import socket

import pytest

from daskstack.components.local import ports
from daskstack.errors import ToolError


@pytest.fixture
def stacks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders = tmp_path / "first", tmp_path / "second"
    for folder in folders:
        folder.mkdir()
    return folders


@pytest.fixture
def only(stacks):
    """A range of one port, which the first stack holds."""
    port = ports.reserve(stacks[0])
    return range(port, port + 1)


def test_a_port_is_held_although_nothing_listens(stacks, only):
    for folder in stacks:
        with pytest.raises(ToolError, match="No port between"):
            ports.reserve(folder, only)
    assert [len(list(folder.iterdir())) for folder in stacks] == [1, 0]


def test_a_released_port_leaves_no_trace(stacks, only, tmp_path):
    ports.release(stacks[0], only.start)
    assert not list(tmp_path.rglob(str(only.start)))


def test_a_deleted_stacks_port_can_be_taken(stacks, only):
    shutil.rmtree(stacks[0])
    assert ports.reserve(stacks[1], only) == only.start


def test_another_programs_port_is_not_taken(stacks):
    with socket.create_server((ports.LOOPBACK, 0)) as server, pytest.raises(ToolError):
        ports.reserve(stacks[0], range(port := server.getsockname()[1], port + 1))
