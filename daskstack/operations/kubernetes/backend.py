"""The backend of the targets `kubernetes` and `gke`."""

from daskstack.operations.backend import Backend, DirectJob, LogQuery, Show, Tell
from daskstack.operations.kubernetes import direct_run, logs
from daskstack.operations.kubernetes.namespace import Namespace
from daskstack.protocol.outputs import Outputs


class KubernetesBackend(Backend):
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

    async def read_logs(self, query: LogQuery, show: Show) -> None:
        async with Namespace.of(self._outputs) as namespace:
            await logs.read(namespace, query, show)

    async def run_directly(self, job: DirectJob, tell: Tell) -> int:
        async with Namespace.of(self._outputs) as namespace:
            return await direct_run.run(namespace, self._outputs.env, job, tell)
