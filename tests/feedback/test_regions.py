import numpy as np
import pytest

import octl
from octl import LQR, Model, Problem, Real, solve
from octl.feedback import level_set
from tests.feedback.problems import slider, upright


def regulator(model, about=None):
    problem = Problem(model, running_cost=lambda x, u: x @ x + u @ u, horizon=np.inf)
    return problem, solve(problem, LQR(about))


def test_both_regions_of_a_cubic_plant_match_the_closed_form():
    # K = P = 1, so x' = x³ − x, whose basin is |x| < 1.
    problem, solution = regulator(Model(lambda x, u: x.x**3 + u.a, states="x", controls="a"))
    x = np.linspace(-1.95, 1.95, 40)
    region = octl.region_of_attraction(problem, solution, {"x": x})
    np.testing.assert_array_equal(region.inside, np.abs(x) < 1)
    assert 0.98 < region.level_set.level <= 1
    assert not region.level_set.proved
    assert region.plot().get_xlabel() == "x"


def test_a_linear_level_set_is_proved_and_touches_the_nearest_limit():
    _, solution = regulator(slider(v=Real(-9, 9), a=Real(-1, 2)), [0, 0])
    inner, K, P = level_set(solution), solution.gain[0], solution.riccati
    assert inner.proved
    assert inner.level == pytest.approx(1 / (K @ np.linalg.solve(P, K)))
    assert level_set(regulator(slider())[1]).level == np.inf


@pytest.mark.parametrize("dt", [None, 0.05])
def test_the_pendulums_level_set_lies_within_its_simulated_basin(dt):
    problem = upright(3)
    grid = octl.Grid(problem.model, theta=40, omega=(-3, 3, 31))
    region = octl.region_of_attraction(problem, solve(problem, LQR(dt=dt)), grid, duration=5)
    within = region.level_set.contains(region.starts)
    assert 5 < within.sum() < region.inside.sum() < grid.size / 2
    assert region.inside[within].all()
    legend = region.plot().get_legend().get_texts()
    assert "estimated" in legend[1].get_text()


def test_any_policy_and_a_model_without_controls():
    model = Model(lambda x: (x @ x - 1) * x, states=["a", "b", "c"])
    axis = np.linspace(-1.2, 1.2, 7)
    region = octl.region_of_attraction(model, None, dict.fromkeys("abc", axis), goal=[0, 0, 0])
    np.testing.assert_array_equal(region.inside, np.linalg.norm(region.starts, axis=-1) < 1)
    assert region.plot("a", "c").get_ylabel() == "c"


def test_an_mpc_that_turns_infeasible_is_outside():
    model = slider(x=Real(-2, 2), a=Real(-1, 1))
    problem = Problem(model, running_cost=lambda x, u: x @ x + u @ u, horizon=np.inf)
    solution = solve(problem, octl.MPC(0.25, 12))
    region = octl.region_of_attraction(problem, solution, [[0, 1], [0, 3]], duration=10)
    assert region.inside.tolist() == [True, False]


def test_another_plant_gets_a_level_set_of_its_own_or_none():
    problem = upright(5, discount_rate=3)
    solution, starts = solve(problem, LQR()), np.random.default_rng(0).uniform(-0.5, 0.5, (300, 2))
    region = octl.region_of_attraction(problem, solution, starts, plant={"g": 9})
    within = region.level_set.contains(starts)
    assert within.any()
    assert region.inside[within].all()
    # The discount leaves the gain on the angle at 10.55, too weak for this gravity.
    assert level_set(solution, plant={"g": 12}).level == 0


def test_the_curve_that_is_drawn_is_the_edge_of_the_level_set():
    inner = level_set(regulator(slider(a=Real(-1, 1)))[1])
    curve = inner.plot().lines[0].get_xydata()
    assert inner.contains(0.999 * curve).all()
    assert not inner.contains(1.001 * curve).any()
