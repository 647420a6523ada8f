"""The newest supported Pulumi CLI, built from its Go module. `python -m` on this prints its path.

To move on, run `go get github.com/pulumi/pulumi/pkg/v3@latest && go mod tidy` in the folder `pulumi`.
"""

import logging
import re
import shutil
from pathlib import Path

from . import cache, conda, go

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("pulumi")
_MODULE = "github.com/pulumi/pulumi/pkg/v3"
_VERSION_VARIABLE = "github.com/pulumi/pulumi/sdk/v3/go/common/version.Version"


def version() -> str:
    (found,) = re.findall(rf"{re.escape(_MODULE)} v(\S+)", (_SOURCE / "go.mod").read_text())
    return found


def ensure() -> Path:
    """The executable. With its folder first on PATH, `daskstack` uses it."""
    return cache.ensure(go.cache_entry("pulumi", _SOURCE), _compile) / "pulumi"


def _compile(directory: Path) -> None:
    # Python's language host is not in the module. The CLI looks for it in its own folder.
    for program in conda.programs("pulumi-python-host", ["pulumi-sdk-python"]).glob("pulumi-*"):
        shutil.copy(program, directory)
    log.info("compiling Pulumi %s, which takes several minutes the first time", version())
    stamp = f"-X {_VERSION_VARIABLE}=v{version()}"
    go.build(_SOURCE, f"{_MODULE}/cmd/pulumi", directory / "pulumi", linker_flags=[stamp])


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    print(ensure())
