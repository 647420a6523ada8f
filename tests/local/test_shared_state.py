"""State that a team shares, and commands that collide or die."""

import shutil
import subprocess
import sys

import boto3
import psutil
import pytest
from moto.server import ThreadedMotoServer

from daskstack.deploy.pulumi_stack import find_pulumi
from tests.support import tasks
from tests.support.waiting import until

STACK = {"groups": {"cpu": {}}, "models": {"example": {}}}
ACCOUNT = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


@pytest.fixture(scope="module")
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = f"127.0.0.1:{server.get_host_and_port()[1]}"
    backend = f"s3://state?endpoint={address}&disableSSL=true&s3ForcePathStyle=true"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ACCOUNT | {"AWS_REGION": "us-east-1", "PULUMI_BACKEND_URL": backend}).items():
            patch.setenv(name, value)
        yield address
    server.stop()


@pytest.fixture(scope="module")
def team(aws, module_workspace):
    """A stack whose state is in S3, under a key in KMS. The tests take it from `up` to `destroy`."""
    s3, kms = (boto3.client(service, endpoint_url=f"http://{aws}") for service in ("s3", "kms"))
    s3.create_bucket(Bucket="state")
    key = f"awskms://{kms.create_key()['KeyMetadata']['KeyId']}?region=us-east-1&endpoint=http://{aws}"
    module_workspace.variables.clear()
    module_workspace.run(find_pulumi(), "stack", "init", "dev", "--secrets-provider", key)
    module_workspace.write_stack(STACK)
    return module_workspace


def test_a_second_up_is_told_of_the_first_and_the_next_completes_a_killed_one(team):
    program = (team.root / "infra/__main__.py").read_text()
    team.write_program(f"{program}\nimport asyncio\npulumi.export('never', asyncio.Event().wait())\n")
    command = [sys.executable, "-m", "daskstack.cli", "up", "dev", "--yes"]
    with subprocess.Popen(command, cwd=team.root, stdout=subprocess.DEVNULL, start_new_session=True) as first:
        until(team.processes, "the first up to start the controller")
        second = team.cli("up", "dev", "--yes", check=False)
        everything = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        for process in set(everything) - set(team.processes()):
            process.kill()
    assert second.returncode == 1 and "Another command holds the stack's lock" in second.stderr
    team.write_program(program)
    team.pulumi("cancel", "--yes")
    team.up()
    assert tasks.status(team)["example"]["state"] == "asleep"


def test_another_checkout_connects(team, tmp_path):
    other = shutil.copytree(team.root, tmp_path / "other", ignore=shutil.ignore_patterns(".daskstack"))
    job = f"import os, daskstack\nos.chdir({str(other)!r})\n"
    job += "print(daskstack.connect('dev').submit(daskstack.current_group).result())"
    assert team.run(sys.executable, "-c", job).stdout == "cpu\n"


def test_the_state_holds_no_key_in_plain_text(team, aws):
    s3 = boto3.client("s3", endpoint_url=f"http://{aws}")
    objects = s3.list_objects_v2(Bucket="state")["Contents"]
    stored = b"".join(s3.get_object(Bucket="state", Key=one["Key"])["Body"].read() for one in objects)
    # Also as it would look in base64.
    assert b"ciphertext" in stored and b"PRIVATE KEY" not in stored and b"LS0tLS1CRUdJTiBQUklW" not in stored


def test_destroy_also_ends_what_the_killed_up_started(team):
    assert team.processes()
    team.destroy()
    assert team.processes() == []
