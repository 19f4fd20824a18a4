import control
import numpy as np
import pytest

import octl
from octl.feedback import from_control, jacobians, to_control
from tests.feedback.problems import pendulum


def test_linearisation_matches_the_closed_form_and_finds_the_holding_control():
    linear = octl.linearize(pendulum(), {"theta": 0.5})
    A, B = linear
    np.testing.assert_allclose(A, [[0, 1], [9.81 * np.cos(0.5), -0.1]])
    np.testing.assert_allclose(B, [[0], [1]])
    np.testing.assert_allclose(linear.u, [-9.81 * np.sin(0.5)])


def test_the_linear_model_errs_at_second_order_away_from_rest():
    model, x, u = pendulum(), np.array([1.0, 2.0]), np.array([0.3])
    approximate = octl.linearize(model, x, u).as_model()
    errors = [np.abs(approximate(x + h, u + h) - model(x + h, u + h)).max() for h in (0.02, 0.01)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.02)


def test_along_a_trajectory_and_on_batches():
    t = np.linspace(0, 1, 5)
    path = octl.Trajectory(pendulum(), t, np.column_stack([t, t]), t[:, None])
    A, B = octl.linearize(pendulum(), path)
    np.testing.assert_allclose(A[:, 1, 0], 9.81 * np.cos(t))
    np.testing.assert_array_equal(jacobians(pendulum(), path.x, [0])[0], A)
    assert B.shape == (5, 2, 1)


def test_a_missing_derivative_is_named():
    tank = octl.Model(lambda x, u: u.q - np.sqrt(x.level), states="level", controls="q")
    with pytest.raises(octl.ModelError, match="`level` have no finite derivative at level = 0"):
        octl.linearize(tank, [0], [0])


def test_equilibria_are_found_near_the_guess_and_within_the_bounds():
    assert octl.equilibrium(pendulum(), tau=0, guess={"theta": 3})["theta"] == pytest.approx(np.pi)
    stepped = octl.discretize(pendulum(), 0.1)
    assert octl.equilibrium(stepped, theta=1)["tau"] == pytest.approx(-9.81 * np.sin(1))
    opposed = octl.Model(lambda u: u.a - u.b - 1, states="x", controls={"a": (0, 5), "b": (0, 5)})
    _, (a, b) = octl.equilibrium(opposed)
    assert (a - b, b >= 0) == (pytest.approx(1), True)


@pytest.mark.parametrize("sign", [1, -1])
def test_of_two_mirrored_equilibria_the_one_within_the_bounds_is_found(sign):
    magnet = octl.Model(
        lambda x, u: (x.v, 9.81 - 5e-4 * (x.i / x.z) ** 2, (u.volts - 10 * x.i) / 0.4),
        states=["z", "v", "i"],
        controls={"volts": tuple(sorted([0, 24 * sign]))},
    )
    assert octl.equilibrium(magnet, z=0.006)["i"] == pytest.approx(sign * 0.006 * 19620**0.5)


def test_a_pinned_value_is_never_moved_into_its_bounds():
    with pytest.raises(octl.SolveError, match="`tau` outside its bounds"):
        octl.equilibrium(pendulum(3), tau=5)


@pytest.mark.parametrize(
    ("pinned", "message"),
    [({"omega": 1}, "`theta` changes by 1 a second"), ({"theta": 1}, "`tau` outside its bounds")],
)
def test_no_equilibrium_is_explained(pinned, message):
    with pytest.raises(octl.SolveError, match=message):
        octl.equilibrium(pendulum(3), pinned)


def test_python_control_linearises_the_converted_model_alike():
    theirs = to_control(pendulum()).linearize([0.5, 0], [0], params={"g": 5.0}, eps=1e-8)
    ours = to_control(octl.linearize(pendulum().replace(params={"g": 5}), [0.5, 0], [0]))
    np.testing.assert_allclose(ours.A, theirs.A, atol=1e-6)
    assert (ours.state_labels, ours.input_labels, ours.dt) == (["theta", "omega"], ["tau"], 0)


@pytest.mark.parametrize("dt", [0, 0.1, True])
def test_state_space_systems_come_back_unchanged(dt):
    system = control.ss([[0, 1], [-2, -3]], [[0], [1]], np.eye(2), 0, dt=dt)
    back = to_control(octl.linearize(from_control(system), [0, 0]))
    np.testing.assert_array_equal(np.hstack([back.A, back.B]), np.hstack([system.A, system.B]))
    assert back.dt == dt


def test_transfer_functions_and_nonlinear_systems_convert():
    A, _ = octl.linearize(from_control(control.tf([1], [1, 3, 2])), [0, 0])
    np.testing.assert_allclose(sorted(np.linalg.eigvals(A)), [-2, -1])

    def update(t, x, u, params):
        return np.array([x[1], -params.get("k", 1) * np.sin(x[0]) + u[0]])

    system = control.nlsys(update, None, states=["q", "w"], inputs=["tau"], params={"k": 2.0})
    model = from_control(system).replace(params={"k": 3})
    np.testing.assert_allclose(model([1, 2], [0.5]), [2, 0.5 - 3 * np.sin(1)])
    np.testing.assert_allclose(from_control(to_control(model))([1, 2], [0.5]), model([1, 2], [0.5]))
