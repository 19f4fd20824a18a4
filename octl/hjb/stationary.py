"""Stationary values, from coarse grids to fine."""

from collections.abc import Sequence

from octl.core.errors import SolveError
from octl.core.grid import Grid
from octl.hjb.equation import Equation
from octl.hjb.interpolant import filled
from octl.hjb.level import Level, Patch, Setting
from octl.hjb.march import March
from octl.hjb.resample import halved, resample

_COARSEST = 20


class UnsettledError(SolveError):
    """The march did not come to rest."""


def ladder(grid: Grid) -> list[Grid]:
    """Ever finer grids over the same box, which end with `grid`."""
    grids, fewest = [grid], min(_COARSEST**grid.ndim, 4000)
    while fewest <= (coarser := halved(grids[0])).size < grids[0].size:
        grids.insert(0, coarser)
    return grids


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
    for k, (scheme, rung) in enumerate(rungs, start=1):
        level = Level(scheme, rung, setting, patches)
        march = March(level)
        if start is not None:
            level.values[...] = resample(*start, rung)
            if march.anchor:
                march.anchor.level_the_wells()
        elif rules.compulsory:
            # From above, since from below a free loop would pass for a way to arrive.
            level.values[...] = level.wall
        precise = k == len(rungs) and not rough
        if not march.settle(precise=precise) and precise and strict:
            raise UnsettledError(
                f"The values on {grid!r} did not settle: after {march.steps:,} steps they still "
                f"change by {march.change:.1e} of themselves. A finer grid or a "
                "`discount_rate` may help.",
                level.values.copy(),
            )
        start = filled(level.values, rung, ~level.rules.feasible_nodes()), rung
    if march.anchor and strict and not rough:
        march.anchor.check()
    return level
