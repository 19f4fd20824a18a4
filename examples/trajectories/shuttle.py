"""The space shuttle's re-entry with the greatest cross-range, in feet and with no scaling."""

import numpy as np
from numpy import cos, radians, sin

import octl


def density(x):
    return 0.002378 * np.exp(-x.h / 23800)


def glide(x, u):
    r, a = 20902900 + x.h, np.degrees(u.attack)
    g, push = 0.14076539e17 / r**2, density(x) * x.v**2 / 2 * 2690 / (203000 / 32.174)
    lift = push * (-0.20704 + 0.029244 * a)
    drag = push * (0.07854 - 0.61592e-2 * a + 0.621408e-3 * a**2)
    east = x.v / r * cos(x.climb) * sin(x.heading) / cos(x.latitude)
    return {
        "h": x.v * sin(x.climb),
        "longitude": east,
        "latitude": x.v / r * cos(x.climb) * cos(x.heading),
        "v": -drag - g * sin(x.climb),
        "climb": lift * cos(u.bank) / x.v + cos(x.climb) * (x.v / r - g / x.v),
        "heading": lift * sin(u.bank) / (x.v * cos(x.climb)) + east * sin(x.latitude),
    }


def heating(x, u):
    a = np.degrees(u.attack)
    shape = 1.0672181 - 0.19213774e-1 * a + 0.21286289e-3 * a**2 - 0.10117249e-5 * a**3
    return shape * 17700 * np.sqrt(density(x)) * (1e-4 * x.v) ** 3.07


steep = octl.Real(radians(-89), radians(89))
model = octl.Model(
    glide,
    states={
        "h": octl.Real(lo=0),
        "longitude": octl.Real(),
        "latitude": steep,
        "v": octl.Real(lo=1),
        "climb": steep,
        "heading": octl.Real(),
    },
    controls={
        "attack": octl.Real(radians(-90), radians(90)),
        "bank": octl.Real(radians(-89), radians(1)),
    },
)
problem = octl.Problem(
    model,
    terminal_cost=lambda x: -np.degrees(x.latitude),
    horizon=octl.Free(100, 4000, guess=2000),
    initial=[260000, 0, 0, 25600, radians(-1), radians(90)],
    final={"h": 80000, "v": 2500, "climb": radians(-5)},
)
optimum = -34.14118428

cool = problem.replace(constraints=lambda x, u: heating(x, u) <= 70)
cool_optimum = -30.625474

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
