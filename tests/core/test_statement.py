import math
import pickle
import random

import casadi as ca
import numpy as np
import pytest

import octl
from octl import Feature

A = np.array([[2.0, 1], [0.5, 3]])
EXPRESSIONS = {
    "unpacking": lambda x, u: [b - a for a, b in [x, x[::-1]]],
    "quadratic form": lambda x, u: [x @ A @ x, u @ u],
    "matrix product": lambda x, u: A @ x + np.ones((2, 2)) @ u,
    "where and clip": lambda x, u: np.where(x > 0, np.clip(u, -0.1, [0.1, 0.2]), abs(x) % 0.3),
    "extremes": lambda x, u: [np.max(x), np.maximum(x, u).min()],
    "logic": lambda x, u: 1.0 * ((x > 0) & ~(u > 0) | (x < -1)),
    "solve": lambda x, u: np.linalg.solve(np.array([[2 + x[0] ** 2, x[1]], [0.1, 3]]), u),
    "inverse": lambda x, u: np.linalg.inv(octl.array([[x[0], 1], [u[0], 3]])) @ [1, 2],
    "norms": lambda x, u: [np.linalg.norm(x), np.linalg.norm(u, 1) + np.linalg.norm(x, np.inf)],
    "stacking": lambda x, u: np.concatenate([x, [1.0], u])[1:4:2] + np.stack([x, u]).mean(axis=0),
    "cross": lambda x, u: np.cross(np.append(x, 1), np.hstack([u, 2]))[:2],
    "object arrays": lambda x, u: np.sin(np.array([x[0], u[1]])) * x[1],
    "tables": lambda x, u: [np.interp(x[0], [-1, 0, 2], [3, 1, 2]), np.polyval([1, 2, 3], u[0])],
    "angles": lambda x, u: octl.wrap(10 * x) + np.arctan2(x, u),
    "outer": lambda x, u: np.diag(np.outer(x, u)) + np.sum(x**2) + np.zeros_like(x),
}


def cart(dynamics=lambda x, u: (x.v, u.a), **changes):
    arguments = {"states": {"x": octl.Real(-2, 2), "v": octl.Real()}, "controls": ["a"]}
    return octl.Model(dynamics, **arguments | changes)


@pytest.mark.parametrize("function", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_tracing_agrees_with_numpy(function):
    model = octl.Model(function, states=["p", "q"], controls={"u": octl.Real(size=2)})
    x, u = np.random.default_rng(0).normal(size=(2, 9, 2))
    expected = [function(*pair) for pair in zip(x, u, strict=True)]
    np.testing.assert_allclose(model(x, u), expected, atol=1e-13)


def test_casadi_functions_names_and_dicts():
    def dynamics(u, p, t, x, gain=2):
        return {"T": ca.sin(x.size) * u.shape + gain * t, "size": (p.M @ x)[0] + ca.sumsqr(x)}

    model = octl.Model(dynamics, states=["size", "T"], controls=["shape"], params={"M": A})
    np.testing.assert_allclose(model([1, 2], [3], t=5), [4 + 5, 3 * math.sin(1) + 10])


def test_a_casadi_function_stands_in_for_a_python_one():
    x, u = ca.MX.sym("x", 2), ca.MX.sym("u")
    spline = ca.interpolant("s", "bspline", [np.arange(6.0)], np.arange(6.0) ** 2)
    model = cart(ca.Function("f", [x, u], [ca.vertcat(x[1], spline(u))]))
    np.testing.assert_allclose(model([0, 1], [2.5]), [1, 6.25])


def store_in_zeros(x, u):
    slope = np.zeros(2)
    slope[0] = x.v
    return slope


@pytest.mark.parametrize(
    ("dynamics", "message"),
    [
        (lambda x, u: (x.v, math.sin(x.x)), "np.sin, not math.sin"),
        (lambda x, u: (x.v, math.cos(ca.sin(x.x))), "np.sin, not math.sin"),
        (store_in_zeros, "np.zeros"),
        (lambda x, u: (x.v, 1 if x.x > 0 else 0), "np.where"),
        (lambda x, u: (x.v, max(ca.sin(x.x), 0)), "np.maximum"),
        (lambda x, u: (x.vv, u.a), "Did you mean `v`"),
        (lambda x, u: (x.v,), "2 derivatives, for `x`, `v`, but returned 1"),
        (lambda x, u: None, "`return`"),
        (lambda state, u: state, "`state`"),
        (lambda x, u: (x.v, np.nan), "NaN"),
        (lambda x, u: (x.v, ca.SX.sym("k")), "`k`"),
        (lambda x, u: np.linalg.inv(np.array([[x.v, 1], [1, x.x]]))[0], "octl.array"),
    ],
)
def test_traps_in_the_dynamics_are_explained(dynamics, message):
    with pytest.raises(octl.ModelError, match=message):
        cart(dynamics)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"controls": {"a": octl.Real(3, -3)}}, "`a`.*wrong way round"),
        ({"controls": {"a": octl.Real(np.nan)}}, "`a`.*NaN"),
        ({"controls": {"a": octl.Real}}, "`a` must be octl.Real"),
        ({"controls": ["v"]}, "`v` names more than one"),
        ({"params": {"m": np.nan}}, "`m`"),
        ({"params": {"m": octl.Free(0, 1, guess=2)}}, "`m`"),
        ({"noise": [1, 2, 3]}, "`noise`"),
        ({"dt": 0}, "`dt`"),
    ],
)
def test_wrong_models_are_named(changes, message):
    with pytest.raises(octl.ModelError, match=message):
        cart(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial": {"x": 3}}, "initial `x`, 3, is outside"),
        ({"initial": {"X": 0}}, "Did you mean `x`"),
        ({"final": {"v": (1, 0)}}, "`v`.*wrong way round"),
        ({"initial": {"v": np.nan}}, "`v`"),
        ({"horizon": -1}, "`horizon`"),
        ({"horizon": np.inf, "final": {"x": 0}}, "no end"),
        ({"running_cost": lambda x: x**2}, "one number"),
        ({"terminal_cost": lambda x, u: u.a}, "`u`"),
        ({"constraints": lambda x: [x.x - 1]}, "comparisons"),
        ({"constraints": lambda x: 0 <= x.x <= 1}, "one by one"),
        ({"discount_rate": -1}, "`discount_rate`"),
    ],
)
def test_wrong_problems_are_named(changes, message):
    with pytest.raises(octl.ModelError, match=message):
        octl.Problem(cart(), **{"horizon": 1} | changes)


