"""The plugins that a stack refuses, each with the way that works."""

from distributed.diagnostics.plugin import Environ, InstallPlugin, UploadDirectory

from daskstack.errors import DaskStackError

_CODE = "Ship your modules with `connect(code=...)`, or one file or archive with `client.upload_file`."
_PACKAGES = "Use `PipInstall(packages)` without `restart_workers`, or install the packages in the image."
_VARIABLES = "Set variables under `env:` in the stack file."


def check_scheduler_plugin(plugin: object) -> None:
    """These register a nanny plugin, but only after they have changed the scheduler."""
    if isinstance(plugin, UploadDirectory):
        raise _refusal("UploadDirectory", _CODE)
    if isinstance(plugin, InstallPlugin) and plugin.restart_workers:
        raise _refusal(f"{type(plugin).__name__}(restart_workers=True)", _PACKAGES)


def nanny_refusal(name: str, plugin: object) -> DaskStackError:
    if isinstance(plugin, Environ):
        return _refusal("Environ", _VARIABLES)
    if isinstance(plugin, UploadDirectory):
        return _refusal("UploadDirectory", _CODE)
    return _refusal(f"The plugin {name!r}", f"Make it a WorkerPlugin. {_CODE} {_VARIABLES}")


def _refusal(what: str, remedy: str) -> DaskStackError:
    return DaskStackError(
        f"{what} needs nannies, which a stack's workers either lack or share with other jobs. {remedy}"
    )
