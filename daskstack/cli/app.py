"""The list of commands. Each imports what it needs when it runs, so that `--help` is quick."""

from collections.abc import Callable
from typing import Annotated

import typer

import daskstack
from daskstack.cli import (
    check,
    cost,
    dashboard,
    destroy,
    importing,
    init,
    job,
    jobs,
    logs,
    outputs,
    preview,
    render,
    restart,
    run,
    scale,
    schema,
    shell_env,
    status,
    up,
    usage,
    validate,
)

app = typer.Typer(
    name="daskstack",
    help="Dask on GKE from one file per environment.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Write": (
        init.init,
        importing.import_stack,
        schema.schema,
        validate.validate,
        render.render,
        cost.cost,
    ),
    "Deploy": (preview.preview, up.up, destroy.destroy, shell_env.shell_env),
    "Operate": (
        status.status,
        logs.logs,
        dashboard.dashboard,
        scale.scale,
        restart.restart,
        check.check,
        outputs.outputs,
    ),
    "Jobs": (run.run, jobs.jobs, usage.usage),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(
            name="import" if command is importing.import_stack else None,
            rich_help_panel=panel,
            cls=run.Command if command is run.run else None,
            context_settings=run.SETTINGS if command is run.run else None,
        )(command)
app.add_typer(job.app, name="job", rich_help_panel="Jobs")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"daskstack {daskstack.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass
