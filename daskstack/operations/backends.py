"""Choosing a stack's backend."""

from daskstack.errors import StackNotUpError
from daskstack.operations.backend import Backend
from daskstack.protocol.outputs import HOW_TO_WRITE, Outputs


def backend_for(outputs: Outputs) -> Backend:
    # Each is imported only when chosen: one needs Unix, and the other is slow to load.
    if outputs.kubernetes:
        from daskstack.operations.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(outputs)
    if outputs.local_folder:
        from daskstack.operations.local.backend import LocalBackend

        return LocalBackend(outputs.local_folder)
    raise StackNotUpError(f"Inside a stack, logs and jobs need its outputs. {HOW_TO_WRITE}")
