"""The backend of the target `local`."""

from pathlib import Path

from daskstack.host.stack_folder import StackFolder
from daskstack.operations.backend import Backend, DirectJob, LogQuery, Show, Tell
from daskstack.operations.local import direct_run, logs


class LocalBackend(Backend):
    def __init__(self, folder: Path) -> None:
        self._folder = StackFolder(folder)

    async def read_logs(self, query: LogQuery, show: Show) -> None:
        await logs.read(self._folder, query, show)

    async def run_directly(self, job: DirectJob, tell: Tell) -> int:
        return await direct_run.run(self._folder, job, tell)
