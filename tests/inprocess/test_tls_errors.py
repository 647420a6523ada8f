"""Among these tests, since they also run on conda's Python, whose OpenSSL has the fault."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.inprocess.model import CREDENTIALS


def connection():
    near, far = socket.socketpair()
    with ThreadPoolExecutor() as pool:
        peer = pool.submit(CREDENTIALS.context().wrap_socket, far)
        return CREDENTIALS.context(server=True).wrap_socket(near, server_side=True), peer.result()


def test_a_write_to_a_peer_that_has_gone_ends_no_other_connection():
    (sound, its_peer), (broken, gone) = connection(), connection()
    with sound, its_peer, broken:
        gone.close()
        with pytest.raises(OSError, match=r"Broken pipe|EOF"):
            broken.send(b"x")
        sound.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            sound.recv(1)
        its_peer.send(b"y")
        assert sound.recv(1) == b"y"
