"""`report`: where a block of code's tasks ran."""

import uuid
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes, format_time
from distributed import Client, get_client

from daskstack.errors import ConnectError
from daskstack.protocol import rpc
from daskstack.protocol.client_scheduler import CountTasks
from daskstack.runtime.tables import Rows, html_table, text_table


@dataclass(frozen=True)
class GroupUsage:
    tasks: int
    busy_seconds: float
    # What the group's workers fetched from other workers as inputs.
    bytes_moved: int


class report:
    """Counts the tasks that a client submits and that finish inside a `with` or `async with` block.

    Afterwards `groups` has the figures, and the object prints, and shows in a notebook, as a table.
    """

    def __init__(self, client: Client | None = None) -> None:
        self._client: Any = client
        self._name = uuid.uuid4().hex
        self.groups: dict[str, GroupUsage] = {}

    def __enter__(self) -> "report":
        self._find_client().sync(self.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.sync(self.__aexit__)

    async def __aenter__(self) -> "report":
        client = self._find_client()
        await rpc.call(client.scheduler, CountTasks(self._name, client.id))
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._client.status == "running":
            totals = await rpc.call(self._client.scheduler, CountTasks(self._name))
            self.groups = {group: GroupUsage(**vars(one)) for group, one in totals.items()}

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _find_client(self) -> Any:
        try:
            self._client = self._client or get_client()
        except ValueError:
            raise ConnectError("report() needs a client. Call daskstack.connect() first.") from None
        return self._client

    def _rows(self) -> Rows:
        rows = [
            (group, f"{usage.tasks:,}", format_time(usage.busy_seconds), format_bytes(usage.bytes_moved))
            for group, usage in self.groups.items()
        ]
        return [("group", "tasks", "busy", "moved in"), *rows]
