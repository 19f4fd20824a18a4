"""Betts's Alp rider: a stiff, unstable system that must clear four narrow peaks."""

import numpy as np

import octl

A = np.array([[-10, 0, 0, 0], [0, -2, 0, 0], [0, 0, -3, 5], [0, 0, 5, -3]])
B = np.array([[1, 1], [1, 2], [1, -1], [1, 3]])
PEAKS = [(3, 3, 12), (3, 6, 10), (3, 10, 6), (8, 15, 4)]  # Height, time and sharpness.


def terrain(t):
    return 0.01 + sum(height * np.exp(-sharp * (t - at) ** 2) for height, at, sharp in PEAKS)


model = octl.Model(
    lambda x, u: A @ x + B @ u, states={"x": octl.Real(size=4)}, controls={"u": octl.Real(size=2)}
)
problem = octl.Problem(
    model,
    running_cost=lambda x, u: 100 * x @ x + 0.01 * u @ u,
    constraints=lambda t, x: x @ x >= terrain(t),
    horizon=20,
    initial=[2, 1, 2, 1],
    final=[2, 3, 1, -2],
)
optimum = 2030.85433

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
