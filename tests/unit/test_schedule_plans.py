"""Schedules in a stack file: their faults, what they send, and their CronJobs."""

import base64
import sys
from datetime import date
from pathlib import Path

import pytest

from daskstack.errors import SpecError
from daskstack.plan.kubernetes.cron_jobs import file_parts
from daskstack.plan.kubernetes.objects import render
from daskstack.plan.review import load_reviewed
from daskstack.plan.schedule_files import read_files
from daskstack.plan.schedules import check_schedule, plan_schedules
from daskstack.protocol.constants import JOB_ANNOTATION
from daskstack.protocol.job_manifest import read_spec
from daskstack.protocol.schedules import SCHEDULE_ANNOTATION, read_schedule
from daskstack.spec import ScheduleSpec
from daskstack.user_code.code import Code
from tests.unit.stack_files import assert_faults, in_empty_folder, load  # noqa: F401

STACK = """\
target: kubernetes
kubernetes: {pod_security: restricted}
pools: {gpu: {node_selector: {accelerator: l4}}}
groups: {cpu: {}, gpu: {pool: gpu, gpus: 1}}
models: {ranker: {image: ranker:1}}
schedules:
"""
GKE = """\
target: gke
gke: {project: acme-ml, location: us-central1-a}
pools: {main: {machine: n2-standard-8}}
groups: {cpu: {pool: main, per_node: 2}}
models: {ranker: {image: ranker:1}}
schedules:
"""
PROJECT = {
    "jobs/backtest.py": "import helpers\nfrom ranker import model\n",
    "jobs/helpers.py": "",
    "src/ranker/__init__.py": "",
    "src/ranker/model.py": "import shared",
    "shared.py": "",
    "unused.py": "",
    "alone/script.py": "print(1)",
}


