import numpy as np
import pytest

import octl
from octl import ModelError, mdp


def test_a_slip_goes_to_either_side_and_a_wall_holds():
    world = mdp.gridworld(". # .\n. S ~\n. . G", slip=0.2, step=-1, bump=-5, rewards={"~": -10})
    start, up = world.index((1, 1)), world.action_labels.index("up")
    row = world.matrices()[up].toarray()[start]
    assert {world.state_labels[s]: row[s] for s in row.nonzero()[0]} == {
        (1, 0): 0.1,
        (1, 1): 0.8,
        (1, 2): 0.1,
    }
    assert world.rewards[start, up] == pytest.approx(0.8 * -5 + 0.1 * -1 + 0.1 * -11)


def test_inventory_orders_as_the_newsvendor_does():
    costs = {"price": 2, "unit_cost": 0.5, "order_cost": 0, "holding_cost": 0}
    plan = octl.solve(mdp.inventory(4, range(5), discount=0, **costs))
    # The third item sells with chance 0.3 and the fourth with 0.1, against a cost of a quarter.
    assert plan.at(0) == (pytest.approx(2 * (0.9 + 0.6 + 0.3) - 1.5), 3)


def test_garnet_is_seeded_and_has_distinct_successors():
    first, second = (mdp.garnet(6, 3, 4, rng=1).transitions.toarray() for _ in range(2))
    assert np.array_equal(first, second)
    assert ((first > 0).sum(axis=1) == 4).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mdp.gridworld("S.\n..G"), "one length"),
        (lambda: mdp.gridworld("S.X"), "has `X`"),
        (lambda: mdp.gridworld("S.G", exits={"G": 1, "H": -1}), "no `H`"),
        (lambda: mdp.gridworld("S.G", slip=2), "probability"),
        (lambda: mdp.garnet(3), "only 3 states"),
        (lambda: mdp.inventory(demand=[0.5, 0.4]), "sum to 0.9"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ModelError, match=message):
        build()
