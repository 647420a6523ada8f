"""`daskstack preview`."""

from daskstack.cli.terminal import Env, Json, Refresh, progress
from daskstack.host.project import Project


def preview(env: Env, as_json: Json = False, refresh: Refresh = False) -> None:
    """Show what `up` would change."""
    from daskstack.deploy.updates import Update

    Update(Project.find(), env).preview(progress.print, as_json=as_json, refresh=refresh)
