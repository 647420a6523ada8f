"""What GKE adds to the objects that a stack has on any cluster."""

import json
from typing import Any

from daskstack.plan.units import StackPlan, UnitPlan
from daskstack.protocol.constants import ROLE_LABEL, STACK_LABEL

PROMETHEUS_NAMESPACE = "gmp-system"
LOAD_BALANCER_RANGES = ("35.191.0.0/16", "130.211.0.0/22")


def behind_load_balancer(stack: StackPlan) -> dict[str, str]:
    """The annotations of a Service that the dashboards' Ingress leads to."""
    return {
        "cloud.google.com/neg": json.dumps({"ingress": True}),
        "cloud.google.com/backend-config": json.dumps({"default": stack.object_name(role="dashboards")}),
    }


def acting_as(google_account: str | None) -> dict[str, str] | None:
    """The annotations of a model's ServiceAccount."""
    return {"iam.gke.io/gcp-service-account": google_account} if google_account else None


def monitoring_spec(controller: UnitPlan) -> dict[str, Any]:
    """Of a PodMonitoring, for Google's managed Prometheus."""
    return {
        "selector": {"matchLabels": {key: controller.labels[key] for key in (STACK_LABEL, ROLE_LABEL)}},
        "endpoints": [{"port": "metrics", "path": "/metrics", "interval": "30s"}],
    }
