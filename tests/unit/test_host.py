"""Asking Pulumi about a project's stacks, and installing programs."""

import asyncio
import os

import pytest

from daskstack.deploy.pulumi_stack import PulumiStack
from daskstack.errors import ToolError
from daskstack.host import conda
from daskstack.host.project import Project


def test_an_install_that_times_out_says_so(monkeypatch, tmp_path):
    def time_out(*arguments):
        raise asyncio.TimeoutError

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(conda, "_install", time_out)
    with pytest.raises(ToolError, match="from conda-forge: timed out"):
        conda.install_from_conda_forge("pulumi", ["pulumi"])


def test_removing_one_stack_keeps_another_whose_state_is_compressed(tmp_path, monkeypatch, pulumi_cli):
    (tmp_path / "Pulumi.yaml").write_text("name: project\nruntime: python\n")
    project = Project(tmp_path)
    PulumiStack(project, "dev").create()
    with monkeypatch.context() as patch:
        patch.setenv("PULUMI_DIY_BACKEND_GZIP", "true")
        PulumiStack(project, "prod").create()
    assert list(project.state.rglob("prod.json.gz")) and project.private_stacks() == ["dev", "prod"]
    PulumiStack(project, "dev").forget()
    assert project.private_stacks() == ["prod"]


def test_listing_private_stacks_leaves_the_users_login_alone(tmp_path, monkeypatch, pulumi_cli):
    (tmp_path / "Pulumi.yaml").write_text("name: project\nruntime: python\n")
    project, home = Project(tmp_path), tmp_path / "home"
    PulumiStack(project, "dev").create()
    home.mkdir()
    login = f'{{"current": "file://{tmp_path}/elsewhere"}}'
    (home / "credentials.json").write_text(login)
    monkeypatch.setenv("PULUMI_HOME", os.fspath(home))
    assert [project.uses_private_state(env) for env in ("dev", "prod")] == [True, False]
    assert (home / "credentials.json").read_text() == login
