import inspect
import pickle

import gymnasium
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import octl
from octl import systems
from tests.systems.robots import slope

LINKS = {"mass1": 1.3, "mass2": 0.7, "length1": 0.9, "center1": 0.4, "center2": 0.35}
LINKS |= {"inertia1": 0.11, "inertia2": 0.05, "damping": 0, "gravity": 9}


def coast(model, start, duration=3):
    idle = np.zeros(model.controls.size)
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12}
    return solve_ivp(lambda t, x: slope(model, x, idle), (0, duration), start, **options).y


def pendulum_energy(theta, omega):
    return (0.3 + 2 * 0.7**2) * omega**2 / 2 + 2 * 9.81 * 0.7 * np.cos(theta)


def cart_pole_energy(x, v, theta, omega):
    pole = v + 0.5 * omega * np.exp(-1j * theta)
    return (v**2 + 0.2 * abs(pole) ** 2 + 0.03 * omega**2) / 2 + 0.2 * 9.81 * 0.5 * np.cos(theta)


def links_energy(theta1, theta2, omega1, omega2):
    first, second, spin = np.exp(1j * theta1), np.exp(1j * (theta1 + theta2)), omega1 + omega2
    moving = 1.3 * (0.4 * omega1) ** 2 + 0.7 * abs(0.9 * first * omega1 + 0.35 * second * spin) ** 2
    depth = (1.3 * 0.4 * first + 0.7 * (0.9 * first + 0.35 * second)).real
    return (moving + 0.11 * omega1**2 + 0.05 * spin**2) / 2 - 9 * depth


def planar_energy(x, y, theta, vx, vy, omega):
    return 0.486 * (9.81 * y + (vx**2 + vy**2) / 2) + 0.00383 * omega**2 / 2


def quadrotor_energy(*x):
    return 0.5 * 9.81 * x[2] + [0.25, 0.25, 0.25, 0.5, 1, 1.25] @ np.square(x[6:])


def jacobi_integral(x, y, z, vx, vy, vz):
    return vx**2 + vy**2 + vz**2 + 0.8**2 * (z**2 - 3 * x**2)


CONSERVED = {
    "double_integrator": ({}, lambda x, v: v**2),
    "pendulum": ({"mass": 2, "length": 0.7, "inertia": 0.3, "damping": 0}, pendulum_energy),
    "cart_pole": ({"inertia": 0.03}, cart_pole_energy),
    "acrobot": (LINKS, links_energy),
    "two_link_arm": (LINKS, links_energy),
    "mountain_car": ({"gravity": 2}, lambda x, v: v**2 / 2 + 2 / 3 * np.sin(3 * x)),
    "van_der_pol": ({"mu": 0}, lambda x1, x2: x1**2 + x2**2),
    "planar_quadrotor": ({}, planar_energy),
    "quadrotor": ({"inertia": (1, 2, 2.5)}, quadrotor_energy),
    "rendezvous": ({"mean_motion": 0.8}, jacobi_integral),
}


@pytest.mark.parametrize("name", CONSERVED)
def test_energy_is_conserved_when_undriven_and_undamped(name):
    parameters, energy = CONSERVED[name]
    model = getattr(systems, name)(**parameters).model
    path = coast(model, np.random.default_rng(1).uniform(0.3, 1, model.states.size))

    assert np.ptp(path, axis=1).max() > 0.5
    assert np.ptp(energy(*path)) < 1e-9


GYMNASIUM = {
    "Pendulum-v1": (
        lambda: systems.pendulum(length=0.5, inertia=1 / 12, damping=0, gravity=10),
        (0.05, "semi-implicit", [3, 6]),
        lambda action: action,
    ),
    "CartPole-v1": (
        lambda: systems.cart_pole(pole_mass=0.1, inertia=0.1 * 0.5**2 / 3, gravity=9.8),
        (0.02, "euler", [2, 3, 3, 5]),
        lambda action: 20 * action - 10,
    ),
    "Acrobot-v1": (systems.acrobot, (0.2, "rk4", [3, 3, 3, 3]), lambda action: action - 1),
    "MountainCarContinuous-v0": (
        systems.mountain_car,
        (1, "semi-implicit", [0.4, 0.06]),
        lambda action: action,
    ),
}


@pytest.mark.parametrize("name", GYMNASIUM)
def test_steps_match_gymnasiums(name):
    problem, (dt, scheme, reach), control = GYMNASIUM[name]
    model = octl.discretize(problem().model, dt, scheme=scheme)
    env, rng = gymnasium.make(name).unwrapped, np.random.default_rng(0)
    env.action_space.seed(0)
    gaps = []
    for x in rng.uniform(-1, 1, (200, len(reach))) * reach:
        env.reset(seed=0)
        env.state, action = x.copy(), env.action_space.sample()
        env.step(action.astype(float) if action.ndim else action)
        gaps.append(model.states.difference(slope(model, x, control(action * 1.0)), env.state))

    # The mountain car keeps its state in single precision.
    assert np.abs(gaps).max() < (1e-7 if "Mountain" in name else 1e-12)


def test_the_pendulum_is_the_one_in_the_manual():
    problem = systems.pendulum()
    theta, omega, tau = np.random.default_rng(0).uniform(-3, 3, (3, 20))
    x, u = np.c_[theta, omega], tau[:, None]

    spin = 9.81 * np.sin(theta) - 0.1 * omega + tau
    cost = 2 * (1 - np.cos(theta)) + 0.1 * omega**2 + 0.1 * tau**2
    assert problem.model(x, u) == pytest.approx(np.c_[omega, spin])
    assert problem.running_cost(0, x, u, problem.model.p, [])[:, 0] == pytest.approx(cost)
    assert (problem.discount_rate, *problem.start) == (0.1, np.pi, 0)


