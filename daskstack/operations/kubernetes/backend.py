"""The backend of the targets `kubernetes` and `gke`."""

from daskstack.operations.backend import Backend, Job, LogQuery, Show, Tell
from daskstack.operations.kubernetes import jobs, logs
from daskstack.operations.kubernetes.namespace import Namespace
from daskstack.protocol.outputs import Outputs


class KubernetesBackend(Backend):
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

    async def read_logs(self, query: LogQuery, show: Show) -> None:
        async with Namespace.of(self._outputs) as namespace:
            await logs.read(namespace, query, show)

    async def run_job(self, job: Job, tell: Tell) -> int:
        async with Namespace.of(self._outputs) as namespace:
            return await jobs.run(namespace, self._outputs.env, job, tell)
