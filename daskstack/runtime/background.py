"""The event loop on which blocking calls talk to a stack, so that they also work in a notebook's own loop."""

import asyncio
import functools
import selectors
import threading


@functools.cache
def loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a forked child lacks its parent's threads."""
    # Not epoll, which a fork shares: a child that dropped an inherited socket would unregister its parent's.
    loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
    threading.Thread(target=loop.run_forever, name="daskstack", daemon=True).start()
    return loop
