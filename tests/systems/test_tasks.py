"""The ready problems are worth solving, and their spans and grids hold the answers."""

import numpy as np
import pytest

import octl
from octl.systems import catalogue, dubins_car


def test_the_dubins_car_takes_a_quarter_turn_and_a_straight():
    assert octl.solve(dubins_car()).cost == pytest.approx(np.pi / 2 + 0.5, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, entry in catalogue.items() if not entry.nodes])
def test_vehicles_arrive_within_their_spans(name):
    problem = catalogue[name].problem()
    x, (lo, hi) = octl.solve(problem).trajectory.x, problem.model.states.span

    assert np.abs(x[-1]).max() < 0.02
    assert ((lo <= x) & (x <= hi)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, entry in catalogue.items() if entry.nodes])
def test_each_grid_gives_a_policy_that_beats_doing_nothing(name):
    entry = catalogue[name]
    problem = entry.problem()
    policy = octl.solve(problem, octl.Bridge(entry.grid, octl.ValueIteration())).policy
    idle = np.zeros(problem.model.controls.size)

    run = octl.simulate(problem, policy)
    assert run.status == "ok"
    assert run.cost < 0.9 * octl.simulate(problem, lambda x: idle, duration=30, dt=1).cost
