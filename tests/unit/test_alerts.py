"""The metrics that alerts rest on, and the rules, which Prometheus' own `promtool` checks and runs."""

import asyncio
import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from daskstack.components import pki
from daskstack.controller import metrics
from daskstack.controller.incidents import Incidents
from daskstack.controller.local.file_store import FileStore
from daskstack.protocol.job_records import JobRecord, JobSpec
from daskstack.protocol.reports import GroupReport, GroupStatus, ModelStatus, SchedulerReport
from daskstack.protocol.units import OUT_OF_MEMORY, Declaration, Instance, Shape, Trouble, Unit
from tests.testbed.promtool import ensure as ensure_promtool

RULES = Path(__file__).parents[2] / "monitoring/alerts.yaml"


class Stack:
    """One awake model, `m`, with the group `cpu`."""

    def __init__(self, folder):
        self.scheduler = Unit("m-scheduler", Declaration.of_scheduler("m"), 1)
        self.group = Unit("m-cpu", Declaration.of_group("m", Shape("cpu")))
        self.generation = SimpleNamespace(units=[self.scheduler, self.group], report=None, is_awake=True)
        self.models, self.jobs = {"m": SimpleNamespace(generations={"": self.generation})}, []
        self._store = FileStore(folder)
        self.start_controller()

    def start_controller(self):
        self.desk = Incidents(self._store, lambda: self.jobs)
        asyncio.run(self.desk.start(self.models))

    def restart_controller(self):
        self.counted()
        asyncio.run(self.desk.close())
        self.start_controller()

    def end_job(self, state, schedule=""):
        spec = JobSpec("m", "job.py", schedule=schedule)
        self.jobs.append(JobRecord(str(len(self.jobs)), spec, 0, state, ended=time.time()))

    def counted(self):
        counters = (one for one in self.desk.metrics() if one.kind == "counter")
        return {
            (one.name.removeprefix("daskstack_"), part): count
            for one in counters
            for (_, part), count in one.samples.items()
            if count
        }


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path)


def test_each_kill_for_memory_counts_once(stack):
    killed = Instance("cpu-0", restarts=1, last_exit=OUT_OF_MEMORY)
    crashed = replace(killed, restarts=3, last_exit="Error")
    for instance in (killed, replace(killed, phase="running"), replace(killed, restarts=2), crashed):
        stack.group.instances = [instance]
        stack.desk.model_changed("m")
    stack.scheduler.instances = [replace(killed, name="scheduler-0")]
    stack.desk.model_changed("m")
    assert stack.counted() == {("oom_kills_total", "cpu"): 2, ("oom_kills_total", ""): 1}


def test_a_failed_start_counts_once_however_long_it_shows(stack):
    for trouble in (Trouble("fatal", "ErrImagePull"), None, Trouble("fatal", "ImagePullBackOff")):
        stack.scheduler.instances = [Instance("scheduler-0", trouble=trouble)]
        stack.desk.model_changed("m")
    report = SchedulerReport("scheduler-1", 0, {"cpu": GroupReport(failed_starts=1)})
    for stack.generation.report in (report, None, report):
        stack.desk.model_changed("m")
    assert stack.counted() == {("failed_starts_total", ""): 1, ("failed_starts_total", "cpu"): 1}


def test_counts_outlive_the_controller_and_the_records_but_not_the_model(stack):
    stack.group.instances = [Instance("cpu-0", restarts=1, last_exit=OUT_OF_MEMORY)]
    stack.desk.model_changed("m")
    for state in ("failed", "succeeded", "cancelled"):
        stack.end_job(state, "nightly")
    stack.restart_controller()
    assert stack.counted() == {("failed_jobs_total", "nightly"): 1, ("oom_kills_total", "cpu"): 1}
    stack.end_job("failed", "nightly")  # while the controller is away
    stack.start_controller()
    stack.counted()
    stack.jobs.clear()
    assert stack.counted()["failed_jobs_total", "nightly"] == 2
    del stack.models["m"]
    stack.desk.model_changed("m")
    assert stack.counted() == {}


def test_a_certificate_tells_its_expiry():
    now = int(time.time())
    assert pki.issue("seed", "controller", "controller", now, 500).expiry() == now + 500
    assert pki.issue("seed", "controller", "controller", now - 600, 500).expiry() == 0


@pytest.fixture(scope="module")
def promtool():
    program = ensure_promtool()

    def run(*arguments, text=""):
        done = subprocess.run([program, *arguments], input=text, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_the_rules_and_the_metrics_are_sound_and_agree(stack, promtool):
    stack.end_job("failed")
    models = {"m": ModelStatus("awake", groups={"cpu": GroupStatus()})}
    scraped = metrics.render([*metrics.of_models(models), metrics.of_certificate(1), *stack.desk.metrics()])
    promtool("check", "metrics", text=scraped)
    promtool("check", "rules", RULES)
    assert set(re.findall(r"daskstack_\w+", RULES.read_text())) <= set(re.findall(r"# TYPE (\w+)", scraped))


# By alert: its series, a value each minute, and the minutes at which it fires and does not.
STORIES = {
    "JobFailed": ({"last_failed_job_timestamp_seconds": "_x5 300x99"}, 6, [4, 66]),
    "StartFailed": ({"last_failed_start_timestamp_seconds": "_x5 300x99"}, 6, [4, 21]),
    "OutOfMemory": ({"last_oom_kill_timestamp_seconds": "_x5 300x99"}, 6, [4, 21]),
    "WorkersQueued": ({"queued_workers": "1x99", "running_workers": "0x40 1x59"}, 31, [29, 45]),
    "WorkersNotComing": ({"starting_workers": "1x99", "running_workers": "0x40 1x59"}, 16, [14, 45]),
    "JobsPending": ({"pending_jobs": "1x40 0x59"}, 31, [29, 45]),
    "SchedulerUnresponsive": ({"scheduler_unresponsive": "1x8 0x9"}, 6, [4, 10]),
    "CertificateExpiresSoon": ({"certificate_expiry_timestamp_seconds": f"{30 * 86400 + 600}x99"}, 11, [9]),
    "ControllerAway": ({"certificate_expiry_timestamp_seconds": "9e9x9 _x30 9e9x9"}, 30, [12, 45]),
}


def test_each_alert_fires_when_it_should(promtool, tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"].removeprefix("Daskstack") for rule in group["rules"]] == list(STORIES)

    def case(alert, series, fires, is_quiet):
        query = f'count(ALERTS{{alertname="Daskstack{alert}",alertstate="firing"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [
                {"series": f'daskstack_{one}{{model="m"}}', "values": series[one]} for one in series
            ],
            "promql_expr_test": [
                {"expr": query, "eval_time": f"{at}m", "exp_samples": [{"value": int(at == fires)}]}
                for at in (fires, *is_quiet)
            ],
        }

    cases = [case(alert, *story) for alert, story in STORIES.items()]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": cases}))
    promtool("test", "rules", tmp_path / "cases.yaml")
