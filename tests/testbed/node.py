"""One node: a kubelet, containerd and kube-proxy in namespaces of their own."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import network, node_config
from .commands import Command, run, succeeds
from .errors import TestbedError
from .hub import Hub
from .processes import destroy_cgroup
from .site import Site

_INIT = Path(__file__).with_name("node_init.sh")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_TAINT = re.compile(r"(?P<key>[^=:]+)(=(?P<value>[^=:]*))?:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute)")


@dataclass(frozen=True)
class NodeSpec:
    """What a node tells the cluster about itself. Taints are written `key=value:Effect`, as for kubectl."""

    labels: Mapping[str, str]
    taints: Sequence[str] = ()
    gpus: int = 0
    cpus: int = 64
    memory_gib: int = 256
    # Whether it holds only the pause image and the default image, and not every image loaded.
    is_fresh: bool = False

    def __post_init__(self) -> None:
        for taint in self.taints:  # fail now, not after the node has booted
            parse_taint(taint)

    def manifest(self, name: str) -> dict[str, object]:
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": dict(self.labels)},
            "spec": {"taints": [parse_taint(taint) for taint in self.taints]},
        }


class Node:
    def __init__(self, site: Site, hub: Hub, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise TestbedError(f"{name!r} cannot name a node. Use up to 63 of a-z, 0-9 and inner hyphens.")
        self.name = name
        self._site = site
        self._hub = hub
        self._daemons = site.daemons
        self._init = f"node-{name}"
        self._home = site.directory / "nodes" / name
        self._store = self._home / "lib" / "containerd"
        self._cgroup = site.cgroup.child(self._init)
        self._namespace = network.Namespace(site.daemons, f"network-{name}")

    def exists(self) -> bool:
        return self._home.exists()

    def is_running(self) -> bool:
        return self._daemons.is_running(self._init)

    def boot(self, spec: NodeSpec) -> None:
        """Start the container runtime and load the bed's images. The API server need not be up yet."""
        self._start(spec)
        if not spec.is_fresh:
            for archive in self._site.images:
                self.load_image(archive)

    def make_fresh_store(self) -> None:
        """Unpack once what every fresh node starts with. This node never joins."""
        try:
            self._start(NodeSpec({}))
            for archive in self._site.images[:2]:
                self.load_image(archive)
            self.kill()
            self._store.rename(self._site.fresh_store)
        finally:
            self.kill()
            shutil.rmtree(self._home)

    def join(self, spec: NodeSpec) -> None:
        """Register with the cluster, and wait until pods can be scheduled here and can reach Services."""
        # Created here because a kubelet may not give itself every label.
        self._hub.kubectl(
            "create", "--raw=/api/v1/nodes", "--filename=-", stdin=json.dumps(spec.manifest(self.name))
        )
        (self._home / "may-join").touch()
        # Fresh nodes come many at a time, and each look starts a kubectl.
        pause = 1 if spec.is_fresh else 0.01
        self._daemons.wait_until(self._init, f"node {self.name} to be ready", self._is_ready, pause)
        if spec.gpus:
            # Not sooner: a kubelet that starts zeroes the resources that no device plugin vouches for.
            gpus = {"nvidia.com/gpu": str(spec.gpus)}
            patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
            self._hub.kubectl("patch", "node", self.name, "--subresource=status", f"--patch={patch}")
        self._daemons.wait_until(self._init, "kube-proxy", lambda: self._hub.serves(self._namespace), pause)

    def load_image(self, archive: Path) -> None:
        run(self._ctr("--namespace=k8s.io", "images", "import", archive), timeout=600)

    def kill(self) -> None:
        # The link goes first. Otherwise the kernel would close the pods' connections politely as they die.
        if (self._home / "subnet").exists():
            network.Uplink(int((self._home / "subnet").read_text())).cut(self._hub.namespace)
        self._daemons.stop(self._init)
        self._daemons.stop(self._namespace.holder)
        destroy_cgroup(self._cgroup)

    def remove(self) -> None:
        self.kill()
        self._hub.kubectl("delete", "node", self.name, "--ignore-not-found")
        # The garbage collector takes a minute over this, and a new node of the same name would inherit them.
        on_this_node = f"--field-selector=spec.nodeName={self.name}"
        self._hub.kubectl("delete", "pods", "--all-namespaces", on_this_node, "--force", "--wait=false")
        shutil.rmtree(self._home)

    def _start(self, spec: NodeSpec) -> None:
        self._home.mkdir()
        uplink = self._claim_uplink()
        node_config.write_configuration(self._home, self.name, uplink, self._site.kubeconfig)
        node_config.write_hardware(self._home, cpus=spec.cpus, memory_gib=spec.memory_gib)
        self._store.parent.mkdir()
        if spec.is_fresh:
            _link_store(self._site.fresh_store, self._store)
        self._cgroup.create()
        self._namespace.create(self._hub.cgroup)
        uplink.connect(self._hub.namespace, self._namespace)
        self._daemons.start(
            self._init,
            [
                *self._hub.cgroup.joined(),
                *self._namespace.entered(),
                *("unshare", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"),
                # After the fork: under cgroup v2 the waiting parent must stay out of the node's cgroup.
                *self._cgroup.joined(),
                *("unshare", "--cgroup", "sh", _INIT),
                *(self.name, uplink.node_address, self._home, self._site.logs, self._site.kubeconfig),
            ],
        )
        # Before the node has its own /run, the socket's path would lead to the machine's containerd.
        self._daemons.wait_until(self._init, f"node {self.name} to boot", (self._home / "booted").exists)
        self._daemons.wait_until(self._init, "containerd", lambda: succeeds(self._ctr("version")))

    def _claim_uplink(self) -> network.Uplink:
        """Take addresses that no node of this bed has had, so that a lost pod's address stays dead."""
        for subnet in network.SUBNETS:
            with suppress(FileExistsError):
                (self._site.directory / "subnets" / str(subnet)).touch(exist_ok=False)
                (self._home / "subnet").write_text(str(subnet))
                return network.Uplink(subnet)
        raise TestbedError(f"A bed has addresses for {len(network.SUBNETS)} nodes in all. Start a new one.")

    def _is_ready(self) -> bool:
        node = json.loads(self._hub.kubectl("get", f"--raw=/api/v1/nodes/{self.name}"))
        conditions = {c["type"]: c["status"] for c in node["status"].get("conditions", [])}
        taints = {taint["key"] for taint in node["spec"].get("taints", [])}
        return conditions.get("Ready") == "True" and "node.kubernetes.io/not-ready" not in taints

    def _ctr(self, *arguments: str | Path) -> Command:
        socket = f"/proc/{self._daemons.pid(self._init)}/root/run/containerd/containerd.sock"
        return ["ctr", f"--address={socket}", *arguments]


def _link_store(source: Path, store: Path) -> None:
    """Containerd never writes to a blob or to an unpacked layer, so only its databases need copies."""
    layers = list(source.glob("*/snapshots/*/fs"))
    shutil.copytree(
        source,
        store,
        ignore=lambda folder, _: ["fs"] if Path(folder, "fs") in layers else [],
        copy_function=lambda file, copy: (shutil.copy if file.endswith(".db") else os.link)(file, copy),
    )
    for layer in layers:
        (store / layer.relative_to(source)).symlink_to(layer)


def parse_taint(taint: str) -> dict[str, str]:
    match = _TAINT.fullmatch(taint)
    if not match:
        raise TestbedError(f"{taint!r} is not a taint. Write it like 'nvidia.com/gpu=present:NoSchedule'.")
    return match.groupdict(default="")
