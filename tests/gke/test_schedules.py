"""What the components ask of Kubernetes for schedules."""

import base64
from pathlib import Path

import pulumi
import pytest

from daskstack.components import DaskStack, ModelCluster, ScheduledJob
from daskstack.errors import SpecError
from daskstack.plan.kubernetes.objects import render
from daskstack.plan.schedule_files import read_files
from tests.gke.stacks import plan_of, stack
from tests.support.gcp_recording import Recording, record
from tests.unit.stack_files import in_empty_folder  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:gcp.*has been deprecated:DeprecationWarning")

NIGHTLY = {"model": "model", "cron": "@daily", "script": "report.py"}


def test_schedules_are_deployed_as_rendered_and_share_their_files():
    Path("report.py").write_text("import helpers")
    Path("helpers.py").touch()
    file = stack(schedules={"one": NIGHTLY, "two": NIGHTLY | {"args": ["--full"]}})

    def program():
        made = DaskStack("prod", file)
        settings = {
            "image": pulumi.Output.from_input("built:2"),
            "env": {"KEY": pulumi.Output.secret("hush")},
        }
        ModelCluster("later", settings, stack=made)
        ScheduledJob("three", NIGHTLY | {"model": "later", "script": Path("report.py")}, stack=made)
        with pytest.raises(SpecError, match="args.0: an argument cannot be a Pulumi output"):
            ScheduledJob("four", NIGHTLY | {"args": [settings["image"]]}, stack=made)

    recording = record(program)
    asked = {name: inputs for token, name, inputs, _ in recording.asked if token.startswith("kubernetes:")}
    plan = plan_of(file)
    rendered = render(plan, read_files(Path.cwd(), plan.spec.schedules, is_local=False))
    assert [asked["prod-one-cron"], asked["prod-two-cron"]] == rendered[-2:]
    assert {name for name in asked if "-cron-" in name} == {
        "prod-one-cron-script-0",
        "prod-one-cron-modules-0",
    }
    assert base64.b64decode(asked["prod-one-cron-script-0"]["binaryData"]["content"]) == b"import helpers"
    assert "built:2" in str(asked["prod-three-cron"]) and "hush" not in str(asked["prod-three-cron"])
    assert "prod-later-scheduler-env" in str(asked["prod-three-cron"])


def test_a_missing_script_is_refused_before_anything_is_made():
    recording = Recording()
    with pytest.raises(SpecError, match="schedules.one.script: there is no report.py"):
        record(lambda: DaskStack("prod", stack(schedules={"one": NIGHTLY})), recording=recording)
    assert [token for token, *_ in recording.asked if not token.startswith("pulumi:")] == []
