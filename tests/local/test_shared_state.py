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


@pytest.fixture
def aws(monkeypatch):
    for name, value in (ACCOUNT | {"AWS_REGION": "us-east-1"}).items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


def test_one_checkout_deploys_and_another_connects_through_s3_and_kms(aws, workspace, tmp_path):
    s3, kms = (boto3.client(service, endpoint_url=f"http://{aws}") for service in ("s3", "kms"))
    s3.create_bucket(Bucket="state")
    key = f"awskms://{kms.create_key()['KeyMetadata']['KeyId']}?region=us-east-1&endpoint=http://{aws}"
    workspace.variables["PULUMI_BACKEND_URL"] = (
        f"s3://state?endpoint={aws}&disableSSL=true&s3ForcePathStyle=true"
    )
    workspace.run(find_pulumi(), "stack", "init", "dev", "--secrets-provider", key)
    workspace.up(STACK)
    try:
        other = shutil.copytree(
            workspace.root, tmp_path / "other", ignore=shutil.ignore_patterns(".daskstack")
        )
        job = f"import os, daskstack\nos.chdir({str(other)!r})\n"
        job += "print(daskstack.connect('dev').submit(abs, -7).result())"
        assert workspace.run(sys.executable, "-c", job).stdout == "7\n"
        objects = s3.list_objects_v2(Bucket="state")["Contents"]
        stored = b"".join(s3.get_object(Bucket="state", Key=one["Key"])["Body"].read() for one in objects)
        # Also as it would look in base64.
        assert (
            b"ciphertext" in stored and b"PRIVATE KEY" not in stored and b"LS0tLS1CRUdJTiBQUklW" not in stored
        )
    finally:
        workspace.destroy()
    assert workspace.processes() == []


def test_a_second_up_is_told_of_the_first_and_the_next_completes_a_killed_one(workspace):
    workspace.write_stack(STACK)
    program = (workspace.root / "infra/__main__.py").read_text()
    workspace.write_program(f"{program}\nimport asyncio\npulumi.export('never', asyncio.Event().wait())\n")
    command = [sys.executable, "-m", "daskstack.cli", "up", "dev", "--yes"]
    with subprocess.Popen(
        command, cwd=workspace.root, stdout=subprocess.DEVNULL, start_new_session=True
    ) as first:
        until(workspace.processes, "the first up to start the controller")
        second = workspace.cli("up", "dev", "--yes", check=False)
        everything = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        for process in set(everything) - set(workspace.processes()):
            process.kill()
    assert second.returncode == 1 and "Another command holds the stack's lock" in second.stderr
    workspace.write_program(program)
    workspace.pulumi("cancel", "--yes")
    workspace.up()
    with workspace.connect() as client:
        assert client.submit(tasks.group).result() == "cpu"
    workspace.destroy()
    assert workspace.processes() == []
