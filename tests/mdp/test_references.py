"""Published problems. The values were computed apart from octl, by two methods each."""

import numpy as np
import pytest

import octl
from octl import MDP, mdp
from tests.mdp.cases import PLANNERS, TAXI

planners = pytest.mark.parametrize("planner", PLANNERS.values(), ids=PLANNERS)


def solve(problem, planner):
    return octl.solve(problem, planner.replace(tol=1e-9))


@planners
def test_jump_world(planner):
    values = solve(mdp.jump_world(), planner).values
    assert values[:5] == pytest.approx(
        [21.977485, 24.419428, 21.977485, 19.419428, 17.477485], abs=5e-7
    )
    assert values[1] == pytest.approx(10 / (1 - 0.9**5), abs=1e-9)


def test_jump_world_at_random():
    top = mdp.evaluate(mdp.jump_world(), "uniform")[:5]
    assert top == pytest.approx([3.308996, 8.789292, 4.427619, 5.322368, 1.492179], abs=5e-7)


@planners
def test_four_by_three(planner):
    plan = solve(mdp.four_by_three(), planner)
    rows = [0.811558, 0.867808, 0.917808, 1], [0.761558, 0.660274, -1]
    assert plan.values == pytest.approx(
        [*rows[0], *rows[1], 0.705308, 0.655308, 0.611416, 0.387925], abs=5e-7
    )
    assert [plan.at((2, j))[1] for j in range(4)] == ["up", "left", "left", "left"]
    assert [plan.at(cell)[1] for cell in [(0, 0), (0, 2), (1, 2)]] == ["right", "right", "up"]


@planners
def test_gambler(planner):
    plan = solve(mdp.gambler(), planner)
    known = [0.00206562, 0.16, 0.4, 0.40309844, 0.64, 0.96433297]
    assert plan.values[[1, 25, 50, 51, 75, 99]] == pytest.approx(known, abs=6e-9)
    assert (plan.ties.sum(axis=1) > 1).sum() == 72
    assert np.flatnonzero(plan.ties[51]).tolist() == [1, 49]
    assert np.flatnonzero(plan.ties[64]).tolist() == [11, 14, 36]


def test_car_rental():
    rental = mdp.car_rental()
    plan = octl.solve(rental, octl.PolicyIteration(policy=rental.action_labels.index(0)))
    values, moved = zip(*map(plan.at, [(0, 0), (10, 10), (20, 0), (0, 20), (20, 20)]), strict=True)
    assert values == pytest.approx(
        [421.414063, 574.948324, 554.947706, 567.768509, 636.989607], abs=5e-7
    )
    assert moved == (0, 0, 5, -4, 0)
    assert plan.changes.tolist() == [318, 272, 79, 8, 0]
    assert octl.solve(rental).values == pytest.approx(plan.values, abs=1e-6)


@planners
@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("FrozenLake-v1", [0.06889090, 0.54202593, 14 / 17]),
        ("FrozenLake8x8-v1", [0.00641111, 0.41464036, 1]),
        ("CliffWalking-v1", [-7.45813417, -12.24789770, -13]),
        (TAXI, [-1.26332310, 6.32746431, 7.93]),
    ],
)
def test_gymnasium_tables(planner, name, known):
    table = MDP.from_gymnasium(name, 0.5)
    for discount, value in zip([0.9, 0.99, 1], known, strict=True):
        plan = solve(table.replace(discount=discount), planner)
        assert plan.initial_value == pytest.approx(value, abs=6e-9)
        assert mdp.evaluate(plan.mdp, plan) == pytest.approx(plan.values, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "steps", "value"),
    [("FrozenLake-v1", 100, 0.74419029), ("FrozenLake8x8-v1", 200, 0.91322015)],
)
def test_frozen_lake_within_its_step_limit(name, steps, value):
    plan = octl.solve(MDP.from_gymnasium(name, 1, horizon=steps))
    assert plan.values[0] == pytest.approx(value, abs=5e-9)


def test_cliff_walk_is_gymnasiums():
    ours, theirs = mdp.cliff_walk(0.99), MDP.from_gymnasium("CliffWalking-v1", 0.99)
    assert octl.solve(ours).q == pytest.approx(octl.solve(theirs).q)


@planners
def test_forest(planner):
    for discount, known in (0.9, [26.244, 29.484, 33.484]), (0.96, [74.6496, 78.1056, 82.1056]):
        plan = octl.solve(mdp.forest(3, discount), planner)
        assert np.abs(plan.values - known).max() <= plan.error + 1e-13 <= 1e-6
        assert not plan.actions.any()


def test_large_forest():
    assert octl.solve(mdp.forest(100_000, 0.99)).values[0] == pytest.approx(47.11792702, abs=1e-6)


@planners
def test_river_swim(planner):
    plan = octl.solve(mdp.river_swim(), planner)
    known = [6137.9315, 7214.7615, 8839.4525, 10931.7974, 13547.1048, 16795.5590]
    assert plan.values == pytest.approx(known, abs=5e-5)
    assert plan.actions.all()


def test_river_swim_in_the_long_run():
    plan = octl.solve(mdp.river_swim(discount=1), mdp.AverageReward())
    assert plan.gain == pytest.approx(668.80734, abs=5e-6)
    assert plan.actions.all()