def test_sets_read_comparisons_unions_and_absolute_values():
    def constraints(x, u):
        return [abs(u.a) <= 2, octl.any_of(x.x >= 1, (x.v < 0) & (x.x <= -1)), x.v * u.a == 1]

    found = octl.Problem(cart(), horizon=1, constraints=constraints).constraints
    at = 0, [-1.5, -0.2], [0.5], [], []
    np.testing.assert_allclose(found.clauses(*at), [1.5, 2.5, 0.2, -1.1])
    assert found.equalities == (False, False, False, True)
    assert found.margin(*at) == pytest.approx(-1.1)


def test_features_see_through_steps():
    problem = octl.Problem(
        cart(lambda t, x, u: (x.v, u.a * (t > 1))),
        horizon=octl.Free(),
        final=[0, 0],
        constraints=[lambda u: np.floor(u.a) <= 1, lambda x: x.v <= 1],
    )
    names = "PROBLEM TIME_VARYING FREE_HORIZON FINAL_ARRIVAL STATE_BOUNDS"
    names += " STATE_CONSTRAINTS CONTROL_CONSTRAINTS"
    assert problem.features == {Feature[name] for name in names.split()}


def test_replace_and_pickle_keep_the_meaning():
    model = cart(lambda x, u, p: (x.v, u.a / p.m + p.g), params={"m": 2, "g": 1})
    problem = octl.Problem(model, running_cost=lambda x, p: p.m * x.v, horizon=1)
    heavy = pickle.loads(pickle.dumps(problem.replace(params={"m": 4})))
    np.testing.assert_allclose(heavy.model([0, 3], [2]), [3, 1.5])
    assert heavy.running_cost(0, [0, 3], [0], heavy.model.p, []) == 12

    swapped = model.replace(states=["v", "x"])
    np.testing.assert_allclose(swapped([3, 0], [2]), [2, 3])
    with pytest.raises(octl.ModelError, match="parameter `mass`"):
        model.replace(params={"mass": 1})
    with pytest.raises(TypeError):
        model.params["m"] = 1


@pytest.mark.parametrize("size", [1, 3])
def test_a_variable_of_any_size_can_be_joined(size):
    model = octl.Model(
        lambda x, u: np.diff(np.concatenate([x.q, u])),
        states={"q": octl.Real(size=size)},
        controls=["end"],
    )
    assert model(np.arange(size), [9]).tolist() == [1] * (size - 1) + [10 - size]


def test_random_draws_are_not_frozen_silently():
    rng = np.random.default_rng(0)
    draws = (
        lambda x: x + rng.normal(),
        lambda x: x + np.random.randn(),  # noqa: NPY002
        lambda x: x + random.gauss(0, 1),
    )
    for dynamics in draws:
        with pytest.raises(octl.ModelError, match="draws random numbers"):
            octl.Model(dynamics, states=["x"])
    gain = rng.normal()
    assert octl.Model(lambda x: gain * x, states=["x"])([1], []) == [gain]
