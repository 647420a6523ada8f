"""One worker's time, shared between jobs whose tasks are played in virtual time."""

import itertools
from collections import Counter
from dataclasses import dataclass

import pytest

from daskstack.agent.jobs.time_shares import TimeShares, Want


@dataclass
class Job:
    seconds: float
    comes_at: float = 0
    tasks: float = float("inf")
    at_once: float = float("inf")
    gpus: float = 0


def play(jobs, until, threads=1, successor=None):
    """Each start, as its time and its job's index. `successor` makes a job for each that has had its last."""
    shares, now, running, starts = TimeShares(0), 0, {}, []

    def look():
        counts, parts = Counter(want.job for want in running), Counter()
        for want in running:
            parts[want.job] += max(1 / threads, jobs[want.job].gpus)
        waiting = [
            Want(index, (0, job.comes_at), {"GPU": job.gpus} if job.gpus else {})
            for index, job in enumerate(jobs)
            if job.comes_at <= now and job.tasks and counts[index] < job.at_once
        ]
        shares.update(now, parts, waiting)
        return waiting, parts

    while now < until:
        for want, began in running.items():
            shares.note_run(want.job, now - began)
        running = {want: began for want, began in running.items() if began + jobs[want.job].seconds > now}
        waiting, parts = look()
        while waiting and len(running) < threads:
            free = {"GPU": 1 - sum(jobs[want.job].gpus for want in running)}
            if not (chosen := shares.choose(waiting, [], parts, threads - len(running), free)[0]):
                break
            shares.note_start(chosen.job)
            running[chosen] = now
            starts.append((now, chosen.job))
            jobs[chosen.job].tasks -= 1
            if successor and not jobs[chosen.job].tasks:
                jobs.append(successor(now + 0.5))
            waiting, parts = look()
        ends = (began + jobs[want.job].seconds for want, began in running.items())
        now = min(one for one in (*ends, *(job.comes_at for job in jobs), until) if one > now)
    return starts


def seconds_of(jobs, starts, since=0):
    return [sum(job.seconds for at, one in starts if one == i and at >= since) for i, job in enumerate(jobs)]


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("lengths", [(3, 3), (10, 1), (1, 10), (7, 3, 1)])
def test_backlogs_get_equal_time_whatever_their_tasks_lengths(threads, lengths):
    jobs = [Job(seconds, comes_at=index) for index, seconds in enumerate(lengths)]
    even = 300 * threads / len(jobs)
    assert seconds_of(jobs, play(jobs, 300, threads)) == pytest.approx([even] * len(jobs), rel=0.1)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_job_that_was_long_alone_is_neither_punished_nor_favoured(threads):
    jobs = [Job(3), Job(3, comes_at=1000)]
    starts = play(jobs, 1060, threads)
    assert next(at for at, job in starts if job == 1) == 1002
    assert seconds_of(jobs, starts, since=1000) == pytest.approx([30 * threads] * 2, abs=3 * threads)


def test_a_job_that_wanted_little_saves_nothing_up():
    jobs = [Job(3), Job(3, at_once=1), Job(3, comes_at=600)]
    assert seconds_of(jobs, play(jobs, 660, 4), since=600) == pytest.approx([90, 60, 90], abs=9)


def test_a_job_that_asks_for_one_long_task_at_a_time_gains_nothing():
    jobs = [Job(1), Job(20, at_once=1)]
    assert seconds_of(jobs, play(jobs, 400)) == pytest.approx([200, 200], abs=20)


def test_a_stream_of_new_jobs_starves_no_old_one():
    jobs = [Job(3), Job(3, 1, tasks=1), Job(3, 1, tasks=1)]
    starts = play(jobs, 180, successor=lambda now: Job(3, now, tasks=1))
    own = [at for at, job in starts if job == 0]
    assert max(later - at for at, later in itertools.pairwise([*own, 180])) <= 12


def test_a_task_that_needs_a_whole_gpu_is_not_starved_by_those_that_need_a_part():
    jobs = [Job(2, gpus=0.25), Job(3, 1, gpus=0.25), Job(3, 5, gpus=1)]
    quarters, others, whole = seconds_of(jobs, play(jobs, 300, 8))
    assert whole == pytest.approx((quarters + others) / 8, rel=0.2)
    assert whole + (quarters + others) / 4 > 0.8 * 300


@pytest.mark.parametrize("is_subtask", [False, True])
def test_resources_are_not_saved_up_against_a_subtask_whose_parent_may_hold_them(is_subtask):
    shares, whole = TimeShares(0), Want(1, (0, 1), {"GPU": 1})
    half = Want(2, (0, 2), {"GPU": 0.5}, is_subtask)
    shares.update(0, {}, [whole, half])
    assert shares.choose([whole, half], [], {}, 4, {"GPU": 0.5})[0] is (half if is_subtask else None)


def test_a_hold_keeps_its_resources_only_from_a_job_that_has_had_more():
    shares, long, hold = TimeShares(0), Want(1, (0, 1), {"GPU": 1}), Want(2, (0, 2), {"GPU": 1})
    shares.update(0, {1: 1}, [long, hold])
    shares.note_run(1, 3)
    shares.update(3, {2: 1}, [long])
    assert shares.choose([long], [hold], {}, 4, {"GPU": 1}) == (None, [hold])
    shares.note_run(2, 4)
    shares.update(7, {2: 1}, [long])
    assert shares.choose([long], [hold], {}, 4, {"GPU": 1}) == (long, [])


@pytest.mark.parametrize(("others_task", "hold"), [(0.01, 0), (0.5, 0.05), (3600, 0.1)])
def test_a_thread_is_held_only_for_a_small_part_of_the_others_tasks(others_task, hold):
    shares, waiting = TimeShares(0), [Want(1, (0, 1))]
    shares.update(0, {2: 1}, waiting)
    shares.note_run(1, others_task)
    assert shares.hold_seconds(2, waiting) == pytest.approx(hold)
    assert shares.hold_seconds(1, waiting) == 0
