"""What a client's connections need beyond Dask's own settings."""

from typing import Any

from distributed import Client

from daskstack.protocol.jobs import CLIENT_LABEL
from daskstack.protocol.tls_errors import keep_failures_apart


def keep_connections_apart(client: Client) -> None:
    context: Any = client.rpc.connection_args["ssl_context"]
    keep_failures_apart(context)


def label_connections(client: Client) -> None:
    """Dask's requests to register a plugin do not name their client, but a handshake can."""
    pool = client.rpc
    if "handshake_overrides" in pool.connection_args:
        return
    pool.connection_args = {**pool.connection_args, "handshake_overrides": {CLIENT_LABEL: client.id}}
    # The pool replaces these when it next needs one.
    for comm in [comm for idle in pool.available.values() for comm in idle]:
        comm.abort()
