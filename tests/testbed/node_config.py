"""The files from which a node boots. `node_init.sh` reads them from the node's directory."""

import json
import os
import re
from pathlib import Path

from . import images, network
from .host import CNI_PLUGINS

_CONTAINERD = """\
version = 2
# This plugin would create /opt/containerd on the machine.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
cni = {{ bin_dir = "{cni_plugins}", conf_dir = "{cni_config}" }}
registry = {{ config_path = "{registries}" }}
# These three ask for privileges or kernel features that a sandboxed root may lack.
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
"""


def write_configuration(home: Path, name: str, uplink: network.Uplink, kubeconfig: Path) -> None:
    cni, registries = home / "cni", home / "registries"
    server = f"http://{network.HUB_ADDRESS}:{network.REGISTRY_PORT}"
    _write(registries / network.REGISTRY_NAME / "hosts.toml", f'server = "{server}"\n[host."{server}"]\n')
    _write(cni / "pods.conflist", json.dumps(_pod_network(uplink)))
    _write(
        home / "containerd.toml",
        _CONTAINERD.format(
            pause=images.PAUSE, cni_plugins=CNI_PLUGINS, cni_config=cni, registries=registries
        ),
    )
    _write(home / "kubelet.json", json.dumps(_kubelet()))
    _write(home / "kube-proxy.json", json.dumps(network.kube_proxy_config(kubeconfig, name)))


def write_hardware(home: Path, *, cpus: int, memory_gib: int) -> None:
    """Describe a production-sized machine in the files from which the kubelet learns its capacity."""
    total = f"MemTotal: {memory_gib * 1024**2} kB"
    _write(home / "meminfo", re.sub(r"MemTotal:.*", total, Path("/proc/meminfo").read_text()))
    # Every CPU directory counts as capacity. Those with a topology also go into the pods' cpuset, where the
    # kernel accepts only real ones.
    real = sorted(os.sched_getaffinity(0))[:cpus]
    for cpu in real:
        topology = home / "cpu" / f"cpu{cpu}" / "topology"
        _write(topology / "core_id", f"{cpu}\n")
        _write(topology / "physical_package_id", "0\n")
    for offset in range(1, cpus - len(real) + 1):
        (home / "cpu" / f"cpu{real[-1] + offset}").mkdir()
    _write(home / "cpu" / "online", ",".join(map(str, real)) + "\n")


def _pod_network(uplink: network.Uplink) -> dict[str, object]:
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isDefaultGateway": True,
        "hairpinMode": True,  # lets a pod reach itself through its Service
        "ipam": {"type": "host-local", "subnet": uplink.pod_range},
    }
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}


def _kubelet() -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        # Only the bed's own network reaches the kubelet.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [network.HUB_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "maxPods": 250,
        "kubeAPIQPS": 500,
        "kubeAPIBurst": 1000,
        # The machine's swap, disk and memory are not the node's to manage, and images cannot be pulled again.
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    }


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
