"""A limit on bytes, to which each charge returns its own when it is dropped."""


class Budget:
    def __init__(self, size: int) -> None:
        self.left = size

    def charge(self, size: int) -> "Charge | None":
        return Charge(self, size) if size <= self.left else None


class Charge:
    def __init__(self, budget: Budget, size: int) -> None:
        self._budget, self._size = budget, size
        budget.left -= size
        # Those that last as long as this one.
        self.others: list[Charge] = []

    def __del__(self) -> None:
        self._budget.left += self._size