def write(files, folder=Path()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def nightly(**keys):
    keys = {"model": "ranker", "cron": "0 4 * * *", "script": "jobs/backtest.py"} | keys
    return "  nightly:\n" + "".join(f"    {key}: {value}\n" for key, value in keys.items())


def reviewed(schedules, stack=STACK):
    write(PROJECT | {"stacks/prod.yaml": stack + schedules})
    return load_reviewed(Path("stacks/prod.yaml"), "prod", project=Path.cwd())


def refusals(schedules, stack=STACK):
    with pytest.raises(SpecError) as caught:
        reviewed(schedules, stack)
    return str(caught.value).splitlines()


def cron_jobs(schedules):
    plan, _ = reviewed(schedules)
    objects = render(plan, read_files(Path.cwd(), plan.spec.schedules, is_local=False))
    return [one for one in objects if one["kind"] == "CronJob"]


def files_of(folder, script="jobs/backtest.py", is_local=False, **keys):
    spec = ScheduleSpec(model="ranker", cron="@daily", script=script, **keys)
    return read_files(folder.resolve(), {"nightly": spec}, is_local=is_local)["nightly"]


def sent(files):
    return sorted(Code.from_archive(files.contents[files.archive_digest]).contents)


@pytest.mark.parametrize(
    ("key", "value", "line", "advice"),
    [
        ("model", "rankr", 8, "Did you mean 'ranker'?"),
        ("cron", "0 25 * * *", 9, "'25' is not a valid hour. Give 0 to 23."),
        ("script", "jobs/backtst.py", 10, "Did you mean 'jobs/backtest.py'?"),
        ("script", "../jobs/backtest.py", 10, "Did you mean 'jobs/backtest.py'?"),
        ("script", "jobs/backtest.py --full", 10, "the arguments under args"),
        ("script", "jobs", 10, "is not a file"),
        ("timezone", "europe/paris", 11, "Did you mean 'Europe/Paris'?"),
        ("timezone", "new york", 11, "Did you mean 'America/New_York'?"),
        ("timezone", "Europe/Pariss", 11, "Did you mean 'Europe/Paris'?"),
        ("timezone", "GMT+2", 11, "the IANA database"),
        ("timezone", "localtime", 11, "the IANA database"),
        ("timeout", "4 hourz", 11, "not a duration"),
        ("timeout", "0", 11, "would end every run at once"),
        ("starting_deadline", "5s", 11, "runs would be missed"),
        ("retries", "21", 11, "20 retries at most"),
        ("args", "--full", 11, "one argument to an item"),
        ("args", "[--days 7]", 11, "Put a comma after --days"),
        ("args", f"[{'x' * 20_000}]", 11, "the limit is 16,384"),
        ("code", "[src/rankr]", 11, "there is no src/rankr"),
        ("overlap", "Forbid", 11, "Did you mean 'forbid'?"),
        ("gpus", "2", 11, "the model has none"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_has_its_file_its_line_and_the_fix(key, value, line, advice):
    assert_faults(
        refusals(nightly(**{key: value})), (f"stacks/prod.yaml:{line}: schedules.nightly.{key}", advice)
    )


@pytest.mark.parametrize("cron", ["*/5 * * * *", "* 1,13 * * *", "@daily"])
@pytest.mark.parametrize(
    "form", ["\n    cron: {}  # often\n", " {{model: ranker, cron: {}, script: a.py}}\n"]
)
def test_a_cron_line_that_yaml_cannot_read_is_shown_in_quotes(cron, form):
    (fault,) = refusals("  nightly:" + form.format(cron))
    assert fault.startswith(f"stacks/prod.yaml:{6 + form.count(chr(10))}: ")
    assert fault.endswith(f'Write cron: "{cron}".')


def test_arguments_stay_as_typed():
    plan, _ = reviewed(nightly(args='[--day, 2027-01-31, 007, 1.10, 1e3, no, 12:30, "--note a b", ""]'))
    expected = ["--day", "2027-01-31", "007", "1.10", "1e3", "no", "12:30", "--note a b", ""]
    assert plan.spec.schedules["nightly"].args == expected


def test_a_file_changes_single_keys_of_a_schedule_that_it_extends():
    base = STACK + nightly(args="[--full]", timeout="4h").replace("nightly", "env")
    text = "extends: base.yaml\nschedules: {env: {suspend: yes, args: [--quick], timeout: never, cron: }}"
    schedule = load(text, base=base).schedules["env"]
    assert (schedule.suspend, schedule.args, schedule.cron) == (True, ["--quick"], "0 4 * * *")
    assert schedule.timeout == float("inf")


def test_an_hour_that_the_clocks_skip_or_repeat_is_warned_of():
    def warnings(cron):
        plan, _ = reviewed(nightly(cron=cron, timezone="Europe/Paris"))
        findings = check_schedule(plan, next(plan_schedules(plan)), date(2027, 1, 1))
        return [one.message for one in findings if not one.refuses]

    (warning,) = warnings("30 2 * * *")
    assert "does not run at 02:30 on 2027-03-28 and runs twice at 02:30 on 2027-10-31" in warning
    assert warnings("0 3 * * *") == warnings("30 2 * * mon-fri") == warnings("30 * * * *") == []


def test_a_pod_that_no_node_of_gke_holds_is_refused():
    assert reviewed(nightly(), GKE)[1] == []
    (fault,) = refusals(nightly(memory="100Gi"), GKE)
    assert fault.startswith(
        "stacks/prod.yaml:7: schedules.nightly: the script's pod of {cpu: 0.5, memory: 100Gi}"
    )


def test_it_sends_the_scripts_folder_and_what_that_imports_from_the_project():
    write(PROJECT)
    files = files_of(Path())
    assert sent(files) == ["backtest.py", "helpers.py", "ranker/__init__.py", "ranker/model.py", "shared.py"]
    assert files.script_in_code == "backtest.py"
    assert sent(files_of(Path(), code=["src/ranker"])) == ["ranker/__init__.py", "ranker/model.py"]
    for bare in (files_of(Path(), code=False), files_of(Path(), "alone/script.py")):
        assert (list(bare.contents), bare.code) == ([bare.script_digest], "")
    assert "unused.py" in sent(files_of(Path(), code=False, is_local=True))


def test_the_digests_follow_the_files_and_not_the_machine(monkeypatch):
    write(PROJECT, Path("one"))
    write(dict(reversed(PROJECT.items())), Path("two"))
    first = files_of(Path("one"))
    # As where the project is installed for editing, beside another that the script does not import.
    write({"elsewhere/other.py": ""})
    folders = [str(Path(name).resolve()) for name in ("two/src", "two", "elsewhere")]
    monkeypatch.setattr(sys, "path", [*folders, *sys.path])
    monkeypatch.setenv("PYTHONPATH", ":".join(folders))
    assert files_of(Path("two")) == first

    write({"shared.py": "import other"}, Path("two"))
    edited = files_of(Path("two"))
    assert edited.code != first.code and "other.py" in sent(edited)


def test_a_cron_job_has_the_schedule_and_a_pod_like_the_schedulers():
    (cron_job,) = cron_jobs(
        nightly(timezone="Asia/Tokyo", args='["$(HOME)"]', retries=2, timeout="4h", gpus=1)
    )
    spec, job = cron_job["spec"], cron_job["spec"]["jobTemplate"]
    timing = ("schedule", "timeZone", "concurrencyPolicy", "startingDeadlineSeconds", "suspend")
    assert [spec[key] for key in timing] == ["0 4 * * *", "Asia/Tokyo", "Forbid", 3600, False]
    assert (job["spec"]["backoffLimit"], job["spec"]["activeDeadlineSeconds"]) == (2, 4 * 3600)
    recorded = read_spec(job["metadata"]["annotations"][JOB_ANNOTATION])
    assert recorded == read_schedule(cron_job["metadata"]["annotations"][SCHEDULE_ANNOTATION]).job
    assert (recorded.schedule, recorded.code) == ("nightly", files_of(Path()).code)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["image"], container["args"][-1]) == ("ranker:1", "$$(HOME)")
    assert pod["nodeSelector"] == {"accelerator": "l4"} and pod["securityContext"]["runAsNonRoot"]
    mounted = [one["configMap"]["name"] for one in pod["volumes"][-2]["projected"]["sources"]]
    assert mounted == ["prod-nightly-cron-script-0", "prod-nightly-cron-modules-0"]


def test_an_interval_is_given_a_deadline_under_which_kubernetes_ever_starts_it():
    (cron_job,) = cron_jobs(nightly(cron='"@every 6h"', overlap="replace"))
    assert cron_job["spec"]["startingDeadlineSeconds"] == 7 * 3600
    assert cron_job["spec"]["concurrencyPolicy"] == "Replace"


def test_any_names_give_distinct_cron_jobs_that_kubernetes_takes():
    names = ["controller", "My_Run", "my.run", "x" * 128, "x" * 127]
    made = [
        one["metadata"]["name"] for one in cron_jobs("".join(nightly().replace("nightly", n) for n in names))
    ]
    assert len(set(made)) == len(names) and max(map(len, made)) <= 52
    assert "prod-controller" not in made


def test_a_schedule_changes_no_other_object():
    with_it, without = (render(reviewed(schedules)[0]) for schedules in (nightly(), ""))
    assert [one for one in with_it if one["kind"] != "CronJob"] == without


def test_a_large_file_goes_in_parts_that_config_maps_hold():
    content = bytes(range(256)) * 8000
    parts = [base64.b64decode(part["content"]) for part in file_parts(content)]
    assert (len(parts), b"".join(parts)) == (3, content) and max(map(len, parts)) < 2**20
    assert file_parts(b"") == [{"content": ""}]
