"""The bed's network: a hub that routes between nodes over point-to-point links, and has no route out.

A namespace here has no name and no mount. An idle process holds it open, so it looks the same from every
mount namespace, cannot clash with another bed's, and disappears with its last process.
"""

from dataclasses import dataclass
from pathlib import Path

from .cgroups import Cgroup
from .commands import run
from .processes import Daemons

HUB_ADDRESS = "10.77.0.1"
POD_RANGE = "10.78.0.0/16"
SERVICE_RANGE = "10.79.0.0/16"
API_SERVICE_ADDRESS = "10.79.0.1"
REGISTRY_NAME, REGISTRY_PORT = "registry.testbed.local", 5000
SUBNETS = range(2, 255)


@dataclass(frozen=True)
class Namespace:
    daemons: Daemons
    holder: str

    def create(self, cgroup: Cgroup) -> None:
        self.daemons.start(self.holder, [*cgroup.joined(), "unshare", "--net", "sleep", "infinity"])
        # Until it has become `sleep`, the holder may still be in the caller's namespace.
        program = Path(f"/proc/{self.pid}/comm")
        self.daemons.wait_until(self.holder, "a network namespace", lambda: program.read_text() == "sleep\n")
        self.ip("link set lo up")
        run([*self.entered(), "sysctl", "--write", "net.ipv4.ip_forward=1"])

    @property
    def pid(self) -> int:
        return self.daemons.pid(self.holder)

    def entered(self) -> list[str]:
        """A command prefix that enters this namespace first."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def ip(self, *commands: str) -> None:
        run([*self.entered(), "ip", "-batch", "-"], stdin="\n".join(commands) + "\n")


def configure_hub(hub: Namespace) -> None:
    # kube-proxy rewrites a packet only after it has been routed, so Services need a route, if only to a
    # bridge with no ports. Routing them through a node instead would tie the hub's connections to its life.
    hub.ip(
        "link add services type bridge",
        f"address add {HUB_ADDRESS}/32 dev services",
        "link set services up",
        f"route add {SERVICE_RANGE} dev services src {HUB_ADDRESS}",
    )


@dataclass(frozen=True)
class Uplink:
    """The link between the hub and one node, and the addresses behind it."""

    subnet: int

    @property
    def node_address(self) -> str:
        return f"10.77.0.{self.subnet}"

    @property
    def pod_range(self) -> str:
        return f"10.78.{self.subnet}.0/24"

    @property
    def _device(self) -> str:
        return f"node{self.subnet}"

    def connect(self, hub: Namespace, node: Namespace) -> None:
        hub.ip(
            f"link add {self._device} type veth peer name eth0 netns {node.pid}",
            f"address add {HUB_ADDRESS} peer {self.node_address} dev {self._device}",
            f"link set {self._device} up",
            f"route add {self.pod_range} via {self.node_address}",
        )
        node.ip(
            f"address add {self.node_address} peer {HUB_ADDRESS} dev eth0",
            "link set eth0 up",
            f"route add default via {HUB_ADDRESS}",
        )

    def cut(self, hub: Namespace) -> None:
        if f" {self._device}@" in run([*hub.entered(), "ip", "-oneline", "link"]):
            hub.ip(f"link delete {self._device}")


def kube_proxy_config(kubeconfig: Path, node_name: str) -> dict[str, object]:
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig)},
        "hostnameOverride": node_name,
        "mode": "iptables",
        "clusterCIDR": POD_RANGE,
        # Zero leaves each of these alone. Some belong to the whole machine, not to a namespace.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "oomScoreAdj": 0,
    }
