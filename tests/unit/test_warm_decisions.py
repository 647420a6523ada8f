"""How many placeholders awake models get, and which images are pulled onto their nodes."""

import pytest

from daskstack.controller.warm import MOST_IMAGES, PATIENCE_SECONDS, RETRY_SECONDS, Pull, plan_pulls
from daskstack.protocol.warm import Claim, Room, placeholders

ROOMS = {
    "small": Room("gpu", "family", {"cpu": 1000, "memory": 4}),
    "large": Room("gpu", "family", {"cpu": 2000, "memory": 8}),
    "wide": Room("gpu", "family", {"cpu": 4000, "memory": 4}),
    "elsewhere": Room("other", "other family", {"cpu": 8000, "memory": 16}),
}


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([], {}),
        ([("small", 1, 4)] * 60, {"small": 1}),
        ([("small", 1, 4), ("small", 3, 4)], {"small": 3}),
        # No room is kept that nobody could use.
        ([("small", 1, 0), ("small", 1, -2)], {}),
        ([("small", 3, 2)], {"small": 2}),
        ([("small", 3, 1)] * 2, {"small": 2}),
        ([("small", 3, 0), ("small", 1, 9)], {"small": 1}),
        # A larger placeholder serves smaller workers, but only where they may run.
        ([("small", 1, 4), ("large", 1, 4)], {"large": 1}),
        ([("small", 3, 4), ("large", 1, 4)], {"large": 1, "small": 2}),
        ([("small", 1, 4), ("large", 1, 0)], {"small": 1}),
        ([("small", 2, 1), ("large", 2, 1)], {"large": 1, "small": 1}),
        ([("wide", 1, 4), ("large", 1, 4), ("small", 2, 4)], {"large": 1, "wide": 1}),
        ([("small", 1, 4), ("elsewhere", 1, 4)], {"small": 1, "elsewhere": 1}),
        ([("not made yet", 1, 4)], {}),
    ],
)
def test_models_share_placeholders(claims, expected):
    assert placeholders(ROOMS, (Claim(*one) for one in claims)) == dict.fromkeys(ROOMS, 0) | expected


def plan(queue, now=0, **states):
    pulls = {images: Pull("node", images, state, 0) for images, state in states.items()}
    begin, remove = plan_pulls({"node": queue}, queue, pulls, now)
    return [images for _, images in begin], remove


def test_a_node_pulls_one_image_at_a_time_in_order():
    assert plan("aab") == (["a"], [])
    assert plan("aab", a="pulling") == ([], [])
    assert plan("aab", a="pulled") == (["b"], [])
    assert plan("aab", a="pulled", b="pulled") == ([], [])


def test_nodes_pull_side_by_side():
    pulls = {"pod": Pull("one", "a", "pulling", 0)}
    assert plan_pulls({"one": "ab", "two": "ab"}, "ab", pulls, 0) == ([("two", "a")], [])


def test_a_broken_or_hanging_pull_holds_up_no_other():
    assert plan("ab", a="failing") == plan("ab", a="refused") == (["b"], [])
    assert plan("ab", PATIENCE_SECONDS, a="pulling") == (["b"], [])
    assert plan("ab", RETRY_SECONDS, a="refused", b="pulled") == ([], ["a"])


def test_only_the_latest_images_are_pulled_and_a_broken_one_takes_no_place():
    queue = [f"image{index}" for index in range(60)]
    pulled = dict.fromkeys(queue[:MOST_IMAGES], "pulled")
    assert plan(queue, **pulled) == ([], [])
    assert plan(["new", *queue], **pulled) == (["new"], [queue[MOST_IMAGES - 1]])
    assert plan(queue, **pulled | {"image0": "failing"}) == ([queue[MOST_IMAGES]], [])


def test_a_pull_outlives_its_placeholder_only_while_a_worker_may_wait_for_it():
    pulls = {state: Pull("node", state, state, 0) for state in ("pulling", "pulled", "failing")}
    assert plan_pulls({}, pulls, pulls, 0) == ([], ["failing", "pulled"])
    assert plan_pulls({}, [], pulls, 0) == ([], ["failing", "pulled", "pulling"])
