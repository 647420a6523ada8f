"""How much code may be sent, and the error for more."""

import heapq
from collections.abc import Mapping

from daskstack.errors import CodeError

MOST_BYTES = 32 * 2**20
MOST_FILES = 10_000
_MOST_LISTED = 10


def fits(size: int, count: int) -> bool:
    return size <= MOST_BYTES and count <= MOST_FILES


def too_large(sizes: Mapping[str, int], cause: str) -> CodeError:
    """A path in `sizes` that ends in "/" is a folder that was too large to count."""
    largest = heapq.nsmallest(_MOST_LISTED, sizes, key=lambda path: (path[-1] != "/", -sizes[path], path))
    rows = [f"  {'many files' if path[-1] == '/' else _amount(sizes[path]):>10}  {path}" for path in largest]
    is_partial = any(path[-1] == "/" for path in sizes)
    counted = f"{_amount(sum(sizes.values()))} in {len(sizes):,} file{'s' * (len(sizes) != 1)}"
    total = "too many files to count" if is_partial else counted
    return CodeError(
        "\n".join(
            [
                f"Your code is too large to send: {total}, and the limit is {_amount(MOST_BYTES)} and "
                f"{MOST_FILES:,} files. {cause} The largest:",
                *rows,
                "List what workers do not need in .gitignore, and put large files in the image or a bucket. "
                'Or name what to send with code=["src/my_package"], or send nothing with code=False.',
            ]
        )
    )


def _amount(size: int) -> str:
    unit, name = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB") if size >= 2**10 else (1, "B")
    return f"{size / unit:,.1f}".removesuffix(".0") + f" {name}"
