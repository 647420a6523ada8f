"""Who runs this process, for the records of jobs and their usage."""

import getpass
import os

from daskstack.protocol.constants import USER_VARIABLE


def current_user() -> str:
    """A job's processes, and the jobs that they start, belong to whoever started the first."""
    try:
        return os.environ.get(USER_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
