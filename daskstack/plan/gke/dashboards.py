"""The objects that put a GKE stack's dashboards behind one load balancer and Identity-Aware Proxy."""

from collections.abc import Iterable
from dataclasses import dataclass

from daskstack.plan.kubernetes.manifests import NO_WAIT, Manifests
from daskstack.plan.kubernetes.names import object_name
from daskstack.plan.kubernetes.pod_spec import Manifest
from daskstack.protocol import constants
from daskstack.spec.gke import DashboardsSpec

# A page keeps one WebSocket open, which the load balancer would cut after 30 s.
_CONNECTION_SECONDS = 86400


@dataclass(frozen=True)
class Dashboards:
    manifests: Manifests
    spec: DashboardsSpec

    @property
    def name(self) -> str:
        return self.manifests.stack.object_name(role="dashboards")

    def host(self, model: str) -> str:
        return f"{object_name(model)}.{self.spec.domain}"

    def backend(self) -> Manifest:
        """A BackendConfig. GKE serves no Service that names one which is missing."""
        client = self.spec.oauth_secret
        return {
            "metadata": self.manifests.metadata(self.name),
            "spec": {
                "iap": {"enabled": True}
                | ({"oauthclientCredentials": {"secretName": client}} if client else {}),
                "healthCheck": {
                    "type": "HTTP",
                    "port": constants.HTTP_PORT,
                    "requestPath": constants.READY_PATH,
                },
                "timeoutSec": _CONNECTION_SECONDS,
            },
        }

    def certificate(self, models: Iterable[str]) -> Manifest:
        """A ManagedCertificate."""
        return {
            "metadata": self.manifests.metadata(self.name),
            "spec": {"domains": sorted(map(self.host, models))},
        }

    def ingress(self, models: Iterable[str]) -> Manifest:
        annotations = NO_WAIT | {
            "kubernetes.io/ingress.class": "gce",
            "kubernetes.io/ingress.allow-http": "false",
            "kubernetes.io/ingress.global-static-ip-name": self.name,
        }
        spec: Manifest = {"rules": [self._rule(model) for model in sorted(models)]}
        if self.spec.tls_secret:
            spec["tls"] = [{"secretName": self.spec.tls_secret}]
        else:
            annotations["networking.gke.io/managed-certificates"] = self.name
        return {"metadata": self.manifests.metadata(self.name, annotations=annotations), "spec": spec}

    def _rule(self, model: str) -> Manifest:
        service = {
            "name": self.manifests.stack.object_name(model, role="scheduler"),
            "port": {"name": "http"},
        }
        path = {"path": "/", "pathType": "Prefix", "backend": {"service": service}}
        return {"host": self.host(model), "http": {"paths": [path]}}
