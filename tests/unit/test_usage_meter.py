"""The meter and the views against the instances' own times, through restarts and the ageing of records."""

import gzip
import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.controller.store import LARGEST_ITEM
from daskstack.controller.usage import meter as meter_module
from daskstack.controller.usage.days import Day
from daskstack.controller.usage.desk import DAYS_A_PAGE, report
from daskstack.controller.usage.job_pods import JobPods
from daskstack.controller.usage.lives import JOB_PODS, SCHEDULERS, Life, Span
from daskstack.controller.usage.meter import Meter
from daskstack.protocol.identity import Identity
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec
from daskstack.protocol.messages import from_data, to_data
from daskstack.protocol.units import Declaration, Price, Shape, UnitKind
from daskstack.protocol.usage import DAY, HOUR, Charge, GroupPeak, Peak, Size, Stay, Tally
from daskstack.protocol.usage_report import Amount, GetUsage

GIB = 2**30
MIDNIGHT = 20_000 * DAY
CPU, GPU = Size("cpu", 4, 100 * GIB), Size("gpu", 8, 32 * GIB, 2)
ANN, BOB = Identity("a1", "ann", "train.py"), Identity("b1", "bob", "notebook")


def life(name, began, ended=None, size=CPU, usd=None, model="m", **more):
    return Life(name, model, size, Span(MIDNIGHT + began, ended and MIDNIGHT + ended, **more), usd)


def as_stored(days):
    return from_data(dict[str, Day], json.loads(json.dumps(to_data(days))))


def ask(days, now, by="model", seconds=90 * DAY, declared=()):
    return report(days.values(), GetUsage(seconds, by), declared, MIDNIGHT + now)


def seconds_of(answer):
    return {row.key or row.kind: round(row.amount.worker_seconds, 3) for row in answer.rows}


def tell(meter, now, *charges, source="s1", peaks=(), stays=(), model="m"):
    meter.take(
        model, Tally(source, list(charges), list(peaks), list(stays)), MIDNIGHT + now, lambda size: 3.6
    )


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from([30, 3000, 3 * DAY]))
def test_the_total_is_the_instances_own_time_whatever_is_lost_in_a_crash(rng, length):
    """Each crash goes back to an earlier copy of each record. Pods that have ended are listed again."""
    times = sorted(DAY - length / 2 + rng.uniform(0, length) for _ in range(30))
    spans = [sorted(rng.uniform(times[0], times[-1] - 2) for _ in "ab") for _ in range(12)]
    days, saved, told = {}, {}, set()
    meter, counter = Meter(days, MIDNIGHT), 0
    for now in times:
        if rng.random() < 0.2:
            days, told, counter = as_stored(saved), set(), 0
            meter = Meter(days, MIDNIGHT + now)
        # The end of a pod is heard of a little after its own time for that.
        heard = {
            n: ended if ended + 1 < now else None for n, (began, ended) in enumerate(spans) if began < now
        }
        lives = [life(str(n), spans[n][0], ended, GPU, 7.2) for n, ended in heard.items() if n not in told]
        told |= {n for n, ended in heard.items() if ended}
        meter.count(lives, MIDNIGHT + now)
        meter.tidy(MIDNIGHT + now)
        assert meter.counters["m"].get("gpu", 0) >= counter
        counter = meter.counters["m"].get("gpu", 0)
        saved |= {key: day for key, day in days.items() if rng.random() < 0.6}
    total, truth = ask(days, now).total.amount, sum(ended - began for began, ended in spans)
    assert total.worker_seconds == pytest.approx(truth, abs=1e-3)
    assert (total.gpu_seconds, total.usd) == pytest.approx((2 * truth, truth / 500), abs=1e-3)


def test_a_failed_pod_that_stays_listed_for_days_counts_once():
    days, evicted = {}, life("evicted", DAY - 100, DAY + 50)
    for now in (DAY + 60, DAY + 5000, 3 * DAY, 20 * DAY):
        days = as_stored(days)
        meter = Meter(days, MIDNIGHT + now)
        meter.count([evicted], MIDNIGHT + now)
        meter.tidy(MIDNIGHT + now + 1000)
        assert not any(day.running or day.ended for day in days.values())
        assert seconds_of(ask(days, now + 1000)) == {"m": 150}
        assert meter.counters["m"] == {"cpu": 150}


def test_a_scheduler_tells_of_the_workers_that_ended_while_the_controller_was_away():
    days = {}
    Meter(days, MIDNIGHT).count([life("lost", 0), life("seen", 0, 50), life("runs", 0)], MIDNIGHT + 100)
    stays = [("lost", 5, 400), ("seen", 5, 50.9), ("runs", 5, 200), ("unseen", 300, 330), ("late", 0, 1001)]
    for _ in range(2):
        meter = Meter(days, MIDNIGHT + 1000)
        meter.count([life("runs", 0)], MIDNIGHT + 1000)
        tell(meter, 1002, stays=[Stay(name, CPU, MIDNIGHT + a, MIDNIGHT + b) for name, a, b in stays])
        assert seconds_of(ask(days, 1002)) == {"m": 400 + 50 + 1000 + 30}


