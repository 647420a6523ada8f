"""Which images to pull onto the nodes that placeholders hold. Pure: the time is passed in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# Each takes the node's disk, which its workers need for spills.
MOST_IMAGES = 4
# A pull that takes longer no longer holds up the node's next one.
PATIENCE_SECONDS = 120
# Until a pod that its node turned down is made again.
RETRY_SECONDS = 60


@dataclass(frozen=True)
class Pull:
    node: str
    # A digest of a worker's images, and of the secrets that they are pulled with.
    images: str
    # The kubelet itself retries one that is "failing".
    state: Literal["pulling", "pulled", "failing", "refused"]
    since: float


def plan_pulls(
    wanted: Mapping[str, Sequence[str]], in_use: Iterable[str], pulls: Mapping[str, Pull], now: float
) -> tuple[list[tuple[str, str]], list[str]]:
    """The pulls to begin, as (node, images), and the names of those to remove.

    `wanted` has the awake models' images for each warm node, the most recently woken first. `in_use` has
    those of all awake models. A node pulls one at a time, so that a worker's own pull is never far back in
    its kubelet's queue.
    """
    begin: list[tuple[str, str]] = []
    kept: set[str] = set()
    for node, queue in wanted.items():
        names = {pull.images: name for name, pull in pulls.items() if pull.node == node}
        is_busy = any(_is_under_way(pulls[name], now) for name in names.values())
        taken = 0
        for images in dict.fromkeys(queue):
            if taken == MOST_IMAGES:
                break
            if (name := names.get(images)) is None:
                begin += [] if is_busy else [(node, images)]
                is_busy = True
            elif pulls[name].state != "refused" or now - pulls[name].since < RETRY_SECONDS:
                kept.add(name)
            # A broken image takes no disk, and so no other's place.
            taken += name is None or pulls[name].state != "failing"
    # The worker that has taken a placeholder's place may be waiting for this very pull.
    in_use = set(in_use)
    kept |= {name for name, pull in pulls.items() if pull.state == "pulling" and pull.images in in_use}
    return begin, sorted(pulls.keys() - kept)


def _is_under_way(pull: Pull, now: float) -> bool:
    return pull.state == "pulling" and now - pull.since < PATIENCE_SECONDS
