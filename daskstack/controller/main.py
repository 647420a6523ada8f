"""The controller's command line: `kubernetes STACK`, or `local FOLDER PORT`."""

import asyncio
import logging
import os
from pathlib import Path

from daskstack import contract
from daskstack.controller.server import Controller


def main(target: str, *arguments: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    serve = {"kubernetes": _on_kubernetes, "local": _on_local}[target]
    asyncio.run(serve(Path(os.environ[contract.TLS_VARIABLE]), *arguments))


async def _on_kubernetes(tls_folder: Path, *arguments: str) -> None:
    from daskstack.controller.kubernetes.api import Api
    from daskstack.controller.kubernetes.platform import KubernetesPlatform

    (stack,) = arguments
    platform = KubernetesPlatform(Api.in_cluster(), stack)
    ports = contract.CONTROLLER_PORT, contract.METRICS_PORT
    await Controller(platform).serve(None, ports, tls_folder, on_ready=lambda: None)


async def _on_local(tls_folder: Path, *arguments: str) -> None:
    from daskstack.controller.local.layout import Layout
    from daskstack.controller.local.platform import LocalPlatform

    folder, port = arguments
    layout = Layout(Path(folder))
    await Controller(LocalPlatform(layout)).serve("127.0.0.1", (int(port), 0), tls_folder, layout.ready.touch)
