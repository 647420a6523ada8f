"""What `daskstack run` starts in a model's image: joins the model with the job's code, and runs a script."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from daskstack.errors import DaskStackError
from daskstack.protocol import constants
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, ControllerClient
from daskstack.runtime.transport.discovery import own_stack
from daskstack.runtime.transport.membership import Membership
from daskstack.runtime.transport.scheduler_client import connection_pool
from daskstack.user_code.code import NO_CODE, Code
from daskstack.user_code.store import CodeStore, is_image_mutable


def main(script: str, *arguments: str) -> None:
    if not is_image_mutable():
        Path(constants.TERMINATION_LOG).write_text(constants.JOB_STARTED)
    try:
        with tempfile.TemporaryDirectory(prefix="daskstack-job-", ignore_cleanup_errors=True) as scratch:
            code = _install_code(Path(scratch))
            # Beside its modules and their data, as on the user's machine.
            if name := os.environ.get(constants.JOB_SCRIPT_VARIABLE):
                beside = Path(scratch, code.manifest.digest, name)
                script = str(beside) if beside.exists() else script
            sys.exit(asyncio.run(_run(code, script, *arguments)))
    except DaskStackError as error:
        sys.exit(str(error))


def _install_code(scratch: Path) -> Code:
    folder = os.environ.get(constants.JOB_CODE_VARIABLE)
    if not (parts := folder and sorted(Path(folder).glob(f"{constants.JOB_CODE_PART}*"))):
        return NO_CODE
    code = Code.from_archive(b"".join(part.read_bytes() for part in parts))
    if folder and is_image_mutable():
        shutil.rmtree(folder)  # nobody else would, after a job that is detached
    store = CodeStore(scratch)
    store.add(code)
    store.choose(code.manifest.digest)
    return code


async def _run(code: Code, *script_and_arguments: str) -> int:
    # First on the path, since the image's own daskstack may not match the stack's.
    path = os.pathsep.join(filter(None, (os.environ[constants.CODE_VARIABLE], os.environ.get("PYTHONPATH"))))
    controller = ControllerClient(own_stack())
    membership = Membership(controller, os.environ[constants.MODEL_VARIABLE], code, is_new_job=True)
    # Joined throughout, so that the script sees one version, and a plain `Client()` finds it awake.
    async with connection_pool(controller) as pool, membership.joined(pool, WAKE_SECONDS) as scheduler:
        variables = os.environ | {
            "PYTHONPATH": path,
            "DASK_SCHEDULER_ADDRESS": scheduler.address,
            constants.GENERATION_VARIABLE: scheduler.generation,
        }
        script = await asyncio.create_subprocess_exec(sys.executable, *script_and_arguments, env=variables)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, script.send_signal, number)
        status = await script.wait()
    return status if status >= 0 else 128 - status
