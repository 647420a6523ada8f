"""The private parts of joblib that its backend relies on."""

from typing import Any


def stock_backend(nesting_level: int | None = None, **options: Any) -> Any:
    from joblib._dask import DaskDistributedBackend

    return DaskDistributedBackend(**options)


def dispatch_ahead(parallel: Any) -> bool:
    """Make a `Parallel` submit one batch beyond its `pre_dispatch`. False if it has none, or cannot."""
    if not hasattr(parallel, "_lock"):
        return False
    with parallel._lock:
        if getattr(parallel, "_original_iterator", None) is None:
            return False
        parallel.dispatch_next()
        return True
