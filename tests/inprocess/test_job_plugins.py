"""A job's plugins and uploads end with it, their failures reach it, and those for nannies are refused."""

import importlib
import logging
import pickle
import zipfile

import pytest
from distributed import (
    Client,
    Environ,
    NannyPlugin,
    SchedulerPlugin,
    UploadDirectory,
    WorkerPlugin,
    fire_and_forget,
    get_worker,
)
from distributed.diagnostics.plugin import InstallPlugin

import daskstack
from tests.inprocess.model import CPU
from tests.support.tasks import scale_and_wait
from tests.support.waiting import until

EVENTS = []


class Setting(WorkerPlugin):
    name = "setting"

    def __init__(self, value, idempotent=False):
        self.value, self.idempotent = value, idempotent

    def setup(self, worker):
        worker.setting = self.value

    def teardown(self, worker):
        worker.setting = None


class Watcher(SchedulerPlugin):
    def close(self):
        EVENTS.append("closed")


class Broken(WorkerPlugin):
    name = "broken"

    def setup(self, worker):
        raise ValueError("no licence")


class Unloadable(Broken):
    def __reduce__(self):
        return importlib.import_module, ("only_on_the_laptop",)


class Indirect(SchedulerPlugin):
    async def start(self, scheduler):
        await scheduler.register_worker_plugin(None, pickle.dumps(Setting(1)), "half", idempotent=False)
        await scheduler.register_nanny_plugin(None, pickle.dumps(NannyPlugin()), "rest", idempotent=False)


def install():
    EVENTS.append("installed")


def setting(*gates):
    for gate in gates:
        gate.wait()
    return getattr(get_worker(), "setting", None)


def note_setting(_):
    EVENTS.append(setting())


def version():
    return importlib.import_module("uploaded").VERSION


@pytest.fixture
def model(start):
    EVENTS.clear()
    return start(cpu=CPU | {"max": 1})


def plugins(model):
    scheduler = model.scheduler
    return model.do(lambda: [*scheduler.plugins, *scheduler.worker_plugins, *scheduler.nanny_plugins])


def later_job(model, task):
    with model.connect() as client:
        return client.submit(task, pure=False).result()


def test_a_jobs_plugins_end_with_it_while_another_job_stays(model):
    model.connect()
    before, handlers = plugins(model), list(logging.root.handlers)
    with model.connect() as client:
        client.register_plugin(Setting(1))
        client.register_plugin(Watcher())
        client.register_plugin(InstallPlugin(install, restart_workers=False))
        client.register_worker_callbacks(install)
        client.forward_logging()
        assert client.submit(setting).result() == 1 and logging.root.handlers != handlers
    assert later_job(model, setting) is None
    assert plugins(model) == before and logging.root.handlers == handlers and EVENTS[-1] == "closed"


