"""The list of commands. Each imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

import daskstack
from daskstack.cli import cost, deploy, inspect, scaffold

app = typer.Typer(
    name="daskstack",
    help="Dask on GKE from one file per environment.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for panel, commands in {
    "Deploy": (
        scaffold.init,
        deploy.validate,
        cost.cost,
        deploy.preview,
        deploy.up,
        deploy.destroy,
        deploy.shell_env,
    ),
    "Operate": (inspect.status, inspect.outputs, inspect.scale),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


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
