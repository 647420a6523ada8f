"""The local runner and its keepers, with real processes and a launcher that joins no model."""

import asyncio
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

import daskstack
from daskstack.controller.jobs.files import SHELF
from daskstack.controller.jobs.runner import RefusedError
from daskstack.controller.local.file_store import FileStore
from daskstack.controller.local.job_runner import LocalRunner
from daskstack.controller.local.platform import LocalPlatform
from daskstack.host.processes import Process
from daskstack.host.stack_folder import Recipe, StackFolder
from daskstack.programs.job_keeper import memory_limit
from daskstack.protocol.constants import CODE_VARIABLE
from daskstack.protocol.job_records import JobSpec
from daskstack.protocol.job_requests import LocalSetting
from daskstack.protocol.quantities import parse_memory
from daskstack.protocol.units import Declaration
from daskstack.runtime.jobs.options import DEFAULT_MEMORY
from tests.support.waiting import has_ended, until
from tests.unit.fake_jobs import spec_of

PROGRAMS = f"""
import os, sys
if sys.argv[1] == "job":
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
sys.path.insert(0, {str(Path(daskstack.__file__).parents[1])!r})
from daskstack.controller.local import job_attempt
from daskstack.programs import job_keeper
job_attempt.GRACE_SECONDS = 0.1
job_keeper.main(*sys.argv[2:])
"""
TALKATIVE = """
import os, sys
print(os.getcwd(), len(os.environ["TOKEN"]), *range(30000), sep="\\n", end="")
sys.exit(5)
"""
STUBBORN = """
import os, signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "600"], start_new_session=alone) for alone in (False, True)]
print(os.getpid(), *(child.pid for child in children), flush=True)
signal.pause()
"""


class Machine:
    def __init__(self, root):
        self.folder, self.store = StackFolder(root), FileStore(root / "store")
        self.folder.units.mkdir()
        (root / "programs.py").write_text(PROGRAMS)
        declaration, variables = (
            Declaration.of_scheduler("model").to_json(),
            {CODE_VARIABLE: str(root / "programs.py")},
        )
        recipe = Recipe(declaration, [sys.executable], variables, "/", 2**30, "1")
        (self.folder.units / "scheduler.json").write_text(recipe.to_json())
        self.restart_controller()

    def restart_controller(self):
        platform = LocalPlatform(self.folder)
        self.runner = LocalRunner(self.folder, platform, self.store)
        asyncio.run(platform.start())
        asyncio.run(self.runner.start())

    def launch(self, script, folder=None, **keys):
        asyncio.run(self.store.write(SHELF, "script", script.encode()))
        setting = LocalSetting(
            folder or str(self.folder.root), {"PATH": os.environ["PATH"], "TOKEN": "hunter2"}
        )
        asyncio.run(self.runner.launch("a", spec_of(**keys), ["script"], setting))

    def record(self):
        return self.runner.observe(self.runner.describe("a"), time.time())

    def result(self):
        return until(lambda: (record := self.record()).is_finished and record, "the job to end")

    def log(self, after=0):
        async def read(attempt):
            batches = self.runner.log("a", attempt, after, follow=False)
            return [line async for batch in batches for line in batch.lines]

        return [line for attempt in self.record().attempts for line in asyncio.run(read(attempt))]

    def family(self):
        return [psutil.Process(int(pid)) for pid in until(self.log, "the script to start")[0].text.split()]


@pytest.fixture
def machine(tmp_path):
    yield (machine := Machine(tmp_path))
    for process in Process.find_all(machine.folder.run):
        process.kill()


def test_a_job_ends_without_its_controller_and_no_file_holds_the_callers_variables(machine, tmp_path):
    machine.launch(TALKATIVE)
    machine.restart_controller()
    record, log = machine.result(), machine.log()
    assert (record.state, record.exit_status, record.reason) == ("failed", 5, "")
    assert [line.text for line in log] == [str(tmp_path), "7", *map(str, range(30000))]
    assert all(machine.log(log[place].stamp) == log[place + 1 :] for place in (0, 20000, 30001))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    asyncio.run(machine.runner.discard(record))
    assert not (
        machine.runner.jobs() or list(tmp_path.glob("logs/scheduler/*")) or list(tmp_path.glob("run/*"))
    )


def test_a_cancel_kills_what_ignores_sigterm_with_all_its_children_and_retries_nothing(machine):
    machine.launch(STUBBORN, retries=3)
    family = machine.family()
    asyncio.run(machine.runner.stop("a"))
    record = machine.result()
    assert (record.state, record.exit_status, len(record.attempts)) == ("cancelled", 137, 1)
    until(lambda: all(map(has_ended, family)), "its processes to end")


def test_memory_is_limited_for_the_script_and_its_children_together(machine):
    script = "import os, signal; os.fork(); held = b'x' * 60 * 2**20; signal.pause()"
    machine.launch(script, memory=100 * 2**20)
    assert machine.result().reason == "it ran out of memory at 100Mi. Give it more with --memory."


def test_the_default_memory_limits_no_local_script():
    assert memory_limit(JobSpec("model", "job.py", memory=parse_memory(DEFAULT_MEMORY))) > 2**50


def test_a_job_whose_keeper_was_killed_fails_and_is_ended(machine):
    machine.launch("import os, signal; print(os.getpid(), os.getppid(), flush=True); signal.pause()")
    script, keeper = machine.family()
    keeper.kill()
    assert "as when the machine restarts" in machine.result().reason
    asyncio.run(machine.runner.release("a"))
    until(lambda: has_ended(script), "the script to end")


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"gpus": 1}, "none of its groups has any"), ({"folder": "/nowhere"}, "cannot start in /nowhere")],
)
def test_a_job_that_cannot_run_is_refused_and_leaves_nothing(machine, keys, words):
    with pytest.raises(RefusedError, match=words):
        machine.launch("pass", **keys)
    assert not (machine.runner.jobs() or list(machine.folder.run.glob("*")))
