"""Keeps one TLS connection's failure from ending another.

OpenSSL 3.4 and later leave a failed system call in their thread's queue of errors, which Python does not
clear (CPython's gh-148594). The next read on any connection then fails with it: a scheduler that wrote to a
worker which had gone would drop a job.
"""

import contextlib
import functools
import ssl
from collections.abc import Callable
from typing import Any


def keep_failures_apart(context: ssl.SSLContext | type[ssl.SSLContext] = ssl.SSLContext) -> None:
    """For the sockets of one context, or by default of the whole process."""
    context.sslsocket_class = _Socket


def _clearing(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except OSError:
            # Python has no call that only clears the queue, but this refusal does so.
            with contextlib.suppress(ssl.SSLError):
                _spare_context().set_ciphers("none")
            raise

    return call


@functools.cache
def _spare_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _Socket(ssl.SSLSocket):
    read = _clearing(ssl.SSLSocket.read)
    send = _clearing(ssl.SSLSocket.send)
    do_handshake = _clearing(ssl.SSLSocket.do_handshake)
