"""The reservations of a scheduler's jobs."""

from collections.abc import Collection


class Reservations:
    def held(self, group: str) -> int:
        """The instances of the reservations that have begun."""
        return 0

    def awaited(self, group: str) -> int:
        """The instances of the reservation that is next."""
        return 0

    @property
    def addresses(self) -> Collection[str]:
        """Those of the workers that must not be drained."""
        return ()
