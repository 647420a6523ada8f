"""A real multi-node Kubernetes cluster on one Linux machine, with no Docker and no route out.

    python -m tests.testbed run -- pytest ...

The hub is a network namespace that holds the control plane and the command under test. Each node is a further
set of namespaces, wired to the hub, with its own kubelet, containerd and kube-proxy. Pods are real containers
with enforced limits. GPUs are only a number to schedule by, and NetworkPolicies are not enforced.
"""

from .bed import Testbed
from .errors import TestbedError

__all__ = ["Testbed", "TestbedError"]
