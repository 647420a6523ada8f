"""What users write: the models of a stack file, and loading one."""

from daskstack.spec.loading import load_spec
from daskstack.spec.pools import PoolSpec
from daskstack.spec.settings import PodSettings, SecretRef, Toleration, Volume
from daskstack.spec.stack import CertificatesSpec, KubernetesSpec, StackSpec
from daskstack.spec.workloads import ControllerSpec, GroupSpec, LocalEnvironment, ModelSpec, SchedulerSpec

__all__ = [
    "CertificatesSpec",
    "ControllerSpec",
    "GroupSpec",
    "KubernetesSpec",
    "LocalEnvironment",
    "ModelSpec",
    "PodSettings",
    "PoolSpec",
    "SchedulerSpec",
    "SecretRef",
    "StackSpec",
    "Toleration",
    "Volume",
    "load_spec",
]
