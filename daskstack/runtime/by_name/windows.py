"""Which calls may go to the scheduler now, so that it never has more than a window of each kind. Pure."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

# Enough for the threads of the largest model, at a few kB of the scheduler's memory each.
DEFAULT_WINDOW = 10_000


@dataclass(eq=False)
class _Window:
    key: Hashable
    function: str
    size: int
    waiting: OrderedDict[int, None] = field(default_factory=OrderedDict)
    sent: int = 0


class Windows:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, _Window] = {}
        self._by_call: dict[int, _Window] = {}
        # Those that may have a call to send, in the order of their turns.
        self._due: OrderedDict[_Window, None] = OrderedDict()
        # By function, the calls that have not been sent.
        self.waiting: Counter[str] = Counter()

    def add(self, call: int, function: str, key: Hashable, size: int) -> None:
        if key not in self._by_key:
            self._by_key[key] = _Window(key, function, size)
        window = self._by_call[call] = self._by_key[key]
        window.waiting[call] = self._due[window] = None
        self.waiting[function] += 1

    def take(self, most: int) -> list[int]:
        taken: list[int] = []
        while self._due and len(taken) < most:
            window, _ = self._due.popitem(last=False)
            while window.waiting and window.sent < window.size:
                if len(taken) == most:
                    self._due[window] = None
                    break
                taken.append(window.waiting.popitem(last=False)[0])
                window.sent += 1
                self.waiting[window.function] -= 1
        return taken

    def remove(self, call: int) -> None:
        """A call has ended, sent or not."""
        if (window := self._by_call.pop(call, None)) is None:
            return
        if call in window.waiting:
            del window.waiting[call]
            self.waiting[window.function] -= 1
        else:
            window.sent -= 1
        if window.waiting:
            self._due[window] = None
        elif not window.sent:
            del self._by_key[window.key]

    def lift(self, call: int) -> None:
        """The size of this call's window was meant for its function."""
        if window := self._by_call.get(call):
            window.size = DEFAULT_WINDOW
