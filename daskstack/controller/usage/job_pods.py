"""The lives of jobs' own pods and processes, from the attempts in their records. Pure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

from daskstack.controller.usage.lives import JOB_PODS, Life, Span, size_of
from daskstack.protocol.identity import Identity
from daskstack.protocol.job_records import JobRecord, JobSpec
from daskstack.protocol.units import Declaration, UnitKind, how_many_fit
from daskstack.protocol.usage import Size


class JobPods:
    def __init__(self, declared: Callable[[str], Sequence[Declaration]]) -> None:
        """`declared` gives a model's units."""
        self._declared = declared
        # The jobs that had finished by the last call, and so need no more counting.
        self._finished: set[str] = set()

    def take(self, records: Iterable[JobRecord]) -> list[Life]:
        own = [one for one in records if one.kind == "run"]
        lives = [life for one in own if one.id not in self._finished for life in self._lives(one)]
        self._finished = {one.id for one in own if one.is_finished}
        return lives

    def _lives(self, record: JobRecord) -> Iterator[Life]:
        spec = record.spec
        who = Identity(record.id, spec.user, spec.name or PurePath(spec.script).name).tidied()
        size, price = Size(JOB_PODS, gpus=spec.gpus), pod_price(spec, self._declared(spec.model))
        for number, attempt in enumerate(record.attempts):
            if attempt.started is not None:
                span = Span(attempt.started, attempt.ended or record.ended)
                yield Life(f"{record.id}/{number}", spec.model, size, span, price, job=who)


def pod_price(spec: JobSpec, units: Sequence[Declaration]) -> float | None:
    """Its share of a node of the scheduler's pool, or of that of the unit with the fewest GPUs that do."""
    hosts = (one for one in units if spec.gpus or one.kind is UnitKind.SCHEDULER)
    fitting = (one for one in hosts if size_of(one).gpus >= spec.gpus)
    host = min(fitting, key=lambda one: (size_of(one).gpus, one.kind is UnitKind.WORKER), default=None)
    if host is None or host.price is None or not host.price.room:
        return None
    requests = {"cpu": spec.cores, "memory": spec.memory, "gpus": spec.gpus}
    per_node = how_many_fit({name: amount for name, amount in requests.items() if amount}, host.price.room)
    return host.price.node_usd / max(per_node, 1)
