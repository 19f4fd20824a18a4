"""Problems from other fields, in natural units. Those in KNOWN give (problem, guess, cost)."""

import numpy as np
from scipy import sparse
from scipy.optimize import brentq, linprog

from octl import Free, Model, Problem, Real

DAY = 86400


def savings():
    """Dollars and years. With logarithmic utility, spending grows at interest less impatience."""
    rate, rho, years, wealth, wage = 0.04, 0.03, 40, 5e4, 6e4
    model = Model(lambda x, u: rate * x.w + wage - u.c, states=["w"], controls={"c": Real(lo=0)})
    problem = Problem(
        model, running_cost=lambda u: -np.log(u.c), horizon=years, discount_rate=rho,
        initial=[wealth], final={"w": (0, np.inf)},
    )  # fmt: skip
    annuity = -np.expm1(-rho * years) / rho
    first = (wealth - wage * np.expm1(-rate * years) / rate) / annuity
    growth = (rate - rho) * (annuity - years * np.exp(-rho * years)) / rho
    return problem, None, -np.log(first) * annuity - growth


def endowment():
    """With the utility −1/c, the share (ρ + r) / 2 is spent each year, for ever."""
    model = Model(
        lambda x, u: 0.04 * x.w - u.c, states={"w": Real(lo=0)}, controls={"c": Real(lo=0)}
    )
    problem = Problem(
        model, running_cost=lambda u: 1 / u.c, horizon=np.inf, discount_rate=0.03, initial=[1e6]
    )
    return problem, None, 1 / (0.035**2 * 1e6)


def ramsey():
    """When risk aversion equals capital's share, consumption is proportional to capital."""
    a, wear, rho = 0.3, 0.05, 0.03
    model = Model(
        lambda x, u: x.k**a - wear * x.k - u.c, states={"k": Real(lo=0)}, controls={"c": Real(lo=0)}
    )
    problem = Problem(
        model, running_cost=lambda u: -(u.c ** (1 - a)) / (1 - a), horizon=np.inf,
        discount_rate=rho, initial=[1],
    )  # fmt: skip
    return problem, None, -(((rho + wear * (1 - a)) / a) ** -a) * (1 / (1 - a) + 1 / rho)


def oil_field():
    """Hotelling's rule: the marginal profit grows at the rate of interest until none is left."""
    a, b, r, stock = 100, 1e-7, 0.05, 1e10
    model = Model(lambda u: -u.q, states={"s": Real(lo=0)}, controls={"q": Real(lo=0)})
    problem = Problem(
        model, running_cost=lambda u: b * u.q**2 / 2 - a * u.q, horizon=np.inf, discount_rate=r,
        initial=[stock],
    )  # fmt: skip
    end = brentq(lambda t: a / b * (t + np.expm1(-r * t) / r) - stock, 1, 200)
    return problem, None, -((a * np.expm1(-r * end)) ** 2) / (2 * b * r)


def fishery():
    """Let the stock grow to half its capacity, then take the greatest sustainable yield."""
    model = Model(
        lambda x, u: 0.5 * x.n * (1 - x.n / 1e6) - u.e * x.n, states=["n"], controls={"e": (0, 1)}
    )
    problem = Problem(
        model, running_cost=lambda x, u: -u.e * x.n, horizon=20, initial=[2e5], final=[5e5]
    )
    return problem, None, -(20 - 2 * np.log(4)) * 1.25e5


def battery():
    """Joules and watts. It sells first, buys round the trough, sells round the peak, buys last."""
    model = Model(lambda u: u.P, states={"E": Real(0, 3.6e7)}, controls={"P": Real(-5e3, 5e3)})
    problem = Problem(
        model, running_cost=lambda t, u: u.P * (0.2 - 0.1 * np.sin(2 * np.pi * t / DAY)) / 3.6e6,
        horizon=DAY, initial=[3.6e7], final=[3.6e7],
    )  # fmt: skip
    return problem, None, -12 * (2 * np.sin(np.pi / 12) - 1 + np.cos(np.pi / 6)) / np.pi


def lift():
    """Limits on speed, acceleration and jerk, all of which are reached."""
    states = {"s": Real(), "v": Real(-2, 2), "a": Real(-1, 1)}
    model = Model(lambda x, u: (x.v, x.a, u.j), states=states, controls={"j": Real(-1.3, 1.3)})
    problem = Problem(model, running_cost=1, horizon=Free(), initial=[0, 0, 0], final=[20, 0, 0])
    return problem, None, 20 / 2 + 2 / 1 + 1 / 1.3


def spin():
    """A qubit flipped in some nanoseconds by two pulses, each half a turn about a tilted axis."""
    w = 2 * np.pi * 1e7
    model = Model(
        lambda x, u: (-w * x.y, w * x.x - u.drive * x.z, u.drive * x.y),
        states=["x", "y", "z"],
        controls={"drive": Real(-2 * w, 2 * w)},
    )
    problem = Problem(model, running_cost=1, horizon=Free(), initial=[0, 0, 1], final=[0, 0, -1])
    return problem, None, 2 * np.pi / (w * 5**0.5)


KNOWN = [savings, endowment, ramsey, oil_field, fishery, battery, lift, spin]


def epidemic():
    """People, days and dollars, from a hundred cases among 300 million."""

    def spread(x, u):
        new = 0.5 * (1 - u.distancing) * x.S * x.I / 3e8
        return -new, new - x.E / 5, x.E / 5 - x.I / 7, x.I / 7

    return Problem(
        Model(spread, states=["S", "E", "I", "R"], controls={"distancing": Real(0, 0.7)}),
        running_cost=lambda x, u: 2e3 * x.I + 2e10 * u.distancing**2,
        horizon=300,
        initial=[3e8, 100, 10, 0],
    )


def house(steps=2000):
    """Heating at a varying price, and its optimum by the midpoint rule as a linear program."""

    def outside(t):
        return 273 + 5 * np.sin(2 * np.pi * t / DAY)

    def price(t):
        return (0.2 + 0.1 * np.cos(2 * np.pi * t / DAY)) / 3.6e6

    model = Model(
        lambda t, x, u: (u.P - 250 * (x.T - outside(t))) / 2e7,
        states={"T": Real(292, 297)},
        controls={"P": Real(0, 1e4)},
    )
    problem = Problem(model, running_cost=lambda t, u: u.P * price(t), horizon=DAY, initial=[293])
    h = DAY / steps
    t, shape = h * (np.arange(steps) + 0.5), (steps, steps + 1)
    balance = sparse.diags([125 - 2e7 / h, 125 + 2e7 / h], [0, 1], shape)
    found = linprog(
        np.append(np.zeros(steps + 1), 1e6 * h * price(t)),
        A_eq=sparse.hstack([balance, -sparse.eye(steps)]),
        b_eq=250 * outside(t),
        bounds=[(293, 293)] + [(292, 297)] * steps + [(0, 1e4)] * steps,
    )
    return problem, found.fun / 1e6
