"""joblib's backend for a stack. Pickles name this module and `nested_calls`.

joblib's own `dask` backend sizes itself by the workers that are up, runs in the caller if they have one
thread, and never hears of a task that the scheduler has failed.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, get_client, rejoin, secede
from joblib import parallel_backend
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase

from daskstack.marks import Mark
from daskstack.protocol.reservations import RESERVATION
from daskstack.runtime.block_workers import block_mark
from daskstack.runtime.dask_internals.running_task import running_task
from daskstack.runtime.libraries.joblib_batches import Batches, Outcome, SharedArguments


@dataclass(frozen=True)
class Settings:
    """What a call hands down to the calls that are nested in it."""

    # By group, at its `max`.
    threads: dict[str, int]
    default_group: str
    # Those of `Client.submit`.
    options: dict[str, Any] = field(default_factory=dict)
    mark: Mark | None = None


def backend_for(
    client: Client,
    scatter: Sequence[Any] | None = None,
    nesting_level: int | None = None,
    scheduler_host: object = None,
    loop: object = None,
    wait_for_workers_timeout: object = None,
    **options: Any,
) -> "Backend":
    """Takes what joblib's own backend does. How long workers may take is the group's `start_timeout`."""
    if not isinstance(scatter, list | tuple | None):
        raise TypeError(f"scatter must be a list or a tuple, not {type(scatter).__name__}.")
    groups = client.cluster.worker_info  # type: ignore[union-attr]
    threads = {name: group["max"] * group["threads"] for name, group in groups.items()}
    default = next((name for name, group in groups.items() if group["default"]), "")
    return Backend(Settings(threads, default, options), client, SharedArguments(scatter or ()), nesting_level)


def nested_calls(handed_down: dict[str, Any], mark: Mark | None) -> Any:
    """The context in which a worker runs a batch. Calls in it spread only if their `n_jobs` asks for that."""
    settings = Settings(handed_down["threads"], handed_down["default_group"], handed_down["options"], mark)
    is_reserved = (task := running_task()) is not None and RESERVATION in task.annotations
    if is_reserved or settings.options.get("resources") or (mark and mark.resources):
        # Tasks from here could starve: this one keeps its resources, and they would have no reservation.
        return parallel_backend("threading", n_jobs=1)
    return parallel_backend(Backend(settings, None, SharedArguments(), 1), n_jobs=1)


class Backend(ParallelBackendBase):  # type: ignore[misc]
    """What `parallel_config` holds. Each `Parallel` gets a `_CallBackend`, since several may run at once."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self, settings: Settings, client: Client | None, shared: SharedArguments, nesting_level: int | None
    ) -> None:
        """Without `client`, it is that of nested calls."""
        super().__init__(nesting_level=nesting_level)
        self._settings, self._client, self._shared = settings, client, shared

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """With 1, joblib would run the calls in this process."""
        if self._client is None and n_jobs in (None, 1):
            return 1
        mark, threads = self._mark(), self._settings.threads
        groups = (mark and mark.groups) or [self._settings.default_group]
        return max(sum(threads.get(name, 0) for name in groups), 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **ignored: Any) -> int:
        raise FallbackToBackend(_CallBackend(self._settings, self._client, self._shared, self.nesting_level))

    def _mark(self) -> Mark | None:
        return block_mark() or self._settings.mark


class _CallBackend(AutoBatchingMixin, Backend):  # type: ignore[misc]
    _batches: Batches

    def __init__(self, *arguments: Any) -> None:
        Backend.__init__(self, *arguments)
        self.reset_batch_stats()

    def configure(self, n_jobs: int = 1, parallel: Any = None, **ignored: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        # Another `pre_dispatch` is the user's limit.
        may_run_ahead = str(self.parallel.pre_dispatch).replace(" ", "") == "2*n_jobs"
        self._batches = Batches(
            self._client or get_client(),
            self._mark(),
            self._settings.options,
            vars(self._settings),
            self._shared,
            self.parallel if may_run_ahead else None,
        )

    def submit(self, func: Any, callback: Callable[[Outcome], None]) -> None:
        self._batches.submit(func.items, callback)

    # Its name before joblib 1.5.
    apply_async = submit

    def retrieve_result_callback(self, out: Outcome) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def batch_completed(self, batch_size: int, duration: float) -> None:
        """joblib's own time includes the wait for a worker."""
        super().batch_completed(batch_size, self._batches.latest_seconds)

    def get_nested_backend(self) -> tuple[None, None]:
        return None, None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._batches.close()

    def stop_call(self) -> None:
        self._batches.close()

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """A task that waits for others gives up its thread, which they may need."""
        if is_task := running_task() is not None:
            secede()
        yield
        if is_task:
            rejoin()
