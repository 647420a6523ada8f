"""Every kind of Kubernetes object that daskstack makes, with the API's and Pulumi's names for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str
    # Defined by GKE, so Pulumi has no class for it.
    is_custom: bool = False

    @property
    def pulumi_type(self) -> str:
        group_version = self.api_version if "/" in self.api_version else f"core/{self.api_version}"
        return f"kubernetes:{group_version}:{self.name}"


CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps")
CRON_JOB = Kind("CronJob", "batch/v1", "cronjobs")
DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments")
DISRUPTION_BUDGET = Kind("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
INGRESS = Kind("Ingress", "networking.k8s.io/v1", "ingresses")
JOB = Kind("Job", "batch/v1", "jobs")
NAMESPACE = Kind("Namespace", "v1", "namespaces")
NETWORK_POLICY = Kind("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies")
POD = Kind("Pod", "v1", "pods")
PRIORITY_CLASS = Kind("PriorityClass", "scheduling.k8s.io/v1", "priorityclasses")
ROLE = Kind("Role", "rbac.authorization.k8s.io/v1", "roles")
ROLE_BINDING = Kind("RoleBinding", "rbac.authorization.k8s.io/v1", "rolebindings")
SECRET = Kind("Secret", "v1", "secrets")
SERVICE = Kind("Service", "v1", "services")
SERVICE_ACCOUNT = Kind("ServiceAccount", "v1", "serviceaccounts")

BACKEND_CONFIG = Kind("BackendConfig", "cloud.google.com/v1", "backendconfigs", is_custom=True)
MANAGED_CERTIFICATE = Kind(
    "ManagedCertificate", "networking.gke.io/v1", "managedcertificates", is_custom=True
)
POD_MONITORING = Kind("PodMonitoring", "monitoring.googleapis.com/v1", "podmonitorings", is_custom=True)

# Made by Kubernetes, and only read.
EVENT = Kind("Event", "v1", "events")

# The kinds of which a stack has more with every model.
OF_MODELS = (CRON_JOB, DEPLOYMENT, CONFIG_MAP, SECRET, SERVICE, SERVICE_ACCOUNT)
