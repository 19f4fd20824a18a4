"""Swing a pole up on a cart with least effort. The angle is zero when it hangs."""

import numpy as np

import octl

CART, BOB, LENGTH, G = 1, 0.3, 0.5, 9.81


def cartpole(x, u):
    s, c = np.sin(x.theta), np.cos(x.theta)
    mass, pull = CART + BOB * s**2, u.force + LENGTH * BOB * s * x.omega**2
    forward = (pull + BOB * G * c * s) / mass
    return x.v, x.omega, forward, -(pull * c + (CART + BOB) * G * s) / (LENGTH * mass)


model = octl.Model(
    cartpole,
    states={"x": octl.Real(-2, 2), "theta": octl.Angle(), "v": octl.Real(), "omega": octl.Real()},
    controls={"force": octl.Real(-20, 20)},
)
problem = octl.Problem(
    model,
    running_cost=lambda u: u.force**2,
    horizon=2,
    initial=[0, 0, 0, 0],
    final=[1, np.pi, 0, 0],
)
optimum = 58.80766746

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
