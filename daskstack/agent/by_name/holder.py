"""In a worker: sends the results that it holds to its scheduler and to other models' workers."""

import asyncio
import weakref
from typing import Any

from distributed import Worker
from distributed.comm.core import Comm

from daskstack.agent.by_name import values
from daskstack.errors import PayloadError
from daskstack.protocol import transfers
from daskstack.protocol.calls import CallFailure
from daskstack.protocol.messages import encode
from daskstack.protocol.transfers import Contents, ReadResult


class Holder:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        # A frame of strings is copied to be sent, so all who read it at one time share that copy.
        self._packings: weakref.WeakValueDictionary[str, asyncio.Future[list[Any]]]
        self._packings = weakref.WeakValueDictionary()
        transfers.serve(worker, ReadResult, self._send)

    async def _send(self, request: ReadResult, comm: Comm) -> None:
        if request.key not in self._worker.data:
            await comm.write(encode(Contents(absence="it has left its worker")))
            return
        if (packing := self._packings.get(request.key)) is None:
            work = asyncio.to_thread(values.pieces_of, self._worker.data[request.key])
            packing = self._packings[request.key] = asyncio.ensure_future(work)
        try:
            pieces = await asyncio.shield(packing)
        except Exception as error:
            if isinstance(error, PayloadError):
                error = PayloadError(f"{error} The Ref is still good as an argument in its own model.")
            await comm.write(encode(Contents(failure=CallFailure.from_error(0, error))))
            return
        await comm.write(encode(Contents(transfers.size_of(pieces))))
        await transfers.write(comm, pieces)
