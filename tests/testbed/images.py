"""The container images that nodes hold, built from conda-forge, PyPI and the machine's own C library."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from . import cache, conda, oci
from .commands import run
from .errors import TestbedError
from .host import BUSYBOX

PAUSE = "testbed.local/pause:1"

# Raise this when a change here alters what the same inputs build.
_RECIPE = 1
_PREFIX = "opt/env"
_SHARED_WITH_CLIENT = ("dask", "distributed", "cloudpickle", "msgpack", "tornado", "toolz", "numpy")
# What conda packages and manylinux wheels expect of the system.
_SYSTEM_LIBRARIES = (
    *("libc", "libdl", "libm", "libmvec", "libnss_dns", "libnss_files", "libpthread", "libresolv", "librt"),
    *("libutil", "libgcc_s", "libstdc++", "libz"),
)
_UNUSED_AT_RUN_TIME = (
    *("conda-meta", "include", "man", "share/doc", "share/info", "share/man", "share/terminfo", "*-conda-*"),
    *("lib/**/*.a", "lib/**/*.pyi", "lib/**/__pycache__", "lib/python*/site-packages/**/tests"),
    *("lib/lib*san.so*", "lib/libpython*", "lib/terminfo"),
    *("lib/*tcl*", "lib/libtk*", "lib/tk*", "lib/tdbc*"),
    *("lib/python*/config-*", "lib/python*/ensurepip", "lib/python*/idlelib", "lib/python*/lib2to3"),
    *("lib/python*/pydoc_data", "lib/python*/test", "lib/python*/tkinter", "lib/python*/turtledemo"),
)


@dataclass(frozen=True)
class Image:
    names: tuple[str, ...]
    archive: Path

    @property
    def name(self) -> str:
        return self.names[0]


def pause_image() -> Image:
    """The image whose one process holds a pod's namespaces open."""
    return _image("pause", [], [PAUSE], {"Cmd": ["/bin/sleep", "inf"]}, _add_base_system)


def client_pins() -> list[str]:
    """This environment's versions of the packages on which a Dask client and its cluster must agree."""
    return [f"{name}=={metadata.version(name)}" for name in _SHARED_WITH_CLIENT]


def model_image(python: str | None = None, packages: Sequence[str] | None = None) -> Image:
    """An image such as a model's team would bring, under two tags. By default it matches this environment.

    `packages` replaces `client_pins()`. A bed has no route out, so the first call with given arguments must
    be made outside one. Later calls only read the cache.
    """
    version = python or f"{sys.version_info.major}.{sys.version_info.minor}"
    requirements = sorted(client_pins() if packages is None else packages)
    inputs = [version, *requirements]
    name = f"testbed.local/model:{cache.fingerprint(inputs)}"

    def fill(rootfs: Path) -> None:
        if "DASKSTACK_TESTBED" in os.environ:
            raise TestbedError(
                "A bed reaches no package index. Build this image before starting one, with "
                f"tests.testbed.images.model_image({version!r}, {requirements})."
            )
        _add_base_system(rootfs)
        _add_system_libraries(rootfs)
        _add_python(rootfs, version, requirements)

    config = {"Env": [f"PATH=/{_PREFIX}/bin:/bin", "LANG=C.UTF-8"], "Cmd": ["python"]}
    return _image("model", inputs, [name, f"{name}-v2"], config, fill)


def entrypoint_images() -> dict[str, Image]:
    """The default image under two entrypoints that mishandle SIGTERM. Only they put Python on PATH.

    `eval` stays the worker's parent, and dies of the signal. `tini` sends it to the whole process group.
    """
    base, tini = model_image(), conda.programs("tini", ["tini"]) / "tini"

    def image(name: str, launcher: list[str], ending: str) -> Image:
        # The trap keeps the shell from turning its last command into an `exec`.
        script = f"export PATH=/{_PREFIX}/bin:$PATH\ntrap : EXIT\n{ending}\n"

        def fill(rootfs: Path) -> None:
            (rootfs / "bin").mkdir(parents=True)
            shutil.copy(tini, rootfs / "bin/tini")
            (rootfs / "entrypoint.sh").write_text(script)

        config = {"Env": ["PATH=/bin", "LANG=C.UTF-8"], "Entrypoint": [*launcher, "sh", "/entrypoint.sh"]}
        return _image(name, [str(base.archive), script], [f"{base.name}-{name}"], config, fill, base.archive)

    return {"eval": image("eval", [], 'eval "$@"'), "tini": image("tini", ["tini", "-g", "--"], 'exec "$@"')}


