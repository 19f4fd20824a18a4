"""Goddard's rocket in feet and slugs, with its three arcs stated as phases."""

import numpy as np

import octl

G, EXHAUST, FULL = 32.174, 1580.9425279876559, 193.044


def drag(x):
    return 5.49153484923381e-5 * x.v**2 * np.exp(-x.h / 23800)


def phase(least, most, **conditions):
    model = octl.Model(
        lambda x, u: (x.v, (u.thrust - drag(x)) / x.m - G, -u.thrust / EXHAUST),
        states=["h", "v", "m"],
        controls={"thrust": octl.Real(least, most)},
    )
    return octl.Problem(model, horizon=octl.Free(guess=15), **conditions)


problem = octl.Phases(
    [
        phase(FULL, FULL, initial={"h": 0, "v": 0, "m": 3}),
        phase(0, FULL, constraints=lambda x: x.m * G == (1 + x.v / EXHAUST) * drag(x)),
        phase(0, 0, final={"m": 1}, terminal_cost=lambda x: -x.h),
    ]
)
guess = {"h": [0, 18000], "v": 500, "m": [3, 1], "thrust": 100}
optimum = -18550.871864

if __name__ == "__main__":
    best = octl.solve(problem, octl.Collocation(guess=guess))
    print(best)
    best.plot()
