"""Record the fixtures anew, by deploying the example stacks. `make record-upgrade` runs it in a bed."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from tests.support.gcp_provider import google_on
from tests.support.workspace import Workspace
from tests.testbed import Testbed
from tests.upgrade import api, recorded

ROOT = Path(__file__).parents[2]


def record_api():
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(api.current().items()))
    recorded.API.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_project():
    shutil.rmtree(recorded.PROJECT, ignore_errors=True)
    for folder in ("infra", "stacks"):
        private = shutil.ignore_patterns("Pulumi.*.yaml", "__pycache__")
        shutil.copytree(ROOT / folder, recorded.PROJECT / folder, ignore=private)
    shutil.copy(ROOT / "Pulumi.yaml", recorded.PROJECT)


def record_stacks(bed, folder):
    # The developer's own login and settings must play no part.
    for name in [name for name in os.environ if name.startswith(("PULUMI_", "GOOGLE_"))]:
        del os.environ[name]
    with google_on(bed, folder) as (google, variables):
        os.environ |= variables | {
            "PULUMI_HOME": str(folder / "home"),
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
            "KUBECONFIG": str(bed.kubeconfig),
        }
        for env in recorded.ENVIRONMENTS:
            print(f"Deploying {env} ...", flush=True)
            with Workspace(folder / env, env) as workspace:
                recorded.lay_out(workspace, controller={"image": bed.image})
                workspace.up()
                recorded.save(workspace, recorded.places_in(bed, google.hardware))


if __name__ == "__main__":
    bed = Testbed.attach()
    record_project()
    record_api()
    with tempfile.TemporaryDirectory() as folder:
        record_stacks(bed, Path(folder).resolve())
