"""What was learned, as an ordinary `Problem`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import casadi as ca
import numpy as np

from octl.core.model import Model
from octl.core.problem import Problem
from octl.core.runge_kutta import RK4
from octl.core.space import Box, Space
from octl.core.variables import Angle, Real
from octl.learn.model_based.region import Region
from octl.learn.model_based.regressors import Fit, Regressor
from octl.learn.model_based.world import World
from octl.learn.source import Source

_CORRECTIONS = 2


def unbounded(states: Space, box: Box) -> Space:
    """The same states with `box` for their spans, and no bounds."""
    variables = {
        name: states[name] if isinstance(states[name], Angle) else Real(span=(box.lo[i], box.hi[i]))
        for name in states
        for i in [states.places[name]]
    }
    return Space.of("state", variables)


def sampled(controls: Space) -> Space:
    """The same controls, bounded by the spans over which they were tried."""
    variables = {
        name: v
        if isinstance(v, Angle)
        else Real(*(end[controls.places[name]] for end in controls.span))
        for name, v in controls.items()
    }
    return Space.of("control", variables)


def stepped(source: Source, x: ca.SX, change: ca.SX) -> ca.SX:
    """The next state. An environment's bounds stop it, whereas a problem's are constraints."""
    after = x + change
    return after if source.task else ca.fmin(ca.fmax(after, source.states.lo), source.states.hi)


def rate_of(discount: float, dt: float) -> float:
    return abs(math.log(discount)) / dt


def identified(
    source: Source, world: World, discount: float, regressor: Regressor, rng: np.random.Generator
) -> Problem:
    """The learned problem, in continuous time if the true one is, with its weights as constants."""
    task, encode = source.task, world.encoding.symbolic
    continuous = task is not None and task.continuous
    fits = _rates(source, world, regressor, rng) if continuous else world.fits

    def predict(fits: Sequence[Fit], *parts: Any) -> ca.SX:
        e = encode(*map(ca.SX, parts))
        return ca.vcat([fit.expression(e, ca.DM(fit.weights())) for fit in fits])

    def dynamics(x: Any, u: Any) -> ca.SX:
        change = predict(fits[:-1], x, u)
        return change if continuous else stepped(source, ca.SX(x), change)

    def within(region: Region | None, sign: int) -> Callable[[Any], ca.SX] | None:
        return region and (
            lambda x: sign * region.expression(encode(ca.SX(x)), ca.DM(region.weights())) >= 0
        )

    model = Model(
        dynamics,
        states=source.states if task else unbounded(source.states, world.box),
        controls=source.controls,
        dt=None if continuous else source.dt,
    )
    return Problem(
        model,
        running_cost=lambda x, u: predict(fits[-1:], x, u),
        terminal_cost=(lambda x: predict([world.payoff], x)) if world.payoff else 0,
        horizon=task.horizon if task else math.inf,
        initial=task.initial if task else world.data.x[0],
        target=within(world.ended, 1),
        constraints=within(world.forbidden, -1),
        discount_rate=task.discount_rate if task else rate_of(discount, source.dt),
    )


def _rates(
    source: Source, world: World, regressor: Regressor, rng: np.random.Generator
) -> list[Fit]:
    """Fits of dx/dt and of the running cost, whose flow over one period matches the steps seen.

    A step over its length is the rate at its middle, to second order. What that misses is then
    measured on the fit's own flow, which adds none of the data's noise, and taken off.
    """
    data, dt, n = world.data, source.dt, source.states.size
    changes, rate = source.states.difference(data.next, data.x), rate_of(source.discount or 1, dt)
    middles = world.encoding(data.x + changes / 2, data.u)
    seen = np.where(world.smooth[:, None], np.c_[changes, -data.reward] / dt, np.nan)
    regressors = [regressor] * n + [regressor.for_costs()]
    fits, missed = world.fits, np.zeros_like(seen)

    def slope(t: float, z: np.ndarray) -> np.ndarray:
        e = world.encoding(z[:, :n], data.u)
        return np.column_stack([fit(e) for fit in fits]) * np.r_[np.ones(n), math.exp(-rate * t)]

    for left in range(_CORRECTIONS, -1, -1):
        parts = zip(regressors, (seen - missed).T, fits, strict=True)
        fits = [kind.fit(middles, y, old, rng) for kind, y, old in parts]
        if left:
            start = np.c_[data.x, np.zeros(len(data.x))]
            end = RK4.step(slope, dt / 2, RK4.step(slope, 0, start, dt / 2), dt / 2)
            missed = (end - start) / dt - slope(0, (start + end) / 2)
    return fits
