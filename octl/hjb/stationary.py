"""Stationary values, from coarse grids to fine."""

from collections.abc import Sequence

import numpy as np

from octl.core.errors import SolveError
from octl.core.grid import Grid
from octl.hjb.equation import Equation
from octl.hjb.interpolant import filled
from octl.hjb.level import Level, Patch, Setting
from octl.hjb.march import March
from octl.hjb.resample import halved, resample

_COARSEST = 20
# If the last refinement moved the values by more than this share, their error is far above the
# rounding of single precision.
_COARSE = 1e-3


class UnsettledError(SolveError):
    """The march did not come to rest."""


def ladder(grid: Grid) -> list[Grid]:
    """Ever finer grids over the same box, which end with `grid`."""
    grids, fewest = [grid], min(_COARSEST**grid.ndim, 4000)
    while fewest <= (coarser := halved(grids[0])).size < grids[0].size:
        grids.insert(0, coarser)
    return grids


def single_will_do(grid: Grid) -> bool:
    """Whether single precision can tell the nodes apart."""
    return bool((np.abs([grid.lo, grid.hi]) < 1e4 * grid.spacing).all())


def climb(
    equation: Equation,
    grid: Grid,
    setting: Setting,
    patches: Sequence[Patch] = (),
    *,
    rough: bool = False,
    strict: bool = True,
) -> Level:
    """Solve on `grid`, starting from the values on coarser ones.

    Raises SolveError if the values do not settle, unless a `rough` answer will do or the caller is
    not `strict`.
    """
    rules, start = equation.rules, None
    # An undiscounted path that may stay for ever would keep a coarse grid's error for ever.
    forgets = rules.problem.discount_rate or rules.compulsory or rules.reflects
    anchored = equation.nonnegative and not rules.exact_target
    rungs = [(equation, rung) for rung in (ladder(grid) if forgets or anchored else [grid])]
    if rules.compulsory and equation.sturdy is not equation:
        rungs.insert(0, (equation.sturdy, rungs[0][1]))
    quick = (
        setting._replace(dtype=np.float32) if setting.mixed and single_will_do(grid) else setting
    )
    plan = [(scheme, rung, quick) for scheme, rung in rungs]
    while plan:
        scheme, rung, chosen = plan.pop(0)
        level = march = None  # Frees the last grid's arrays before the next are made.
        level = Level(scheme, rung, chosen, patches)
        march = March(level)
        if start is not None:
            level.values[...] = resample(*start, rung)
            if march.anchor and start[1] is not rung:
                march.anchor.level_the_wells()
        elif rules.compulsory:
            # From above, since from below a free loop would pass for a way to arrive.
            level.values[...] = level.wall
        precise, last = len(plan) < 2 and not rough, not plan and not rough
        if not march.settle(precise=precise) and last and strict:
            raise UnsettledError(
                f"The values on {grid!r} did not settle: after {march.steps:,} steps they still "
                f"change by {march.change:.1e} of themselves. A finer grid or a "
                "`discount_rate` may help.",
                level.values.copy(),
            )
        if last and chosen is not setting and march.travelled < _COARSE:
            plan.append((scheme, rung, setting))
        start = filled(level.values.copy(), rung, ~level.rules.feasible_nodes()), rung
    if march.anchor and strict and not rough:
        march.anchor.check()
    return level