def test_the_quadrotor_obeys_newton_and_euler():
    inertia, rng = np.array([0.002, 0.003, 0.004]), np.random.default_rng(0)
    x, u = rng.uniform(-1, 1, 12), rng.uniform(0, 2, 4)
    f = slope(systems.quadrotor(inertia=inertia).model, x, u)
    now, before, after = (Rotation.from_euler("xyz", (x + h * f)[3:6]) for h in (0, -1e-6, 1e-6))
    hubs = 0.175 * np.array([(1, 0, 0), (0, 1, 0), (-1, 0, 0), (0, -1, 0)])
    torque = u @ np.cross(hubs, [0, 0, 1]) + [0, 0, 0.0245 * (u @ [1, -1, 1, -1])]

    assert (before.inv() * after).as_rotvec() / 2e-6 == pytest.approx(x[9:])
    assert f[6:9] == pytest.approx(now.apply([0, 0, u.sum() / 0.5]) - [0, 0, 9.81])
    assert inertia * f[9:] + np.cross(x[9:], inertia * x[9:]) == pytest.approx(torque)


def test_the_planar_quadrotor_is_the_full_one_rolling():
    flat = systems.planar_quadrotor(mass=0.5, arm=0.175, inertia=0.0023).model
    x, same = np.zeros(12), [1, 2, 3, 7, 8, 9]
    x[same] = np.random.default_rng(0).uniform(-1, 1, 6)

    full = slope(systems.quadrotor().model, x, [0, 2, 0, 1])
    assert slope(flat, x[same], [1, 2]) == pytest.approx(full[same])


def test_cars_drive_circles():
    dubins = octl.simulate(
        systems.dubins_car(speed=2), lambda x: [0.5], initial=[0, -4, 0], duration=5
    )
    bicycle = coast(systems.bicycle(wheelbase=2).model, [0, -4, 0, np.arctan(0.5), 2], 5)

    on_circle = [4 * np.sin(2.5), -4 * np.cos(2.5), 2.5]
    assert dubins.x[-1] == pytest.approx(on_circle, abs=1e-5)
    assert bicycle[:3, -1] == pytest.approx(on_circle)


def test_van_der_pol_reaches_its_cycle_and_reversed_its_origin():
    cycle = coast(systems.van_der_pol().model, [0.1, 0], 40)[0]
    reversed_ = systems.van_der_pol(reverse=True)

    assert cycle.max() == pytest.approx(2.0086, abs=2e-3)
    assert coast(reversed_.model, reversed_.start, 40)[:, -1] == pytest.approx([0, 0], abs=1e-7)


def test_a_drift_free_orbit_closes():
    start = [1, 0, 2, 0, -2 * 0.00113, 0]
    path = coast(systems.rendezvous().model, start, 2 * np.pi / 0.00113)

    assert path[:, -1] == pytest.approx(start, abs=1e-8)
    assert np.ptp(path[1]) == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("name", systems.catalogue)
def test_every_entry_is_ready(name):
    entry = systems.catalogue[name]
    problem = pickle.loads(pickle.dumps(entry.problem()))
    model, (lo, hi) = problem.model, problem.model.states.span

    assert np.isfinite([*lo, *hi, *model.controls.lo, *model.controls.hi]).all()
    assert ((lo <= problem.start) & (problem.start <= hi)).all()
    assert model.draw(None, problem.start, model.controls.hi, model.params).has_data()
    assert (entry.grid is None) == (model.states.size > 4)
    if entry.grid:
        entry.grid.check_fits(model, ("running_cost", problem.running_cost))
        assert entry.grid.size < 310_000


@pytest.mark.parametrize("name", systems.catalogue)
def test_each_constant_is_a_keyword_and_a_parameter_that_acts(name):
    factory = systems.catalogue[name].problem
    model, rng = factory().model, np.random.default_rng(0)
    x, u = rng.uniform(0.2, 1, model.states.size), rng.uniform(0.2, 1, model.controls.size)

    assert model.params.keys() <= inspect.signature(factory).parameters.keys()
    for key, value in model.params.items():
        plant = model.replace(params={key: value + 0.1})
        assert factory(**{key: value + 0.1}).model.params[key] == pytest.approx(value + 0.1)
        # The outer link's length matters only to the drawing.
        assert (slope(plant, x, u) != slope(model, x, u)).any() == (key != "length2")


@pytest.mark.parametrize(
    ("factory", "keywords", "message"),
    [
        (systems.pendulum, {"lenght": 2}, "Did you mean `length`"),
        (systems.cart_pole, {"pole_mass": 0}, "`pole_mass` must be a finite number above 0"),
        (systems.acrobot, {"gravity": -9.8}, "`gravity`"),
        (systems.bicycle, {"max_steering": 30}, "radians"),
        (systems.quadrotor, {"inertia": 0.1}, "three positive moments"),
        (systems.two_link_arm, {"goal": 1}, "two joint angles"),
    ],
)
def test_mistakes_are_named(factory, keywords, message):
    with pytest.raises(octl.ModelError, match=message):
        factory(**keywords)
