"""The value function and the policy, from arrays of values."""

import casadi as ca
import numpy as np

from octl.core.policy import Policy, Value
from octl.core.timescale import rounded
from octl.hjb.equation import terms_of
from octl.hjb.interpolant import Lines, chart_of, extend
from octl.hjb.solver import Answer
from octl.native import Formula, Table, keeping_tables

# The policy heeds a wall, or the grid's edge, this many cells before it gets there.
_WARNING = 0.25


@keeping_tables()
def laws(answer: Answer, highest: float = np.inf) -> tuple[Value, Policy]:
    """The policy minimises the solver's own Hamiltonian, at the one-sided gradients there.

    Values above `highest` count as infinite.
    """
    level, _, _, values, doom, patches = answer
    rules, grid = level.equation.rules, level.grid
    model, problem = rules.model, rules.problem
    t, x, *_ = model.symbols()
    constants = level.constants._make(rules.numbers(part) for part in level.constants)
    parts = [values, *(extend(patch.values, patch.grid) for patch in patches)]
    table = Table(np.concatenate([part.ravel() for part in parts]) if patches else values.ravel())

    def lines(table: Table, chart: ca.SX, count: int) -> Lines:
        clock = (t, rules.probe.horizon, count) if count > 1 else None
        return Lines(table, chart, grid.periodic, x, clock)

    chart = whole = rules.numbers(chart_of(grid))
    patched = ca.SX(0)
    for patch, start in zip(patches, np.cumsum([part.size for part in parts]), strict=False):
        finer = rules.numbers(chart_of(patch.grid, start))
        there = lines(table, finer, 1)
        holds = ca.logic_and(there.inside, there.linear() <= rules.numbers(patch.limit))
        chart, patched = ca.if_else(holds, finer, chart), ca.logic_or(patched, holds)
    here = lines(table, chart, len(values))

    def arrived(x: ca.SX) -> ca.SX:
        target = rules.exact_target
        return ca.mmin(target(t, x, constants.p)) >= 0 if target else ca.SX(0)

    def feasible(x: ca.SX) -> ca.SX:
        return rules.feasible(t, x, constants.p) >= 0 if rules.feasible else ca.SX(1)

    value = here.value()
    value = ca.if_else(value > rules.numbers(min(0.9 * level.wall, highest)), np.inf, value)
    if doom is not None:
        doomed = lines(Table(doom.ravel()), whole, len(doom)).linear() > 0.5
        value = ca.if_else(ca.logic_and(doomed, ca.logic_not(patched)), np.inf, value)
    value = ca.if_else(arrived(x), problem.terminal_cost(t, x, x, constants.p), value)
    value = ca.if_else(feasible(x), value, np.inf)

    left, right = here.gradients()
    for i in range(grid.ndim):
        steep = rules.numbers(level.wall) / here.spacing[i]
        for side, gradient in ((-1, left), (1, right)):
            near = ca.SX(x)
            near[i] += side * _WARNING * here.spacing[i]
            free = feasible(near)
            if not (level.equation.edge or grid.periodic[i]):
                edge = (grid.lo if side < 0 else grid.hi)[i]
                free = ca.logic_and(free, side * near[i] <= side * edge)
            gradient[i] = ca.if_else(ca.logic_or(free, arrived(near)), gradient[i], side * steep)
    best = terms_of(rules, t, x, constants).optimum(left, right, here.second)

    motion = level.motion()
    fastest = (np.maximum(motion.highest, -motion.lowest) / grid.spacing).max()
    policy = Policy(
        model,
        Formula([t, x], [best.control]),
        period=rounded(_WARNING / fastest) if fastest else None,
        domain=grid,
        tolerance=grid.spacing / (4 if patches and not rules.feasible else 1),
    )
    return Value(model.states, Formula([t, x], [value]), grid), policy
