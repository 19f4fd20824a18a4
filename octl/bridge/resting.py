"""Where an undiscounted path can stay for ever at no cost."""

import casadi as ca
import numpy as np

from octl.core.grid_rules import GridRules
from octl.native import Formula


def resting_nodes(rules: GridRules, actions: np.ndarray) -> np.ndarray:
    """The nodes nearest the equilibria that cost nothing, as booleans of the grid's shape.

    Unless such an equilibrium is exactly a node, the chain pays a little at every step, and
    without a discount its values are infinite. So these nodes end the path.
    """
    from scipy import ndimage

    grid, (drift, variance, cost) = rules.grid, rules.rates
    if cost.min() < -1e-12 * cost.max():
        return np.zeros(grid.shape, bool)
    t, x, u, p, _ = rules.model.symbols()
    at_rest = rules.probe.rates(rules.controls.rest).cost.mean() or cost.mean()
    sizes = np.r_[(drift**2).mean(axis=(0, 1)), variance.mean(axis=(0, 1)), at_rest]
    f, spread, running = rules.probe.formula(t, x, u, p)
    unrest = ca.dot(ca.vertcat(f**2, spread, running), rules.numbers(1 / np.where(sizes, sizes, 1)))
    least, action, before = np.full(grid.shape, np.inf), actions[0].copy(), ca.SX.sym("before")
    lower = Formula([t, x, u, p, before], [ca.fmin(before, unrest)]).bind(
        [np.zeros(1), grid.mesh, action, rules.model.p, [least]], [[least]]
    )
    for action[:] in actions:
        lower()
    # Within half a cell of a zero, the unrest is at most a third of that at the next node.
    modes = ["wrap" if wraps else "nearest" for wraps in grid.periodic]
    lowest = least <= ndimage.minimum_filter(least, 3, mode=modes) * (1 + 1e-9) + 1e-25
    return lowest & (least <= ndimage.maximum_filter(least, 3, mode=modes) / 2.9)
