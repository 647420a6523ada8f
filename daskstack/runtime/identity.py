"""The job that this process is, or is a part of."""

import functools
import os
import sys
from pathlib import PurePath

from daskstack.host.user import current_user
from daskstack.protocol import constants
from daskstack.protocol.identity import CLIENT_NAME_VARIABLE, UNKNOWN, Identity, new_client_id

_process_id = functools.cache(new_client_id)


def own_identity() -> Identity:
    """The same for every model that this process uses. It never has an argument, which may be a secret."""
    variables = os.environ
    if job := variables.get(constants.JOB_VARIABLE):
        launched = Identity.of_client(variables.get(CLIENT_NAME_VARIABLE, ""))
        return launched if launched.job == job else Identity(job, current_user(), _script())
    if constants.GROUP_VARIABLE in variables and (model := variables.get(constants.MODEL_VARIABLE)):
        # A worker's connections serve the tasks of all its jobs.
        return Identity(f"tasks-of-{model}", UNKNOWN.user, f"(tasks of {model})")
    return Identity(_process_id(), current_user(), _script())


def client_name(given: str | None) -> str:
    """For `Client(name=...)`. A name that the user has given stays in it."""
    label = own_identity().label
    return f"{given}-{label}" if given and given != label else label


def _script() -> str:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    program = sys.argv[0] if sys.argv else ""
    if module.startswith("ipykernel") or "ipykernel.kernelapp" in sys.modules:
        notebook = getattr(main, "__vsc_ipynb_file__", "") or os.environ.get("JPY_SESSION_NAME", "")
        return PurePath(notebook).name if notebook.endswith(".ipynb") else "notebook"
    if module and module != "__main__":
        return f"python -m {module}"
    return f"python {program}".strip() if program in ("", "-", "-c") else PurePath(program).name
