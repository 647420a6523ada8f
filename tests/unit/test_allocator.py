"""`allocate`: one division of one pool."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskstack.controller.sharing.allocator import Bid, allocate

GPU = {"gpus": 1}


def bids(*keys):
    return [Bid(**{"model": f"m{index}", "requests": GPU, "need": 9} | one) for index, one in enumerate(keys)]


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        pytest.param(4, [{}], [4], id="one alone borrows all"),
        pytest.param(4, [{}, {}], [2, 2], id="equal shares"),
        pytest.param(4, [{"share": 3}, {}], [3, 1], id="weighted shares"),
        pytest.param(6, [{"need": 1, "share": 9}, {}, {"share": 4}], [1, 1, 4], id="unused share is lent"),
        pytest.param(4, [{"model": "a"}, {"model": "a"}, {}], [1, 1, 2], id="more groups gain nothing"),
        pytest.param(4, [{"need": 0, "wanted": 4}, {"need": 3}], [1, 3], id="idle workers come last"),
        pytest.param(4, [{"floor": 3}, {}], [3, 1], id="a floor is kept"),
        pytest.param(2, [{"floor": 2}, {"floor": 1}], [2, 1], id="even beyond the capacity"),
        pytest.param(2, [{}, {"credit": 1}, {"credit": 2}], [0, 1, 1], id="those that are owed most"),
        pytest.param(1, [{"on_turn": 1, "turn_seconds": 60}, {"credit": 29}], [1, 0], id="a turn lasts"),
        pytest.param(1, [{"on_turn": 1, "turn_seconds": 60}, {"credit": 31}], [0, 1], id="and ends"),
        pytest.param(4, [{}, {"requests": {"gpus": 4}, "credit": 1}], [0, 1], id="a large worker's turn"),
        pytest.param(4, [{"overdue": 2}, {}, {}], [0, 1, 1], id="a long task's GPU is not given away"),
        pytest.param(4, [{}, {"need": 3, "awaited": 3}], [4, 0], id="no part of a reservation"),
        pytest.param(4, [{}, {"need": 3, "awaited": 3, "due_since": 0}], [1, 3], id="all of one that is due"),
        pytest.param(
            4,
            [{"need": 3, "awaited": 3, "due_since": 1}, {"need": 3, "awaited": 3, "due_since": 0}],
            [0, 3],
            id="of two that do not both fit, the earlier",
        ),
    ],
)
def test_ceilings(gpus, asked, expected):
    assert allocate({"gpus": gpus}, bids(*asked)).ceilings == expected


def test_each_gets_the_same_part_of_the_resource_that_it_needs_most():
    asked = bids({"requests": {"cpu": 1, "memory": 4}}, {"requests": {"cpu": 4, "memory": 1}})
    assert allocate({"cpu": 16, "memory": 16}, asked).ceilings == [3, 3]


def test_what_the_pool_does_not_limit_is_not_shared():
    assert allocate({"gpus": 1}, bids({"requests": {"cpu": 1}}, {})).ceilings == [9, 1]


CAPACITIES = st.fixed_dictionaries({"gpus": st.integers(1, 12), "cpu": st.integers(4, 40)})
ANY_BIDS = st.lists(
    st.builds(
        Bid,
        model=st.sampled_from("abcdef"),
        requests=st.fixed_dictionaries({"gpus": st.integers(1, 4), "cpu": st.sampled_from([0.1, 1, 2.5, 4])}),
        need=st.integers(0, 8),
        wanted=st.integers(0, 8),
        share=st.sampled_from([0.01, 1, 2, 1000]),
        credit=st.floats(-100, 100),
        on_turn=st.integers(0, 2),
        turn_seconds=st.just(60),
    ),
    max_size=8,
)


def left(capacity, asked, ceilings):
    taken = list(zip(asked, ceilings, strict=True))
    return {name: most - sum(bid.requests[name] * n for bid, n in taken) for name, most in capacity.items()}


@settings(max_examples=200)
@given(CAPACITIES, ANY_BIDS)
def test_all_that_is_given_fits_and_nothing_that_is_needed_stays_empty(capacity, asked):
    ceilings = allocate(capacity, asked).ceilings
    assert min(left(capacity, asked, ceilings).values()) > -1e-6
    room = left(capacity, asked, [min(bid.need, n) for bid, n in zip(asked, ceilings, strict=True)])
    for bid, ceiling in zip(asked, ceilings, strict=True):
        assert 0 <= ceiling <= max(bid.need, bid.wanted)
        assert ceiling >= bid.need or any(room[name] < amount for name, amount in bid.requests.items())


@settings(max_examples=200)
@given(CAPACITIES, ANY_BIDS, st.data())
def test_a_reservation_is_whole_or_nothing(capacity, asked, data):
    due = st.none() | st.integers(0, 3)
    asked = [replace(bid, wanted=bid.need, awaited=bid.need, due_since=data.draw(due)) for bid in asked]
    ceilings = allocate(capacity, asked).ceilings
    assert all(ceiling in (0, bid.need) for bid, ceiling in zip(asked, ceilings, strict=True))


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 9), st.floats(-9, 9)), min_size=1, max_size=8))
def test_each_is_within_one_worker_of_its_weighted_share(gpus, models):
    asked = bids(*({"need": 40, "share": share, "credit": credit} for share, credit in models))
    whole = sum(bid.share for bid in asked)
    for bid, ceiling in zip(asked, allocate({"gpus": gpus}, asked).ceilings, strict=True):
        assert abs(ceiling - gpus * bid.share / whole) < 1 + 1e-6
