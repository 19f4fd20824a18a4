"""Goddard's rocket, without dimensions: full thrust, a singular arc, then a coast to the top."""

import numpy as np

import octl


def rocket(x, u):
    drag = 310 * x.v**2 * np.exp(-500 * (x.h - 1))
    return x.v, (u.thrust - drag) / x.m - 1 / x.h**2, -2 * u.thrust


model = octl.Model(
    rocket,
    states={"h": octl.Real(lo=1), "v": octl.Real(lo=0), "m": octl.Real(0.6, 1)},
    controls={"thrust": octl.Real(0, 3.5)},
)
problem = octl.Problem(
    model,
    terminal_cost=lambda x: -x.h,
    horizon=octl.Free(0.01, 1, guess=0.2),
    initial={"h": 1, "v": 0, "m": 1},
    final={"m": 0.6},
)
guess = {"thrust": 1.75}
optimum = -1.012836918

if __name__ == "__main__":
    best = octl.solve(problem, octl.Collocation(guess=guess))
    print(best)
    best.plot()
