"""Values over a finite horizon, marched back from its end."""

from functools import cache
from itertools import pairwise

import numpy as np

from octl.core.features import Feature
from octl.core.progress import progress
from octl.hjb.interpolant import extended_shape
from octl.hjb.level import Level
from octl.hjb.slices import Slices

# However slow the motion, the horizon takes this many steps, or more if the problem changes.
_FEWEST, _FEWEST_VARYING = 64, 512


def evolve(level: Level, memory: float) -> np.ndarray:
    """Take `level.values` to t = 0, and return extended slices of them in about `memory` bytes."""
    rules, horizon = level.rules, level.rules.probe.horizon
    varying = Feature.TIME_VARYING in rules.problem.features

    @cache
    def longest(t: float) -> float:
        pace = level.motion(t=t).pace.max() + level.rate
        return 1 / max(
            pace / level.setting.cfl, (_FEWEST_VARYING if varying else _FEWEST) / horizon
        )

    dt = longest(horizon)
    slices = Slices(
        extended_shape(level.grid), horizon, round(horizon / dt / 2), level.values.dtype, memory
    )
    if not level.equation.doom:
        level.values[...] = rules.terminal_costs(horizon)
    level.impose(horizon)
    slices.data[0] = level.extended(level.values, horizon)
    intervals = list(pairwise(slices.times))
    for k, (t, until) in enumerate(progress("HJB", intervals), start=1):
        if varying:
            dt = min(map(longest, np.linspace(t, until, 2 + int(32 * (t - until) / horizon))))
        level.stepper.advance(t, until, dt)
        level.check(until)
        slices.data[k] = level.extended(level.values, until)
    return slices.data
