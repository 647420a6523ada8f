"""Two models that share a pool with room for two GPU workers, on any target."""

import logging

from distributed import Event

from tests.support import tasks
from tests.support.tasks import by_value
from tests.support.waiting import until, until_equal

GPU = {"resources": {"GPU": 1}}


@by_value
def counted(gate, number):
    """Returns how often it has run."""
    from distributed import Queue

    runs = Queue(f"runs-{number}")
    runs.put(None)
    gate.wait()
    return runs.qsize()


def check_that_a_borrowed_worker_comes_back(stack, caplog, pool):
    """`pool` is what the messages call it."""
    caplog.set_level(logging.INFO, "daskstack")
    with stack.connect("first") as first, stack.connect("second", set_as_default=False) as second:
        gate, never = Event(client=first), Event(client=first)
        long = first.map(counted, [gate] * 2, range(2), **GPU)
        until(lambda: sum(map(bool, first.call_stack().values())) == 2, "both workers to be at work")
        backlog = first.map(tasks.blocked, [never] * 6, range(6), **GPU)

        waiting = second.submit(tasks.group, **GPU)
        told = f"queued for {pool}, number 1 of 2 in line"
        held = "held by first (2 workers, finishing a task)"
        until(lambda: told in caplog.text and held in caplog.text, "the waiter to be told of the long task")
        assert "This model makes room for second" in first.cluster.groups()["gpu"]["reason"]
        shown = " ".join(stack.cli("status", stack.env).stdout.split())
        assert f"{pool} is full {held} in line: second, first" in shown

        gate.set()
        assert waiting.result() == "gpu"
        assert first.gather(long) == [1, 1]
        # Its idle_timeout is long, so only the other model's backlog can send it away.
        del waiting
        until_equal(lambda: (tasks.running(first)["gpu"], tasks.running(second)["gpu"]), (2, 0))
        never.set()
        assert len(first.gather(backlog)) == 6
