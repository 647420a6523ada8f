"""Node pools."""

from daskstack.spec.section import Section
from daskstack.spec.settings import Toleration
from daskstack.spec.values import LabelKey, LabelValue, PositiveCount, Text


class PoolSpec(Section):
    """A node pool. On `kubernetes` it exists already, and is found by its name or by `node_selector`."""

    machine: Text | None = None
    max_nodes: PositiveCount = 10
    spot: bool = False
    node_selector: dict[LabelKey, LabelValue] = {}
    tolerations: list[Toleration] = []
