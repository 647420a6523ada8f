"""The controller's command line: `kubernetes STACK`, or `local FOLDER PORT`."""

import asyncio
import logging
import os
import signal
from pathlib import Path

from daskstack import contract
from daskstack.controller.server import Controller
from daskstack.wire import Credentials


def main(target: str, *arguments: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # It keeps nothing worth saving, and as a container's first process it has no default handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    serve = {"kubernetes": _on_kubernetes, "local": _on_local}[target]
    asyncio.run(serve(Credentials.read(Path(os.environ[contract.TLS_VARIABLE])), *arguments))


async def _on_kubernetes(credentials: Credentials, *arguments: str) -> None:
    from daskstack.controller.kubernetes.api import Api
    from daskstack.controller.kubernetes.platform import KubernetesPlatform

    (stack,) = arguments
    platform = KubernetesPlatform(Api.in_cluster(), stack)
    await Controller(platform).serve(None, contract.CONTROLLER_PORT, credentials, on_ready=lambda: None)


async def _on_local(credentials: Credentials, *arguments: str) -> None:
    from daskstack.controller.local.layout import Layout
    from daskstack.controller.local.platform import LocalPlatform

    folder, port = arguments
    layout = Layout(Path(folder))
    await Controller(LocalPlatform(layout)).serve("127.0.0.1", int(port), credentials, layout.ready.touch)
