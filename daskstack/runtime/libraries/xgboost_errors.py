"""Adds the cause and the fix to xgboost's errors about workers that have gone."""

import functools
import inspect
from typing import Any

from daskstack.errors import RoutingError

# The first two are xgboost's. The last is the scheduler's, for `predict` on a matrix.
_SIGNS = ("Missing required workers", "Invalid worker address", "which is not connected")
_ADVICE = (
    "A DaskDMatrix needs the very workers that it was made on, and a group gives up those that are idle. "
    "Make and use it inside `with client.cluster.reserve(n, group=...)`, which keeps them."
)


def explaining(function: Any) -> Any:
    """`function` is for `Client.sync`, through which xgboost does all its work."""
    module = getattr(function, "__module__", None) or ""
    if not module.startswith("xgboost.") or not inspect.iscoroutinefunction(function):
        return function

    @functools.wraps(function)
    async def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return await function(*args, **kwargs)
        except (RuntimeError, ValueError, RoutingError) as error:
            if _ADVICE not in str(error) and any(sign in str(error) for sign in _SIGNS):
                error.args = (f"{str(error).rstrip('.')}. {_ADVICE}",)
            raise

    return explained
