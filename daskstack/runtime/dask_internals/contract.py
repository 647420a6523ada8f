"""The private parts of Dask that clients and tasks rely on, and the test for whether a Dask has them."""

import operator
import pkgutil
from collections.abc import Iterable

import dask

from daskstack.errors import EnvironmentMismatchError

# `module:name` is importable. `.name` is an attribute of a running client, scheduler or worker.
TASKS = (
    "dask._task_spec:Alias",
    "dask._task_spec:DataNode",
    "dask._task_spec:GraphNode",
    "dask._task_spec:NestedContainer",
    "dask._task_spec:Task.data_producer",
    "dask._task_spec:TaskRef",
    "dask._task_spec:_execute_subgraph",
)
RUNNING_TASK = ("distributed.worker:thread_state", ".state.tasks", ".state.total_resources")
CLIENT = (
    "distributed:Client._close",
    "distributed:Client._ensure_connected",
    "distributed:Client._gather",
    "distributed:Client._gather_remote",
    "distributed:Client._graph_to_futures",
    "distributed:Client._reconnect",
    "distributed:Client._send_to_scheduler",
    "distributed:Client._start",
    "._gather_keys",
    "._start_arg",
    "._timeout",
)
ON_BLOCKS = (
    "dask.delayed:Delayed._dask",
    "dask.delayed:DelayedAttr._obj",
    "dask.delayed:DelayedLeaf._obj",
    "dask.highlevelgraph:HighLevelGraph.from_collections",
    "dask.tokenize:_tokenize",
)
# Only newer Dasks have it.
GATHERING = ("dask._expr:HLGExpr.from_collection",)
# Checked once data frames are in use, since importing them is slow and needs pandas.
DATA_FRAMES = tuple(
    f"dask.dataframe.dask_expr.{part}"
    for part in (
        "_collection:FrameBase",
        "_expr:Blockwise._task",
        "_expr:DelayedsExpr",
        "_expr:Expr._layer",
        "_expr:Expr._lower",
        "_expr:Expr._simplify_up",
        "_expr:Expr.find_operations",
        "_expr:Expr.lower_once",
        "_expr:Expr.rewrite",
        "_expr:Expr.simplify_once",
        "_expr:Head",
        "_expr:Index",
        "_expr:Partitions",
        "_expr:Projection",
        "_expr:Tail",
        "_expr:_DelayedExpr",
        "_expr:plain_column_projection",
        "_groupby:_clean_by_expr",
        "_reductions:Len",
    )
)


def require(parts: Iterable[str], owner: object = None) -> None:
    if lacking := missing(parts, owner):
        raise EnvironmentMismatchError(
            f"This daskstack does not support Dask {dask.__version__}, which lacks {', '.join(lacking)}. "
            "Upgrade daskstack, or install an older Dask."
        ) from None


def missing(parts: Iterable[str], owner: object = None) -> list[str]:
    return [part for part in parts if not _has(owner, part)]


def _has(owner: object, part: str) -> bool:
    try:
        if part.startswith("."):
            operator.attrgetter(part[1:])(owner)
        else:
            pkgutil.resolve_name(part)
    except (AttributeError, ImportError):
        return False
    return True