def test_time_costs_what_it_did_then_and_time_without_a_price_costs_no_zero():
    days = {}
    meter = Meter(days, MIDNIGHT)
    meter.count([life("w", 0, model="free")], MIDNIGHT + 10)
    assert ask(days, 10).total.amount == Amount(10, 0, None, 10)
    meter.count([life("x", 0, usd=1)], MIDNIGHT + HOUR)
    meter.count(
        [life("x", 0, 3 * HOUR, usd=5), life("s", 0, HOUR, Size(SCHEDULERS), 0.5)], MIDNIGHT + 3 * HOUR
    )
    tell(meter, 3 * HOUR, Charge(MIDNIGHT, CPU, ANN, HOUR), Charge(MIDNIGHT + HOUR, CPU, BOB, HOUR / 2))
    for now in (3 * HOUR, 30 * DAY):
        meter.tidy(MIDNIGHT + now)
        dollars = {row.key or row.kind: row.amount.usd for row in ask(days, now, "user").rows}
        assert dollars == pytest.approx({"ann": 1, "bob": 2.5, "idle": 7.5, "schedulers": 0.5})
        assert [(row.key, row.amount.usd) for row in ask(days, now).rows] == [("m", 11.5), ("free", None)]


def test_a_charge_counts_once_however_often_it_comes_and_two_schedulers_add_up():
    days = {}
    meter = Meter(days, MIDNIGHT)
    meter.count([life("w", 0, 1000)], MIDNIGHT + 1000)
    for seconds in (10, 30, 30, 20):
        tell(meter, 1000, Charge(MIDNIGHT, CPU, ANN, seconds, memory=seconds))
    tell(meter, 1000, Charge(MIDNIGHT, CPU, ANN, 5), source="s2")
    nonsense = [(MIDNIGHT, float("inf")), (MIDNIGHT, -5), (0, 5), (MIDNIGHT + 9 * DAY, 5)]
    tell(meter, 1000, *(Charge(hour, CPU, BOB, seconds) for hour, seconds in nonsense))
    answer = ask(days, 1000, "job")
    assert seconds_of(answer) == {"a1": 35, "idle": 965}
    assert (answer.rows[0].name, answer.rows[0].user, answer.rows[0].peak_memory) == ("train.py", "ann", 30)
    assert len(days) == 1


def test_the_workers_of_an_older_scheduler_count_as_unknown_and_not_as_idle():
    days = {}
    Meter(days, MIDNIGHT).count(
        [life("old", 0), life("new", 60)], MIDNIGHT + 90, lambda one: one.instance == "old"
    )
    assert seconds_of(ask(days, 90, "user")) == {"unknown": 90, "idle": 30}


@pytest.mark.parametrize("seed", range(5))
def test_the_three_views_have_one_total_which_merging_old_records_keeps(seed, monkeypatch):
    monkeypatch.setattr(meter_module, "MOST_SHARES", 220)
    rng, days, truth = random.Random(seed), {}, 0
    meter = Meter(days, MIDNIGHT)
    for step in range(200):
        now, model, size = step * 2 * HOUR + HOUR, rng.choice("mn"), rng.choice([CPU, GPU])
        truth += (seconds := rng.uniform(1, HOUR))
        lives = [life(f"w{step}", now - seconds, now, size, rng.choice([None, 1, 2]), model)]
        meter.count([*lives, life(f"s{step}", now - 9, now, Size(SCHEDULERS), 0.1, model)], MIDNIGHT + now)
        jobs = [Identity(f"j{step}-{n}", rng.choice(["ann", "bob"])) for n in range(rng.randrange(4))]
        # Together they often claim more than there was.
        charges = (Charge(MIDNIGHT + now - HOUR, size, who, rng.uniform(0, seconds)) for who in jobs)
        tell(meter, now, *charges, model=model)
    before, shares = ask(days, now, "user"), sum(day.share_count for day in days.values())
    meter.tidy(MIDNIGHT + now)
    assert sum(day.share_count for day in days.values()) <= 220 < shares
    assert seconds_of(ask(days, now, "user")) == pytest.approx(seconds_of(before), abs=0.01)
    for by in ("model", "job", "user"):
        answer, added = ask(as_stored(days), now, by), Amount()
        for row in answer.rows:
            added.add(row.amount)
        assert to_data(added) == pytest.approx(to_data(before.total.amount))
        assert added.worker_seconds == pytest.approx(truth)
        assert sum(row.idle.worker_seconds for row in answer.rows if row.idle) == pytest.approx(
            before.total.idle.worker_seconds
        )


