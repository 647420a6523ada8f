"""What the test bed needs from the machine itself."""

import logging
import os
import shutil
import sys
from pathlib import Path

from . import cache
from .commands import run, succeeds
from .errors import TestbedError

log = logging.getLogger(__name__)

CNI_PLUGINS = Path("/usr/lib/cni")
BUSYBOX = Path("/bin/busybox")

# Looked for by program, not by package: Docker's `containerd.io` serves as well as Debian's `containerd`,
# and installing one removes the other.
_PACKAGE_BY_PROGRAM = {
    "conntrack": "conntrack",
    "containerd": "containerd",
    "docker-registry": "docker-registry",
    "ip": "iproute2",
    "iptables": "iptables",
    "nsenter": "util-linux",
    "runc": "runc",
    "sysctl": "procps",
    str(CNI_PLUGINS / "bridge"): "containernetworking-plugins",
}


def require_root() -> None:
    if sys.platform != "linux":
        raise TestbedError("The test bed is made of Linux namespaces. Run it in a Linux virtual machine.")
    if os.geteuid() != 0:
        raise TestbedError(
            "The test bed creates namespaces and cgroups, which takes root. "
            f"Run `sudo {sys.executable} -m tests.testbed ...`."
        )


def install_missing_packages() -> None:
    with cache.lock("apt"):
        missing = _missing_packages()
        if not missing:
            return
        if not shutil.which("apt-get"):
            raise TestbedError(f"Install your system's equivalents of Debian's {', '.join(missing)}.")
        log.info("installing %s", ", ".join(missing))
        run(["apt-get", "update"], timeout=None)
        run(
            ["apt-get", "install", "--yes", "--no-install-recommends", *missing],
            env={"DEBIAN_FRONTEND": "noninteractive"},
            timeout=None,
        )


def _missing_packages() -> list[str]:
    missing = [package for program, package in _PACKAGE_BY_PROGRAM.items() if not shutil.which(program)]
    if not BUSYBOX.exists() or succeeds(["ldd", BUSYBOX]):  # ldd accepts only dynamically linked programs
        missing.append("busybox-static")
    return missing
