"""What a scheduler's callers have in common with each other and with their desk."""

import asyncio
import contextlib
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from distributed.comm.core import Comm

from daskstack.agent.by_name.recovery import Recovery
from daskstack.errors import RefError
from daskstack.protocol.calls import CallFailure
from daskstack.protocol.transfers import Contents

if TYPE_CHECKING:
    from daskstack.agent.by_name.caller import Caller

NO_ARGUMENTS = Contents(
    failure=CallFailure.from_error(
        0, RefError("It was lost with its worker, and its large arguments were not kept. Call again.")
    )
)
_FAILURES_REMEMBERED = 200


@dataclass
class Shared:
    recovery: Recovery
    held_back: Counter[str]
    # By the key of each call.
    callers: dict[str, "Caller"] = field(default_factory=dict)
    # The latest Refs to fail after they were ready, for the calls that were about to read them.
    failures: OrderedDict[str, CallFailure] = field(default_factory=OrderedDict)
    # For each request for arguments: the worker's connection, and the answer if they do not come.
    tickets: dict[str, tuple[Comm, "asyncio.Future[Contents | None]"]] = field(default_factory=dict)

    def refuse(self, ticket: str, answer: Contents) -> None:
        """Unless the arguments are on their way."""
        if waiting := self.tickets.pop(ticket, None):
            with contextlib.suppress(asyncio.InvalidStateError):
                waiting[1].set_result(answer)

    def note_failure(self, key: str, failure: CallFailure) -> None:
        self.failures[key] = failure
        if len(self.failures) > _FAILURES_REMEMBERED:
            self.failures.popitem(last=False)