def test_since_goes_by_the_hour_then_by_the_day_and_records_go_after_ninety_days():
    days = {}
    meter = Meter(days, MIDNIGHT)
    for day in range(1, 101):
        meter.count([life("w", 0)], now := MIDNIGHT + day * DAY + 5.5 * HOUR)
        meter.tidy(now)
    for asked, hours in ((60, 0.5), (7 * DAY, 168.5), (30 * DAY, 725.5), (1e99, 90 * 24 + 5.5)):
        answer = ask(days, now - MIDNIGHT, seconds=asked)
        assert answer.total.amount.worker_seconds == now - answer.since == hours * HOUR
    assert Counter(day.grain for day in days.values()) == {HOUR: 9, DAY: 82}
    assert Meter(as_stored(days), now).counters["m"] == {"cpu": now - MIDNIGHT}


def test_a_jobs_own_pods_count_for_it_with_their_gpus_and_their_share_of_a_node():
    room = {"cpu": 8, "memory": 32 * GIB, "gpus": 4}
    units = [
        Declaration(UnitKind.SCHEDULER, "m", price=Price(0.01, 0.4, room | {"gpus": 0})),
        Declaration(UnitKind.WORKER, "m", Shape("gpu", gpus=2), price=Price(4, 8, room)),
    ]
    attempts = [Attempt("p0", MIDNIGHT, MIDNIGHT + HOUR), Attempt("p1"), Attempt("p2", MIDNIGHT + HOUR)]
    records = [
        JobRecord(
            "g", JobSpec("m", "jobs/fit.py", user="ann", gpus=1), MIDNIGHT, "running", attempts=attempts
        ),
        JobRecord(
            "c", JobSpec("m", "x.py", name="daily", cores=2), MIDNIGHT, "failed", attempts=attempts[:1]
        ),
    ]
    days = {}
    for _ in range(2):
        Meter(days, MIDNIGHT).count(JobPods(lambda model: units).take(records), MIDNIGHT + 2 * HOUR)
    assert [(row.name, row.amount) for row in ask(days, 2 * HOUR, "job").rows] == [
        ("fit.py", Amount(0, 2 * HOUR, 4)),
        ("daily", Amount(0, 0, pytest.approx(0.1))),
    ]


def test_advice_is_for_a_groups_present_size_and_looks_beyond_the_period_shown():
    days, smaller = {}, Size("cpu", 4, 40 * GIB)
    meter = Meter(days, MIDNIGHT)
    meter.count([life("w", 0, HOUR)], MIDNIGHT + HOUR)
    tell(meter, HOUR, Charge(MIDNIGHT, CPU, ANN, 900), peaks=[GroupPeak(MIDNIGHT, CPU, Peak(21 * GIB, 3.5))])

    def advice(size):
        return [(one.text, one.value) for one in ask(days, DAY, seconds=60, declared={("m", size)}).advice]

    assert advice(CPU) == [("`cpu` never used over 21Gi of 100Gi", "40Gi")]
    assert advice(smaller) == []
    meter.count([life("x", HOUR, 2 * HOUR, smaller, ran_out_at=MIDNIGHT + 5000)], MIDNIGHT + 2 * HOUR)
    assert advice(smaller) == [("`cpu` ran out of memory at 40Gi", "80Gi")]
    assert advice(CPU) == []


def test_a_page_of_the_fullest_days_fits_the_store_and_loses_no_time():
    rng, days = random.Random(0), {}
    meter = Meter(days, MIDNIGHT)
    jobs = [Identity(f"job-{rng.getrandbits(40):x}", f"user-{n % 30}", "backtest.py") for n in range(2500)]
    spans = [Span(MIDNIGHT + 30 * n, MIDNIGHT + 30 * n + rng.uniform(1, 30)) for n in range(len(jobs))]
    pods = [
        Life(f"{who.job}/0", "m", Size(JOB_PODS, gpus=1), span, job=who)
        for who, span in zip(jobs, spans, strict=True)
    ]
    workers = [life(f"m-cpu-worker-5f6d7c8b9-{rng.getrandbits(20):x}", 0) for _ in range(2000)]
    meter.count(workers, MIDNIGHT + HOUR)
    meter.count(pods, MIDNIGHT + DAY - 1)
    for who in jobs[::500]:
        charges = (
            Charge(MIDNIGHT, CPU, one, rng.random(), rng.getrandbits(34)) for one in rng.sample(jobs, 999)
        )
        tell(meter, DAY - 1, *charges, source=who.job)
    (day,) = days.values()
    assert DAYS_A_PAGE * len(gzip.compress(json.dumps(to_data(day)).encode(), 3)) < LARGEST_ITEM
    gpu_seconds = sum(row.amount.gpu_seconds for row in ask(days, DAY - 1, "job").rows)
    assert gpu_seconds == pytest.approx(sum(span.ended - span.began for span in spans))