@pytest.mark.parametrize(("value", "idempotent"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_plugin_stays_for_another_job_that_registered_its_name(model, value, idempotent, leaver):
    clients = [model.connect(), model.connect()]
    scale_and_wait(clients[0], 1)
    clients[0].register_plugin(Setting(1))
    clients[1].register_plugin(Setting(value, idempotent))
    clients.pop(leaver).close()
    assert later_job(model, setting) == (1 if leaver or idempotent else value)
    clients.pop().close()
    assert later_job(model, setting) is None


def test_unregistering_leaves_another_jobs_plugin_in_place(model):
    first, second = model.connect(), model.connect()
    for client in (first, second):
        client.register_plugin(Setting(1))
    second.unregister_worker_plugin("setting")
    assert later_job(model, setting) == 1
    first.unregister_worker_plugin("setting")
    assert later_job(model, setting) is None


def test_plugins_last_until_the_tasks_that_a_job_left_behind_are_done(model):
    with model.connect() as client:
        client.register_plugin(Setting(1))
        fire_and_forget(client.submit(note_setting, client.submit(setting, gate := model.gate())))
        until(model.executing, "the first task")
    model.connect()
    gate.set()
    until(lambda: EVENTS and "setting" not in plugins(model), "the teardown")
    assert EVENTS == [1]


def test_a_plugin_of_an_older_client_lasts_while_any_job_that_may_own_it_does(model):
    bystander = model.connect()
    with Client(model.scheduler.address, security=model.scheduler.security) as older:
        older.register_plugin(Setting(1))
    assert later_job(model, setting) == 1
    bystander.close()
    assert later_job(model, setting) is None


def test_the_plugins_of_dask_and_daskstack_outlast_every_job(model):
    shuffle = model.scheduler.worker_plugins["shuffle"]
    with model.connect() as client:
        client.register_plugin(Setting(1), name="shuffle")
        with pytest.raises(daskstack.DaskStackError, match="daskstack's own"):
            client.unregister_scheduler_plugin("daskstack")
    model.connect()
    assert model.scheduler.worker_plugins["shuffle"] == shuffle and "daskstack" in plugins(model)


@pytest.mark.parametrize("suffix", [".py", ".zip"])
def test_an_upload_ends_with_its_job_and_gives_way_to_another_jobs(model, tmp_path, suffix):
    clients, file = [model.connect(), model.connect()], tmp_path / f"uploaded{suffix}"
    scale_and_wait(clients[0], 1)
    for number, client in enumerate(clients):
        file.write_text(f"VERSION = {number}")
        if suffix == ".zip":
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("uploaded/__init__.py", f"VERSION = {number}")
        client.upload_file(str(file))
    assert later_job(model, version) == 1
    clients[1].close()
    assert later_job(model, version) == 0
    clients[0].close()
    with pytest.raises(ModuleNotFoundError, match="uploaded"):
        later_job(model, version)


def test_an_upload_that_cannot_be_imported_leaves_nothing(model, tmp_path):
    client, before = model.connect(), plugins(model)
    (file := tmp_path / "uploaded.py").write_text("import absent_library")
    with pytest.raises(ModuleNotFoundError, match="absent_library.*the scheduler"):
        client.upload_file(str(file))
    assert client.submit(abs, -1).result() == 1 and plugins(model) == before


@pytest.mark.parametrize(("plugin", "error"), [(Broken, "no licence"), (Unloadable, "only_on_the_laptop")])
def test_a_plugin_that_fails_on_a_later_worker_fails_only_its_jobs_tasks(model, caplog, plugin, error):
    client, other = model.connect(), model.connect()
    client.register_plugin(plugin())
    with pytest.raises(daskstack.WorkerStartError, match=f"plugin 'broken' failed.*{error}"):
        client.submit(abs, -1).result()
    assert len([one for one in caplog.records if one.name == "daskstack" and error in one.message]) == 1
    assert other.submit(abs, -2).result() == 2
    client.register_plugin(Setting(3), name="broken")
    assert client.submit(setting).result() == 3


def test_a_plugin_that_fails_at_once_is_not_left_registered(model):
    scale_and_wait(client := model.connect(), 1)
    client.submit(abs, -1).result()
    with pytest.raises(ValueError, match="no licence"):
        client.register_plugin(Broken())
    assert "broken" not in plugins(model) and client.submit(abs, -2).result() == 2


def test_plugins_for_nannies_are_refused_with_the_way_that_works(model, tmp_path):
    client, before = model.connect(), plugins(model)
    for plugin, way in [
        (UploadDirectory(str(tmp_path)), r"connect\(code=...\)"),
        (Environ({"A": "1"}), "`env:` in the stack file"),
        (InstallPlugin(install, restart_workers=True), "without `restart_workers`"),
        (NannyPlugin(), "Make it a WorkerPlugin"),
        (Indirect(), "Make it a WorkerPlugin"),
    ]:
        with pytest.raises(daskstack.DaskStackError, match=way):
            client.register_plugin(plugin)
    assert plugins(model) == before and EVENTS == []
