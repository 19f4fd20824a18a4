"""Problems with known values, beyond those that every grid method is tested on."""

import numpy as np
from scipy.linalg import solve_continuous_are

from octl import Angle, Free, Model, Problem, Real
from tests.bridge.problems import Case, cart, cubic


def terminal(horizon=2):
    """The cart with cost ∫ a² dt + x(T)²."""
    problem = Problem(
        cart(), running_cost=lambda u: u.a**2, terminal_cost=lambda x: x.x**2, horizon=horizon
    )
    return Case(problem, lambda x: (x[..., 0] + horizon * x[..., 1]) ** 2 / (1 + horizon**3 / 3))


def rotated_cubics(angle=0.5):
    """Two copies of `cubic`, in coordinates turned by `angle`."""
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    model = Model(
        lambda x, u: turn @ (u - (turn.T @ x) ** 3),
        states={"z": Real(span=(-2, 2), size=2)},
        controls=["a", "b"],
    )
    problem = Problem(model, running_cost=lambda x, u: x @ x + u @ u, horizon=np.inf)
    return Case(problem, lambda x: cubic().exact((x @ turn)[..., None]).sum(axis=-1))


def boat():
    """Zermelo's boat in a shear current, with its least time from three places."""
    model = Model(
        lambda x, u: (np.cos(u.heading) - x.y, np.sin(u.heading)),
        states={"x": Real(span=(-3, 7)), "y": Real(span=(-3, 3))},
        controls={"heading": Angle()},
    )
    problem = Problem(model, running_cost=1, horizon=Free(), final={"x": 0, "y": 0})
    places = np.array([[3.66, -1.86], [1, 0], [1, -0.5]])
    return problem, places, np.array([5.45786526, 0.96388911, 1.35549888])


def bounded_line():
    """A cost that falls towards a bound of the state, which is also the grid's edge."""
    model = Model(lambda u: u.a, states={"x": Real(-1, 1)}, controls={"a": Real(-1, 1)})
    problem = Problem(model, running_cost=lambda x: x.x, horizon=np.inf, discount_rate=1)
    return Case(problem, lambda x: x[..., 0] - 1 + np.exp(-1 - x[..., 0]))


def random_regulator(seed):
    """Two states and one control, with little or no discount, on a box off the origin."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, 2)), rng.normal(size=2)
    q, r = 10 ** rng.uniform(-1, 1, 2), 10 ** rng.uniform(-1, 1)
    rate, lo = [0, 1e-3, 1e-2, 0][seed % 4], -rng.uniform(1, 3, 2)
    hi = rng.uniform(1, 3, 2) if seed % 3 else -lo
    model = Model(
        lambda x, u: [a[i, 0] * x.x + a[i, 1] * x.y + b[i] * u.a for i in (0, 1)],
        states={name: Real(span=(lo[i], hi[i])) for i, name in enumerate("xy")},
        controls={"a": Real()},
    )
    problem = Problem(
        model,
        running_cost=lambda x, u: q[0] * x.x**2 + q[1] * x.y**2 + r * u.a**2,
        horizon=np.inf,
        discount_rate=rate,
    )
    p = solve_continuous_are(a - rate / 2 * np.eye(2), b[:, None], np.diag(q), [[r]])
    return Case(problem, lambda x: np.einsum("...i,ij,...j", x, p, x))


def merton():
    """Consumption and investment, as a cost. The best choice is (1.6, 0.13)."""
    model = Model(
        lambda x, u: (0.03 + 0.05 * u.risky - u.spent) * x.w,
        states={"w": Real(0, np.inf, span=(0, 8))},
        controls={"risky": Real(), "spent": Real(0, np.inf)},
        noise=lambda x, u: 0.25 * u.risky * x.w,
    )
    problem = Problem(
        model,
        running_cost=lambda x, u: -2 * np.sqrt(u.spent * x.w),
        horizon=np.inf,
        discount_rate=0.1,
    )
    return Case(problem, lambda x: -2 * np.sqrt(x[..., 0] / 0.13))
