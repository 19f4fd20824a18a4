"""The slide of quickest descent, which is a cycloid. y points down."""

import numpy as np

import octl

G = 9.80665

model = octl.Model(
    lambda x, u: (x.v * np.sin(u.theta), x.v * np.cos(u.theta), G * np.cos(u.theta)),
    states=["x", "y", "v"],
    controls={"theta": octl.Real(0, np.pi)},
)
problem = octl.Problem(
    model,
    running_cost=1,
    horizon=octl.Free(0.1, 10, guess=2),
    initial={"x": 0, "y": 0, "v": 0},
    final={"x": 10, "y": 5},
)
guess = {"theta": 1}
optimum = 1.801603122453  # From the cycloid's equations.

if __name__ == "__main__":
    best = octl.solve(problem, octl.Collocation(guess=guess))
    print(best)
    best.plot()
