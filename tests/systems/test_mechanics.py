import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octl
from octl.systems import cart_pole, from_energy
from tests.systems.robots import slope

numbers = st.floats(-3, 3)


@given(st.tuples(numbers, numbers, numbers, numbers), numbers, st.floats(0.1, 3))
def test_the_cart_pole_follows_from_its_energies(state, force, mass):
    def kinetic(x, p):
        across, up = x.v + 0.5 * x.omega * np.cos(x.theta), 0.5 * x.omega * np.sin(x.theta)
        return (x.v**2 + p.m * (across**2 + up**2) + 0.02 * x.omega**2) / 2

    model = from_energy(
        kinetic,
        lambda x, p: p.m * 9.81 * 0.5 * np.cos(x.theta),
        coordinates={"x": octl.Real(), "theta": octl.Angle()},
        rates=["v", "omega"],
        controls=["force"],
        forces=lambda x, u: {"x": u.force - 0.3 * x.v, "theta": -0.1 * x.omega},
        params={"m": 1},
    ).replace(params={"m": mass})
    ready = cart_pole(pole_mass=mass, inertia=0.02, cart_damping=0.3, pole_damping=0.1).model
    state, order = np.array(state), [0, 2, 1, 3]

    assert slope(model, state[order], force) == pytest.approx(slope(ready, state, force)[order])


def test_energies_may_depend_on_time():
    # A pendulum whose pivot shakes up and down feels the shaking as gravity.
    def kinetic(t, x):
        return (x.q_dot**2 + 2 * x.q_dot * np.sin(x.q) * 3 * np.cos(5 * t)) / 2

    model = from_energy(kinetic, lambda x: -9.81 * np.cos(x.q), coordinates=["q"])

    assert model([0.4, 2], t=0.7)[1] == pytest.approx((15 * np.sin(3.5) - 9.81) * np.sin(0.4))


def test_a_vector_coordinate_takes_one_control_each_and_a_potential_may_hold_rates():
    model = from_energy(
        lambda x: x.q_dot @ x.q_dot,
        lambda x: -3 * x.q[0] * x.q_dot[1],
        coordinates={"q": octl.Real(size=2)},
        controls={"f": octl.Real(size=2)},
    )

    assert slope(model, [5, 6, 1, 2], [10, 20]) == pytest.approx([1, 2, 8, 8.5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kinetic": lambda x: x.a_dot**2 + x.b**2}, "motion of `b` is zero or negative"),
        ({"kinetic": lambda x: x.a_dot**2 - x.b_dot**2}, "motion of `b` is zero or negative"),
        ({"kinetic": lambda x: (x.a_dot + x.b_dot) ** 2}, "motion of `a`, `b`"),
        ({"kinetic": lambda q, qd: qd @ qd}, "arguments bind by name"),
        ({"controls": ["f"]}, "Say how `f` act"),
        ({"forces": {"c": 1}}, "no coordinate `c`"),
        ({"forces": [1]}, "must return 2 forces"),
        ({"rates": ["v"]}, "needs one rate"),
        ({"rates": ["b", "v"]}, "`b` names both"),
        ({"dt": 0.1}, "discretize"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(octl.ModelError, match=message):
        from_energy(**{"kinetic": lambda x: x[2:] @ x[2:], "coordinates": ["a", "b"]} | changes)
