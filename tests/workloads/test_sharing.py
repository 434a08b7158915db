"""Max-min fairness, on cases that are worked out by hand."""

import pytest

from sim.workloads._sharing import Flow, Need, Sharing


def _link(share, weight=1):
    return Need({"link": (share, weight)})


@pytest.mark.parametrize(
    ("needs", "paces"),
    [
        ([{0: _link(0.5)}, {0: _link(0.5)}], [1, 1]),
        ([{0: _link(1)}, {0: _link(0.2)}], [0.8, 1]),
        ([{0: _link(1, 3)}, {0: _link(1)}], [0.75, 0.25]),
        # The first is held to a third at place 0, so the last gets the rest of place 1.
        (
            [{0: _link(1), 1: _link(1)}, {0: _link(1)}, {0: _link(1)}, {1: _link(1)}],
            [1 / 3, 1 / 3, 1 / 3, 2 / 3],
        ),
        # The same, with two resources of one place.
        (
            [
                {0: Need({"link": (1, 1), "memory": (1, 1)})},
                {0: _link(1, 2)},
                {0: Need({"memory": (1, 1)})},
            ],
            [1 / 3, 2 / 3, 2 / 3],
        ),
    ],
)
def test_paces_are_max_min_fair_and_recover(needs, paces):
    sharing, flows = Sharing(), [Flow(dict(each)) for each in needs]
    for flow in flows:
        sharing.add(flow)
    sharing.settle()
    assert [flow.pace for flow in flows] == pytest.approx(paces)
    for flow in flows[1:]:
        sharing.remove(flow, list(flow.needs))
    sharing.settle()
    assert flows[0].pace == 1
