"""The test bed as tests and the command line see it."""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache
from .errors import TestbedError
from .hub import Hub
from .node import Node, NodeSpec
from .prepare import Materials
from .processes import destroy_cgroup
from .site import Site

POOL_LABEL = "cloud.google.com/gke-nodepool"
DEFAULT_NODES = {
    "cpu": NodeSpec({POOL_LABEL: "cpu"}),
    "highmem": NodeSpec({POOL_LABEL: "highmem"}, memory_gib=1024),
    "gpu": NodeSpec({POOL_LABEL: "gpu"}, taints=["nvidia.com/gpu=present:NoSchedule"], gpus=4),
}
# These point at a cluster or a proxy outside the bed.
_AMBIENT_VARIABLES = {
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
}


class Testbed:
    """A handle on a bed. It holds no state, so any number of processes can have one."""

    __test__ = False

    def __init__(self, directory: Path) -> None:
        self._site = Site(directory)
        self._hub = Hub(self._site)
        self.directory = self._site.directory
        self.kubeconfig = self._site.kubeconfig
        self.image, self.image_v2 = self._site.model_names

    @classmethod
    def attach(cls) -> "Testbed":
        """The bed in which this process runs."""
        directory = os.environ.get("DASKSTACK_TESTBED")
        if not directory:
            raise TestbedError("Not inside a test bed. Use `python -m tests.testbed run -- COMMAND`.")
        return cls(Path(directory))

    @classmethod
    def create(cls, materials: Materials) -> "Testbed":
        """A bed that is not running yet. Call `down` in the end, whether or not `up` succeeds."""
        bed = cls(Site.create(materials).directory)
        for image in (materials.pause, materials.model):
            bed.load_image(image.archive)
        return bed

    def up(self) -> None:
        self._site.cgroup.create()
        self._hub.create()
        nodes, specs = [self._node(name) for name in DEFAULT_NODES], DEFAULT_NODES.values()
        with ThreadPoolExecutor(len(nodes)) as pool:
            booting = pool.map(Node.boot, nodes, specs)
            self._hub.start()
            list(booting)
            list(pool.map(Node.join, nodes, specs))
        self._hub.wait_until_ready()

    def down(self) -> None:
        self._site.daemons.stop_all()
        destroy_cgroup(self._site.cgroup)
        shutil.rmtree(self.directory)

    def add_node(
        self,
        name: str,
        *,
        labels: Mapping[str, str],
        taints: Sequence[str] = (),
        gpus: int = 0,
        cpus: int = NodeSpec.cpus,
        memory_gib: int = NodeSpec.memory_gib,
        is_fresh: bool = False,
    ) -> None:
        """Join a node, and return once it is ready.

        It holds every image loaded so far. A fresh one holds only the pause image and the default image,
        and costs far less to add.
        """
        node = self._node(name)
        if node.exists():
            raise TestbedError(f"There is a node named {name} already. Call remove_node first.")
        spec = NodeSpec(labels, taints, gpus, cpus, memory_gib, is_fresh)
        if is_fresh:
            self.prepare_fresh_nodes()
        try:
            node.boot(spec)
            node.join(spec)
        except TestbedError:
            node.remove()
            raise

    def prepare_fresh_nodes(self) -> None:
        """Do now what would delay the first fresh node."""
        with cache.lock("fresh-store"):
            if not self._site.fresh_store.exists():
                self._node("fresh-store").make_fresh_store()

    def kill_node(self, name: str) -> None:
        """Cut a node's power. Its pods die, and nothing is told: not the cluster, not their TCP peers."""
        self._existing_node(name).kill()

    def remove_node(self, name: str) -> None:
        """Kill a node if it still runs, delete it and its pods from the cluster, and free its name."""
        self._existing_node(name).remove()

    def stop_api_server(self) -> None:
        """Kill the API server, and the controllers and scheduler with it. Pods, Services and DNS carry on."""
        self._hub.stop_api_server()

    def start_api_server(self) -> None:
        """Undo `stop_api_server`, and return once the API server is ready."""
        self._hub.start_api_server()

    def restart_api_server(self) -> None:
        self.stop_api_server()
        self.start_api_server()

    def load_image(self, archive: Path | str) -> None:
        """Import an image archive on every running node, and on each that joins later. Keep the file."""
        archive = Path(archive).resolve()
        if not archive.is_file():
            raise TestbedError(f"There is no image archive at {archive}.")
        for node in map(self._node, self._node_names()):
            if node.is_running():
                node.load_image(archive)
        # Named so that later nodes load in the same order, and a reused tag means the same image everywhere.
        (self.directory / "images" / f"{time.monotonic_ns():020}.tar").symlink_to(archive)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl as the administrator, from inside or outside the bed, and return its output."""
        return self._hub.kubectl(*arguments, stdin=stdin)

    def command(self, argv: Sequence[str]) -> list[str]:
        """`argv`, wrapped to run in the hub. Run it with `environment()`."""
        return [*self._hub.entered(), *argv]

    def environment(self) -> dict[str, str]:
        return {
            **{name: value for name, value in os.environ.items() if name.upper() not in _AMBIENT_VARIABLES},
            "DASKSTACK_TESTBED": str(self.directory),
            "DASKSTACK_TEST_KUBECONFIG": str(self.kubeconfig),
            "DASKSTACK_TEST_IMAGE": self.image,
            "DASKSTACK_TEST_IMAGE_V2": self.image_v2,
            # Code that falls back on an ambient cluster must fail, not happen to work.
            "KUBECONFIG": str(self.directory / "no-ambient-cluster"),
            "KUBECACHEDIR": str(self.directory / "kubectl-cache"),
            "PATH": f"{self.directory / 'bin'}:{os.environ.get('PATH', os.defpath)}",
        }

    def save_logs(self, destination: Path) -> Path:
        """Copy the components' logs to a directory of this bed's own under `destination`."""
        return shutil.copytree(self._site.logs, destination / self.directory.name, dirs_exist_ok=True)

    def _node(self, name: str) -> Node:
        return Node(self._site, self._hub, name)

    def _node_names(self) -> list[str]:
        return sorted(path.name for path in (self.directory / "nodes").iterdir())

    def _existing_node(self, name: str) -> Node:
        node = self._node(name)
        if not node.exists():
            raise TestbedError(
                f"There is no node named {name}. The bed has: {', '.join(self._node_names())}."
            )
        return node
