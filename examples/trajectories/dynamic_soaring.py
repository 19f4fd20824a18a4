"""The weakest wind shear in which an albatross can fly a closed loop without flapping."""

import numpy as np
from numpy import cos, radians, sin

import octl

MASS, G = 5.6, 32.2  # Slugs, and feet per second squared.


def pressure(x):
    return 0.002378 * 45.09703 * x.v**2 / 2


def soar(x, u, p):
    lift, drag = pressure(x) * u.lift / MASS, pressure(x) * (0.00873 + 0.045 * u.lift**2) / MASS
    gust, level = p.shear * x.v * sin(x.climb), x.v * cos(x.climb)
    return (
        level * sin(x.heading) + p.shear * x.h,
        level * cos(x.heading),
        x.v * sin(x.climb),
        -drag - G * sin(x.climb) - gust * cos(x.climb) * sin(x.heading),
        (lift * cos(u.bank) - G * cos(x.climb) + gust * sin(x.climb) * sin(x.heading)) / x.v,
        (lift * sin(u.bank) - gust * cos(x.heading)) / level,
    )


def load_limits(x, u):
    load = pressure(x) * u.lift / (MASS * G)
    return [load >= -2, load <= 5]


model = octl.Model(
    soar,
    states={
        "x": octl.Real(-1500, 1500),
        "y": octl.Real(-1000, 1000),
        "h": octl.Real(0, 1000),
        "v": octl.Real(10, 350),
        "climb": octl.Real(radians(-75), radians(75)),
        "heading": octl.Real(radians(-225), radians(225)),
    },
    controls={"lift": octl.Real(0, 1.5), "bank": octl.Real(radians(-75), radians(75))},
    params={"shear": octl.Free(guess=0.08)},
)
problem = octl.Problem(
    model,
    terminal_cost=lambda p: p.shear,
    horizon=octl.Free(10, 30, guess=24),
    initial={"x": 0, "y": 0, "h": 0},
    final={"x": 0, "y": 0, "h": 0},
    constraints=load_limits,
    boundary=lambda x, x0: [x.v == x0.v, x.climb == x0.climb, x.heading == x0.heading + 2 * np.pi],
)
guess = {"v": 150, "heading": [0, 2 * np.pi], "lift": 0.5, "bank": radians(45)}
optimum = 0.0635870

if __name__ == "__main__":
    best = octl.solve(problem, octl.Collocation(guess=guess))
    print(best)
    best.plot()
