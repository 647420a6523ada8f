"""The user's own access to a stack's cluster, through kr8s."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kr8s.asyncio

from daskstack.errors import ConnectError
from daskstack.runtime.outputs import Outputs


async def open_api(outputs: Outputs) -> Any:
    place = outputs.kubernetes or {}
    try:
        with _as_file(place.get("kubeconfig")) as kubeconfig:
            return await kr8s.asyncio.Api(
                kubeconfig=kubeconfig,
                context=place.get("context"),
                namespace=place["namespace"],
                bypass_factory=True,
            )
    except Exception as error:  # kr8s passes on whatever its parser and the credential plugin raise
        raise ConnectError(
            f"From outside its cluster, the stack {outputs.env!r} is reached through the Kubernetes API, "
            f"and that failed: {str(error) or type(error).__name__}. Check your kubeconfig and its context."
        ) from None


@contextlib.contextmanager
def _as_file(kubeconfig: str | None) -> Iterator[str | None]:
    """Outputs hold a kubeconfig's text or path. A path from another machine gives way to KUBECONFIG."""
    if kubeconfig and "\n" in kubeconfig:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            file.write(kubeconfig)
            file.flush()
            yield file.name
    else:
        yield kubeconfig if kubeconfig and Path(kubeconfig).exists() else os.environ.get("KUBECONFIG")
