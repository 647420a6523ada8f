"""Background loops and their retries."""

import asyncio
import contextlib

from daskstack.loops import Backoff, first_to_end, supervise


def test_delays_double_up_to_a_limit_and_start_over():
    backoff = Backoff(1, 5)
    for _ in range(2):
        for longest in (1, 2, 4, 5, 5):
            assert longest / 2 <= backoff.next_delay() <= longest
        backoff.reset()


def test_a_loop_is_logged_and_rerun_after_each_error_until_it_returns(caplog):
    errors = [KeyError("second"), OSError("first")]

    async def loop():
        if errors:
            raise errors.pop()

    async def main():
        await supervise("The test's loop", loop)

    asyncio.run(main())
    assert [(one.getMessage(), one.exc_info[0]) for one in caplog.records] == [
        ("The test's loop failed; restarting it", kind) for kind in (OSError, KeyError)
    ]


def test_a_task_that_misses_its_cancellation_is_cancelled_again():
    async def deaf_once():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def main():
        both = asyncio.create_task(first_to_end(deaf_once(), asyncio.sleep(0)))
        return (await asyncio.wait([both], timeout=60))[1]

    assert asyncio.run(main()) == set()
