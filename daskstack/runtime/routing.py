import os

from daskstack.contract import GROUP_VARIABLE


def current_group() -> str | None:
    """In a task, the name of its worker's group. None anywhere else."""
    return os.environ.get(GROUP_VARIABLE)
