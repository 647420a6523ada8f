"""What a deployer's machine needs. The check reads files and variables, and asks no server."""

import os
import shutil
from pathlib import Path

from daskstack.errors import ToolError

AUTH_PLUGIN = "gke-gcloud-auth-plugin"
# Of the `gcp` provider, in a Pulumi stack's configuration.
CREDENTIAL_SETTINGS = ("credentials", "accessToken", "externalCredentials")

_PROVIDER_VARIABLES = (
    "GOOGLE_OAUTH_ACCESS_TOKEN",
    "GOOGLE_CREDENTIALS",
    "GOOGLE_CLOUD_KEYFILE_JSON",
    "GCLOUD_KEYFILE_JSON",
    "GCE_METADATA_HOST",
)
_ON_GOOGLE_VARIABLES = ("CLOUD_SHELL", "CLOUD_RUN_JOB", "K_SERVICE")
_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_DEFAULT_FILE = ".config/gcloud/application_default_credentials.json"
_PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")


def require_tools(*, has_credentials: bool = False) -> None:
    """`has_credentials` says that Pulumi's provider was given some of its own."""
    faults = [] if has_credentials else _credential_faults()
    if not shutil.which(AUTH_PLUGIN):
        faults.append(
            f"{AUTH_PLUGIN} is not on PATH, and the cluster cannot be reached without it. "
            f"Run `gcloud components install {AUTH_PLUGIN}`, or install google-cloud-cli-{AUTH_PLUGIN}."
        )
    if faults:
        raise ToolError("\n".join(faults))


def _credential_faults() -> list[str]:
    if any(map(os.environ.get, _PROVIDER_VARIABLES)):
        return []
    if named := os.environ.get(_FILE_VARIABLE):
        # Not shown, since people put the key itself there by mistake.
        is_file = os.path.isfile(named)  # noqa: PTH113 (Path raises on so long a name)
        return (
            []
            if is_file
            else [f"{_FILE_VARIABLE} does not name a file. Give the file's full path, or unset it."]
        )
    if (Path.home() / _DEFAULT_FILE).is_file() or _runs_on_google():
        return []
    return [
        "No Google Cloud credentials were found. Run `gcloud auth application-default login`, "
        f"or in CI set {_FILE_VARIABLE}."
    ]


def _runs_on_google() -> bool:
    """There the machine's own account serves, unless NO_GCE_CHECK rules it out."""
    if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
        return False
    try:
        return any(map(os.environ.get, _ON_GOOGLE_VARIABLES)) or _PRODUCT_NAME.read_text().startswith(
            "Google"
        )
    except OSError:
        return False
