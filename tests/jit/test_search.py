"""The search's last part, on a step whose every move frees one byte."""

import operator
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from jax_offload._schedule import search

BUDGET = 5


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8, unique=True), st.integers(0, 4))
def test_the_room_that_a_last_move_leaves_goes_to_the_dearest_moves(costs, room):
    def estimate(made):
        needs = BUDGET - room + len(costs) - len(made)
        timeline = SimpleNamespace(seconds=sum(made))
        return SimpleNamespace(choices=made, needs=needs, timeline=timeline, link_bytes=0)

    budget = SimpleNamespace(
        device_bytes=BUDGET,
        needs=lambda x: x.needs,
        fits=lambda x: x.needs <= BUDGET,
        overfills_the_host=lambda *_: False,
    )
    step = SimpleNamespace(estimate=estimate, costs=SimpleNamespace(link_rate=1))
    *earlier, last = (search._Move(x, operator.or_) for x in [*({x} for x in costs), set()])
    point = search.Point.first(step, estimate(set(costs)))
    found = search.Search._without_needless(
        SimpleNamespace(step=step), set(), earlier, last, point, budget
    )
    assert found.estimate.choices == set(sorted(costs, reverse=True)[room:])