def program_images() -> dict[str, Image]:
    """The default image under entrypoints that ignore their arguments, and two that are only slow.

    The slow ones go on once the file /tmp/go exists.
    """
    base = model_image()
    wait = "import os, sys, time\nwhile not os.path.exists('/tmp/go'):\n    time.sleep(0.2)\n"
    programs = {
        "exits": ("main.py", "print('Trained.')"),
        "fails": ("main.py", "import argparse\nargparse.ArgumentParser().parse_args()"),
        "serves": ("main.py", "import http.server as h\nh.test(h.SimpleHTTPRequestHandler, port=8080)"),
        "slow-python": ("main.py", f"{wait}os.execvp(sys.argv[1], sys.argv[1:])"),
        "slow-shell": ("main.sh", 'until [ -e /tmp/go ]; do sleep 1; done\nexec "$@"'),
    }

    def image(name: str, file: str, source: str) -> Image:
        def fill(rootfs: Path) -> None:
            (rootfs / "app").mkdir(parents=True)
            (rootfs / "app" / file).write_text(f"{source}\n")

        config = {
            "Env": [f"PATH=/{_PREFIX}/bin:/bin", "LANG=C.UTF-8"],
            "WorkingDir": "/app",
            "Entrypoint": ["python" if file.endswith(".py") else "sh", file],
        }
        return _image(name, [str(base.archive), source], [f"{base.name}-{name}"], config, fill, base.archive)

    return {name: image(name, *program) for name, program in programs.items()}


def foreign_images() -> dict[str, Image]:
    """By Python, two images that differ from each other and from this environment in Python and Dask."""
    here = f"{sys.version_info.major}.{sys.version_info.minor}"
    pythons = [python for python in ("3.10", "3.12", "3.11") if python != here]
    dasks = ("2025.1.0", "2026.1.1")
    return {
        python: model_image(python, [f"distributed=={dask}", "numpy"])
        for python, dask in zip(pythons, dasks, strict=False)
    }


def _image(
    kind: str,
    inputs: Sequence[str],
    names: Sequence[str],
    config: Mapping[str, object],
    fill: Callable[[Path], None],
    base: Path | None = None,
) -> Image:
    def build(directory: Path) -> None:
        rootfs = directory / "rootfs"
        fill(rootfs)
        oci.write_archive(rootfs, directory / "image.tar", names=names, config=config, base=base)
        shutil.rmtree(rootfs)

    directory = cache.entry(f"{kind}-image", [_RECIPE, platform.machine(), inputs, names, config])
    return Image(tuple(names), cache.ensure(directory, build) / "image.tar")


def _add_base_system(rootfs: Path) -> None:
    for directory in ("bin", "etc", "root", "tmp", "usr"):
        (rootfs / directory).mkdir(parents=True)
    (rootfs / "tmp").chmod(0o1777)
    (rootfs / "usr/bin").symlink_to("../bin")
    shutil.copy(BUSYBOX, rootfs / "bin/busybox")
    for applet in set(run([BUSYBOX, "--list"]).split()) - {"busybox"}:
        (rootfs / "bin" / applet).symlink_to("busybox")
    (rootfs / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp:/bin/sh\n")
    (rootfs / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    (rootfs / "etc/nsswitch.conf").write_text("hosts: files dns\n")


def _add_system_libraries(rootfs: Path) -> None:
    """Copy the dynamic loader and the system libraries, each to the path that it has on this machine."""
    linked = [Path(path) for path in re.findall(r"(/\S+) \(0x", run(["ldd", "/bin/sh"]))]
    directory = next(path.parent for path in linked if path.name == "libc.so.6")
    libraries = [path for name in _SYSTEM_LIBRARIES for path in directory.glob(f"{name}.so.?")]
    for source in {*linked, *libraries}:
        copy = rootfs / source.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)


def _add_python(rootfs: Path, version: str, requirements: Sequence[str]) -> None:
    prefix = rootfs / _PREFIX
    python = prefix / "bin/python"
    conda.install([f"python {version}.*"], prefix, final_prefix=Path("/", _PREFIX))
    if requirements:
        uv = [sys.executable, "-m", "uv"]
        run([*uv, "pip", "install", "--python", python, *requirements], cwd=rootfs, timeout=None)
    _relocate_scripts(prefix / "bin", rootfs)
    _prune(prefix)
    # Bytecode that is never checked against its source stays valid whatever unpacking does to timestamps.
    compileall = [python, "-I", "-B", "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash"]
    stdlib = next(prefix.glob("lib/python3.*/os.py")).parent.resolve()
    run([*compileall, "-s", rootfs.resolve(), "-p", "/", stdlib], timeout=None)


def _relocate_scripts(directory: Path, rootfs: Path) -> None:
    """Point console scripts at the interpreter's path inside the image."""
    build_path = os.fsencode(rootfs)
    for script in directory.iterdir():
        if script.is_symlink():
            continue
        content = script.read_bytes()
        if content.startswith(b"#!") and build_path in content:
            script.write_bytes(content.replace(build_path, b""))


def _prune(prefix: Path) -> None:
    for pattern in _UNUSED_AT_RUN_TIME:
        for path in list(prefix.glob(pattern)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
