"""Swing a telescopic arm in least time. Its three controls switch five times in all."""

import numpy as np

import octl


def arm(x, u):
    inertia = ((5 - x.rho) ** 3 + x.rho**3) / 3
    return x.rates, u.push / 5, u.turn / (inertia * np.sin(x.phi) ** 2), u.lift / inertia


model = octl.Model(
    arm,
    states={
        "rho": octl.Real(0, 5),
        "theta": octl.Real(-np.pi, np.pi),
        "phi": octl.Real(0, np.pi),
        "rates": octl.Real(size=3),
    },
    controls={name: octl.Real(-1, 1) for name in ("push", "turn", "lift")},
)
problem = octl.Problem(
    model,
    running_cost=1,
    horizon=octl.Free(0.1, 50, guess=10),
    initial={"rho": 4.5, "theta": 0, "phi": np.pi / 4, "rates": 0},
    final={"rho": 4.5, "theta": 2 * np.pi / 3, "phi": np.pi / 4, "rates": 0},
)
optimum = 9.140911746

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
