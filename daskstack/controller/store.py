"""Where the controller keeps what must outlive it, an `up` and any model. It goes with `destroy`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

# A ConfigMap holds 1 MiB.
LARGEST_ITEM = 900_000


class Store(ABC):
    """Items of bytes on shelves. Names are of lower-case letters, digits and hyphens.

    Every method raises OSError if it is worth trying again.
    """

    @abstractmethod
    def read_all(self, shelf: str) -> AsyncIterator[tuple[str, bytes]]: ...

    @abstractmethod
    async def read(self, shelf: str, name: str) -> bytes | None: ...

    @abstractmethod
    async def write(self, shelf: str, name: str, content: bytes) -> None: ...

    @abstractmethod
    async def delete(self, shelf: str, name: str) -> None:
        """The item may be gone already."""
