"""Small problems that the feedback tests share."""

import numpy as np

from octl import Angle, Model, Problem, Real

FREE = Real()


def _slide(x, u):
    return x.v, u.a


def _swing(x, u, p):
    return x.omega, p.g * np.sin(x.theta) - 0.1 * x.omega + u.tau


def slider(x=FREE, v=FREE, a=FREE):
    """The double integrator."""
    return Model(_slide, states={"x": x, "v": v}, controls={"a": a})


def pendulum(limit=np.inf):
    """Upright at θ = 0."""
    states, controls = {"theta": Angle(), "omega": Real()}, {"tau": Real(-limit, limit)}
    return Model(_swing, states=states, controls=controls, params={"g": 9.81})


def upright(limit=np.inf, **changes):
    def cost(x, u):
        return 2 * (1 - np.cos(x.theta)) + 0.1 * x.omega**2 + 0.1 * u.tau**2

    return Problem(pendulum(limit), **{"running_cost": cost, "horizon": np.inf} | changes)


def linear(A, B, Q, R, N=None, *, dt=None, noise=None, **rest):
    A, B, Q, R = (np.array(matrix, float) for matrix in (A, B, Q, R))
    n, m = B.shape
    N = np.zeros((n, m)) if N is None else N
    model = Model(
        lambda x, u: A @ x + B @ u,
        states=[f"x{i}" for i in range(n)],
        controls=[f"u{i}" for i in range(m)],
        dt=dt,
        noise=noise,
    )

    def cost(x, u):
        return x @ Q @ x + u @ R @ u + 2 * (x @ N @ u)

    return Problem(model, running_cost=cost, **{"horizon": np.inf} | rest)


def random_matrices(seed, n, m):
    """A, B, Q, R and N, with a positive definite cost."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n + m, n + m))
    W = root @ root.T + np.eye(n + m)
    A, B = rng.normal(size=(n, n)) / np.sqrt(n), rng.normal(size=(n, m))
    return A, B, W[:n, :n], W[n:, n:], W[:n, n:]
