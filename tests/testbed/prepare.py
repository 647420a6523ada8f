"""Gathering everything that a bed is made from, while there is still a route to the package indexes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import conda, host, images, pulumi_provider

# From 1.35 on, the kubelet refuses cgroup v1 by default. The hub's kube-proxy has to outlive its Node object,
# which that of 1.34.3 does.
_CLUSTER_PROGRAMS = (
    "kubernetes-server >=1.34.3,<1.35",
    "kubernetes-node >=1.34.3,<1.35",
    "kubernetes-client >=1.34.3,<1.35",
    "etcd",
    "coredns",
)


@dataclass(frozen=True)
class Materials:
    programs: Path
    provider: Path
    pause: images.Image
    model: images.Image


def prepare() -> Materials:
    host.require_root()
    with ThreadPoolExecutor() as pool:
        provider = pool.submit(pulumi_provider.ensure)  # a build outlasts all the rest together
        host.install_missing_packages()
        images.foreign_images()  # built now, and loaded by the tests that use them
        images.entrypoint_images()
        images.program_images()
        return Materials(
            programs=conda.programs("kubernetes", _CLUSTER_PROGRAMS),
            pause=images.pause_image(),
            model=images.model_image(),
            provider=provider.result(),
        )
