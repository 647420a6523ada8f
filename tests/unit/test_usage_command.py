"""What `daskstack usage` prints, and what it refuses."""

import asyncio
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from daskstack.cli import usage
from daskstack.cli.app import app
from daskstack.cli.usage_view import MOST_ROWS, document, render
from daskstack.errors import DaskStackError
from daskstack.protocol.client_controller import Refusal
from daskstack.protocol.usage_report import Advice, Amount, GetUsage, GroupUsage, Row, UsageReport

GIB = 2**30
RANKER = Row("model", "ranker", Amount(36000, 7200, 12.5), Amount(3600, 0, 1.25), 21 * GIB)
CUSTOM = Row("model", "custom", Amount(9, 0, None, 9))
TOTAL = Row("total", "", Amount(36009, 7200, 12.5, 9), RANKER.idle, 21 * GIB)


def test_the_view_by_model_has_idle_time_peaks_and_advice_and_no_made_up_price():
    groups = [GroupUsage("ranker", "highmem", 4, 100 * GIB, 0, 36000, 9, 21 * GIB, 3.14)]
    finding = "`highmem` never used over 21Gi of 100Gi"
    advice = [Advice("ranker", "highmem", "models.ranker.groups.highmem.memory", "40Gi", finding)]
    report = UsageReport(86400, 90000, [RANKER, CUSTOM], TOTAL, groups, advice)
    assert render(report, "prod", "model").splitlines()[:-1] == [
        "prod: usage since 1970-01-02 00:00 UTC",
        "",
        "MODEL    WORKER-HOURS  OF THEM IDLE  GPU-HOURS  DOLLARS  IDLE DOLLARS  PEAK MEMORY",
        "ranker   10.00         1.00          2.00       12.50    1.25          21Gi",
        "custom   0.0025        0             0          ?        0             -",
        "(total)  10.00         1.00          2.00       12.50+   1.25          21Gi",
        "",
        "MODEL   GROUP    WORKER-HOURS  PEAK MEMORY    PEAK CORES",
        "ranker  highmem  10.00         21Gi of 100Gi  3.1 of 4",
        "",
        "Advice",
        f"  ranker: {finding}. Set models.ranker.groups.highmem.memory to 40Gi.",
        "",
    ]
    rows = document(report, "prod", "model")["rows"]
    assert [(one["model"], one["usd"], one["idle_usd"], one["unpriced_hours"]) for one in rows] == [
        ("ranker", 12.5, 1.25, 0),
        ("custom", None, None, 0.0025),
    ]


def test_a_long_table_sums_its_tail_and_shows_names_as_text():
    jobs = [Row("job", f"job-{number}", Amount(3600), name="[red]\x1b[2J") for number in range(MOST_ROWS + 7)]
    report = UsageReport(0, 1, [*jobs, Row("idle", "", Amount(1800))], Row("total", "", Amount(135000)))
    lines = render(report, "prod", "job").splitlines()
    assert [line.split() for line in lines[-4:]] == [
        [f"job-{MOST_ROWS - 1}", "[red]\\x1b[2J", "1.00", "-"],
        ["(7", "more", "jobs:", "--all)", "7.00", "-"],
        ["(idle)", "0.50", "-"],
        ["(total)", "37.50", "-"],
    ]
    assert len(render(report, "prod", "job", everything=True).splitlines()) == len(lines) + 6


@pytest.mark.parametrize(("flag", "value"), [("--since", "yesterday"), ("--since", "-1d"), ("--by", "pool")])
def test_a_bad_option_is_named_before_any_stack_is_sought(flag, value):
    result = CliRunner().invoke(app, ["usage", "dev", flag, value])
    assert result.exit_code == 2
    assert value in result.output


def test_an_older_stack_is_told_to_run_up(monkeypatch):
    async def refuse(*_):
        return Refusal("The controller does not know this request", version=4)

    controller = SimpleNamespace(request=refuse, aclose=refuse)
    monkeypatch.setattr(usage, "ControllerClient", lambda outputs: controller)
    with pytest.raises(DaskStackError, match=r"keeps no usage\. Run `daskstack up prod`"):
        asyncio.run(usage._ask(SimpleNamespace(env="prod"), GetUsage(1)))
