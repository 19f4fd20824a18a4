"""Games with known answers."""

import numpy as np

import octl


def braking(push=0.0, carts=1, horizon=np.inf):
    """Carts must keep within walls at ±1, with a force of 1 against a disturbance of `push`."""
    model = octl.Model(
        lambda x, u, d: (x.v, u.a + d.w),
        states={"x": octl.Real(span=(-2, 2), size=carts), "v": octl.Real(span=(-2, 2), size=carts)},
        controls={"a": octl.Real(-1, 1, size=carts)},
        disturbances={"w": octl.Real(-push, push, size=carts)},
    )
    return octl.Reachability(model, stay=lambda x: abs(x.x) <= 1, horizon=horizon)


def braking_margin(states, push=0.0):
    x, v = np.split(states, 2, axis=-1)
    return (1 - np.maximum(abs(x), abs(x + v * abs(v) / (2 * (1 - push))))).min(axis=-1)


def air3d():
    """An evader and a pursuer at equal speeds, in the evader's frame (Mitchell, 2005)."""
    model = octl.Model(
        lambda x, u, d: (
            -5 + 5 * np.cos(x.psi) + u.turn * x.y,
            5 * np.sin(x.psi) - u.turn * x.x,
            d.chase - u.turn,
        ),
        states={"x": octl.Real(), "y": octl.Real(), "psi": octl.Angle()},
        controls={"turn": (-1, 1)},
        disturbances={"chase": (-1, 1)},
    )
    game = octl.Reachability(model, avoid=lambda x: np.hypot(x.x, x.y) <= 5, horizon=2.8)
    return game, octl.Grid(model, x=(-6, 20, 51), y=(-10, 10, 40), psi=(0, 2 * np.pi, 50))
