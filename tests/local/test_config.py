"""Variables from `pulumi config`."""

import os

SECRET = "hunter2-of-the-test"
FILE = {
    "env": {"REGION": {"config": "region"}},
    "groups": {"cpu": {"env": {"TOKEN": {"config": "hub:token"}}}},
    "models": {"m": {}},
}


def test_values_and_secrets_reach_workers_and_no_output(workspace):
    workspace.write_stack(FILE)
    refused = workspace.cli("up", "dev", "--yes", check=False)
    told = refused.stdout + refused.stderr
    assert refused.returncode and "Traceback" not in told
    assert "env.REGION" in told and "pulumi config set hub:token --stack dev" in told
    assert not workspace.processes()

    workspace.pulumi("config", "set", "region", "north")
    workspace.pulumi("config", "set", "--secret", "hub:token", SECRET)
    result = workspace.up()
    with workspace.connect("m") as client:
        assert client.gather(client.map(os.getenv, ["REGION", "TOKEN"])) == ["north", SECRET]
    assert SECRET not in result.stdout + result.stderr + str(workspace.resources())
    assert workspace.changes() == []
