"""Adds to a ModuleNotFoundError which image lacks the module, and what to do."""

import os

from daskstack.protocol.constants import IMAGE_VARIABLE, MODEL_VARIABLE

_ADVICE = "If it is your own module, name it with"


def explain(error: BaseException, group: str | None, entry: str = "connect") -> None:
    """Rewords such an error in place, so that it keeps its class, its `name` and its traceback.

    Args:
        error: any error.
        group: this worker's, or None in a scheduler.
        entry: the function through which the user came.
    """
    # A task that awaited another passes on an error that has been explained.
    if not isinstance(error, ModuleNotFoundError) or _ADVICE in str(error):
        return
    model, image = os.environ.get(MODEL_VARIABLE), os.environ.get(IMAGE_VARIABLE)
    place = (f"the group {group!r}" if group else "the scheduler") + (f" of {model!r}" if model else "")
    if image:
        lack, remedy = f"The image {image}, which runs {place}, lacks it", "Install it in that image"
    else:
        lack, remedy = f"The environment of {place} lacks it", "Add it to the model's `local.packages`"
    error.msg = f"{str(error).rstrip('.')}. {lack}. {remedy}. {_ADVICE} `{entry}(code=...)`."
    error.args = (error.msg,)


def explain_graph(error: BaseException) -> BaseException:
    """Dask reports a graph that it cannot unpickle as a RuntimeError, with the module only in its cause."""
    cause = error.__cause__
    if type(error) is not RuntimeError or not isinstance(cause, ModuleNotFoundError):
        explain(error, None)
        return error

    # A local class is pickled whole, so clients of any release can load it.
    class Both(ModuleNotFoundError, RuntimeError):
        pass

    Both.__name__ = Both.__qualname__ = ModuleNotFoundError.__name__
    Both.__module__ = ModuleNotFoundError.__module__
    explain(both := Both(str(cause), name=cause.name), None)
    return both.with_traceback(cause.__traceback__)
