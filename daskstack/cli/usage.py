"""`daskstack usage`: what each model, job or user has used, and what that cost."""

import asyncio
import contextlib
from enum import Enum
from typing import Annotated

import typer

from daskstack.cli import usage_view
from daskstack.cli.terminal import Env, Json, StackName, print_json, read_flag
from daskstack.errors import DaskStackError, printable
from daskstack.protocol.client_controller import Refusal
from daskstack.protocol.messages import WITH_JOBS
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.quantities import parse_seconds
from daskstack.protocol.usage import DAY
from daskstack.protocol.usage_report import KEPT_DAYS, GetUsage, UsageReport
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.discovery import choose_stack, find_stacks

_ANSWER_SECONDS = 30


class By(Enum):
    MODEL = "model"
    JOB = "job"
    USER = "user"


def usage(
    env: Env,
    since: Annotated[
        str, typer.Option(metavar="DURATION", help=f"How far back, such as 12h. {KEPT_DAYS} days are kept.")
    ] = "7d",
    by: Annotated[By, typer.Option(help="What each row is.")] = By.MODEL,
    everything: Annotated[bool, typer.Option("--all", "-a", help="List every row of a long table.")] = False,
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Show worker-hours, GPU-hours, dollars and peak memory, and advise on sizes. Wakes no model."""
    seconds = read_flag("--since", parse_seconds, since)
    found = choose_stack(find_stacks(env), None, stack)
    report = asyncio.run(_ask(found, GetUsage(min(seconds, KEPT_DAYS * DAY), by.value)))
    if as_json:
        print_json(usage_view.document(report, found.env, by.value))
    else:
        print(usage_view.render(report, found.env, by.value, everything=everything))


async def _ask(found: Outputs, request: GetUsage) -> UsageReport:
    async with contextlib.aclosing(ControllerClient(found)) as controller:
        answer = await controller.request(request, UsageReport, _ANSWER_SECONDS)
    if not isinstance(answer, Refusal):
        return answer
    if answer.version < WITH_JOBS:
        raise DaskStackError(
            f"The stack {found.env!r} was deployed by an earlier daskstack, which keeps no usage. "
            f"Run `daskstack up {found.env}`."
        )
    raise DaskStackError(f"The controller of {found.env!r} refused: {printable(answer.error)}")
