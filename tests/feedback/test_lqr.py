import control
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octl
from octl import LQR, Model, Problem, Real, solve
from octl.feedback import riccati_step
from tests.feedback.problems import linear, pendulum, random_matrices, slider, upright

SLIDE = [[0, 1], [0, 0]], [[0], [1]]


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 3), st.sampled_from([None, 0.1]))
def test_gains_equal_python_controls(seed, n, m, dt):
    matrices = random_matrices(seed, n, m)
    K, P, poles = (control.dlqr if dt else control.lqr)(*matrices)
    solution = solve(linear(*matrices, dt=dt), LQR())
    np.testing.assert_allclose(solution.gain, K, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(solution.riccati, P, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(np.poly(solution.poles), np.poly(poles), rtol=1e-6, atol=1e-8)
    assert not solution.caveats


def test_riccati_steps_converge_to_the_stationary_gain():
    A, B, Q, R, N = random_matrices(1, 3, 2)
    P = np.zeros((3, 3))
    for _ in range(200):
        K, P = riccati_step(A, B, Q, R, P, N)
    np.testing.assert_allclose(K, control.dlqr(A, B, Q, R, N)[0], atol=1e-10)


def test_finite_horizon_matches_the_closed_form():
    solution = solve(linear([[0]], [[1]], [[1]], [[1]], horizon=2, initial=[3]), LQR())
    t = np.linspace(0, 2, 41)
    np.testing.assert_allclose(solution.gain_at(t)[:, 0, 0], np.tanh(2 - t), atol=1e-9)
    assert abs(solution.cost - 9 * np.tanh(2)) <= solution.error
    assert solution.gain.shape == (len(solution.times), 1, 1)


@pytest.mark.parametrize("dt", [None, 0.1])
@pytest.mark.parametrize("horizon", [np.inf, 3])
def test_the_value_is_the_simulated_cost_with_drift_linear_terms_and_a_discount(dt, horizon):
    model = Model(lambda x, u: (x.v, u.a - x.x - 2), states=["x", "v"], controls="a")
    problem = Problem(
        model,
        running_cost=lambda x, u: (x.x - 1) ** 2 + x.v**2 + 0.5 * u.a**2 + 0.2 * x.v * u.a,
        terminal_cost=0 if horizon == np.inf else lambda x: 4 * (x.x - 2) ** 2,
        horizon=horizon,
        discount_rate=0.7,
        initial=[3, -1],
    )
    problem = octl.discretize(problem, dt) if dt else problem
    solution = solve(problem, LQR())
    run = octl.simulate(problem, solution.policy, duration=min(horizon, 40))
    assert run.cost == pytest.approx(solution.cost, rel=1e-6)
    assert solution.value([3, -1]) == pytest.approx(solution.cost)
    if dt and horizon == 3:
        assert solve(problem, octl.ILQR()).cost == pytest.approx(solution.cost, rel=1e-10)


def test_a_moving_reference_gives_the_collocated_optimum():
    problem = Problem(
        slider(),
        running_cost=lambda t, x, u: 20 * (x.x - np.sin(2 * t)) ** 2 + u.a**2,
        horizon=4,
        initial=[1, 0],
    )
    assert solve(problem, LQR()).cost == pytest.approx(solve(problem).cost, rel=1e-6)


def test_additive_noise_adds_its_closed_form_cost():
    noisy = linear([[0]], [[1]], [[1]], [[1]], noise=0.5, horizon=2, initial=[0])
    assert solve(noisy, LQR()).cost == pytest.approx(0.25 * np.log(np.cosh(2)))
    P = (np.sqrt(5) - 1) / 2
    assert solve(noisy.replace(horizon=np.inf, discount_rate=1), LQR()).cost == pytest.approx(P / 4)
    assert solve(noisy.replace(horizon=np.inf), LQR()).error is None


def test_a_sampled_design_is_that_of_the_exactly_discretised_problem():
    problem = linear([[0, 1], [3, -400]], [[0], [400]], np.eye(2), [[1]], discount_rate=0.3)
    exact = solve(octl.discretize(problem, 0.1, scheme="exact"), LQR())
    sampled = solve(problem, LQR(dt=0.1))
    np.testing.assert_allclose(sampled.gain, exact.gain, rtol=1e-7)
    assert sampled.policy.period == 0.1


def test_a_limited_pendulum_saturates_wraps_and_claims_no_optimum():
    solution = solve(upright(3), LQR())
    K = control.lqr([[0, 1], [9.81, -0.1]], [[0], [1]], np.diag([1, 0.1]), 0.1)[0]
    np.testing.assert_allclose(solution.gain, K, rtol=1e-9)
    np.testing.assert_allclose(
        solution.policy([[1, 0], [2 * np.pi + 0.01, 0]]), [[-3], -K[:, 0] / 100]
    )
    assert (solution.error, solution.cost) == (None, None)
    assert "saturate" in repr(solution)
    assert len(solution.plot()) == 3


def test_the_default_point_is_where_the_cost_is_least():
    problem = upright(running_cost=lambda x, u: 1 + np.cos(x.theta) + u.tau**2)
    assert solve(problem, LQR()).states(0)[0] == pytest.approx(np.pi)


def test_a_given_point_is_held_with_given_weights():
    solution = solve(upright(), LQR({"theta": 1}, Q={"theta": 10}, R=1))
    run = octl.simulate(upright(), solution.policy, initial=[0.8, 0], duration=20)
    np.testing.assert_allclose(run.x[-1], [1, 0], atol=1e-6)


def test_a_state_that_costs_nothing_is_left_alone():
    solution = solve(linear(*SLIDE, np.diag([0, 4]), [[1]]), LQR())
    np.testing.assert_allclose(solution.gain, [[0, 2]], atol=1e-7)
    assert "costs nothing" in solve(linear([[1]], [[1]], [[0]], [[1]]), LQR()).caveats[0]


@pytest.mark.parametrize(
    ("problem", "method", "message"),
    [
        (linear([[1, 0], [0, 1]], [[0], [1]], np.eye(2), [[1]]), LQR(), "stabilised.*`x0`"),
        (linear([[2, 0], [0, 1]], [[0], [1]], np.eye(2), [[1]], dt=1), LQR(), "stabilised.*`x0`"),
        (linear([[0, 1], [-1, 0]], [[0], [1]], np.zeros((2, 2)), [[1]]), LQR(), "does not see"),
        (linear(*SLIDE, np.eye(2), [[0]]), LQR(), "no quadratic term in `u0`"),
        (upright(), LQR([0, 1]), "not an equilibrium.*`theta` changes by 1"),
        (upright(), LQR([1, 0], control=[0]), "not an equilibrium.*`omega`"),
        (upright(3), LQR([1, 0]), "`tau` outside its bounds"),
        (upright(), LQR([np.pi, 0]), "curves downwards in `theta`"),
        (upright(), LQR(Q=[1, 2, 3]), "`Q` has shape"),
        (upright(horizon=1, final=[0, 0]), LQR([0, 0]), "cannot handle a `final`"),
    ],
)
def test_faults_are_named(problem, method, message):
    with pytest.raises(octl.ModelError, match=message):
        solve(problem, method)


def test_a_cost_with_no_minimum_is_reported():
    problem = linear([[0]], [[1]], [[1]], [[1]], horizon=10, terminal_cost=lambda x: -5 * x @ x)
    with pytest.raises(octl.SolveError, match=r"no limit before t = 9\.797"):  # 10 − atanh(1/5)
        solve(problem, LQR())


def test_state_constraints_are_never_passed_over_in_silence():
    problem = Problem(
        slider(v=Real(-1, 1)), running_cost=lambda x, u: x @ x + u @ u, horizon=np.inf
    )
    with pytest.raises(octl.UnsupportedError, match="bounds on states"):
        solve(problem, LQR())
    near = solve(problem.replace(initial=[1, 0]), LQR([0, 0]))
    assert "bounds on states" in near.caveats[0]
    with pytest.raises(octl.UnsupportedError, match=r"cannot enforce.*v"):
        solve(problem.replace(initial=[9, 0]), LQR([0, 0]))


def test_tracking_gains_solve_the_riccati_equation_along_the_path():
    from scipy.integrate import solve_ivp

    t = np.linspace(0, 2, 21)
    path = octl.Trajectory(pendulum(), t, np.column_stack([t, t**0]), t[:, None])
    solution = solve(upright(horizon=2), LQR(path, Q=1, R=2, Qf=3))

    def slope(t, P):
        A, P = np.array([[0, 1], [9.81 * np.cos(t), -0.1]]), P.reshape(2, 2)
        return -(A.T @ P + P @ A - np.outer(P[1], P[1]) / 2 + np.eye(2)).ravel()

    P = solve_ivp(slope, (2, 0), [3, 0, 0, 3], rtol=1e-10, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(solution.gain[0, 0], P[2:] / 2, rtol=1e-5)


@pytest.mark.parametrize("dt", [None, 0.02])
@pytest.mark.parametrize("cost", ["effort", "time"])
def test_any_trajectory_is_tracked_in_one_call_and_its_end_is_held(cost, dt):
    ends = {"initial": [np.pi, 0], "final": [0, 0]}
    if cost == "effort":
        problem = upright(12, running_cost=lambda u: u.tau**2, horizon=2, **ends)
    else:
        problem = upright(12, running_cost=1, horizon=octl.Free(guess=1), **ends)
    best = solve(problem)
    tracker = solve(problem, LQR(best, dt=dt))
    wrong = {"plant": {"g": 10.2}, "duration": 6, "initial": [np.pi + 0.05, 0]}
    free = problem.replace(horizon=6, final=None)
    assert np.abs(octl.simulate(free, tracker.policy, **wrong).x[-1]).max() < 1e-3
    assert np.abs(octl.simulate(free, best.trajectory.policy, **wrong).x[-1]).max() > 0.1


def test_a_solution_survives_saving(tmp_path):
    solution = solve(upright(3, horizon=1), LQR())
    octl.save(solution, tmp_path / "lqr.octl")
    loaded = octl.load(tmp_path / "lqr.octl")
    assert loaded.policy([0.1, 0], 0.5) == solution.policy([0.1, 0], 0.5)


def test_noise_at_each_step_adds_its_closed_form_cost():
    # x⁺ = x + u + w. From the end, P is 0, 1 and 3/2, and each step's noise costs σ² P.
    noisy = linear([[1]], [[1]], [[1]], [[1]], dt=1, noise=0.5, horizon=3, initial=[0])
    assert solve(noisy, LQR()).cost == pytest.approx(0.25 * (1 + 1.5))
    fading = solve(noisy.replace(horizon=2, discount_rate=np.log(2)), LQR())
    assert fading.cost == pytest.approx(0.25 / 2)


def test_the_cost_of_noise_under_a_short_hold_nears_that_of_continuous_feedback():
    noisy = linear([[0]], [[1]], [[1]], [[1]], noise=0.5, discount_rate=1)
    assert solve(noisy, LQR(dt=1e-3)).value([0]) == pytest.approx((np.sqrt(5) - 1) / 8, rel=2e-3)
