"""The part of a discounted cost that every path pays.

Taking a constant c from ℓ, and c/ρ from φ, takes c/ρ from V and changes no choice. With c the
least running cost, there is a floor for the values, and no tolerance scales with c/ρ.
"""

from typing import Any

import numpy as np

from octl.core.grid_rules import GridRules
from octl.core.problem import Problem

# A least cost below this share of the mean is taken for zero.
_NEGLIGIBLE = 1e-3
_ROUNDS, _TRIALS = 60, 200


def without_baseline(rules: GridRules) -> tuple[Problem, float]:
    """The problem with its least running cost taken away, and what that takes from the values."""
    problem, rate = rules.problem, rules.problem.discount_rate
    least = _least_cost(rules) if rate and rules.probe.horizon == np.inf else 0
    # A target keeps the values small, so there only the floor is wanted.
    if not least or (rules.exact_target and least > 0):
        return problem, 0.0

    def running(t: Any, x: Any, u: Any, p: Any, d: Any) -> Any:
        return problem.running_cost(t, x, u, p, d) - least

    def terminal(t: Any, x: Any, p: Any) -> Any:
        return problem.terminal_cost(t, x, x, p) - least / rate

    ending = {"terminal_cost": terminal} if rules.exact_target else {}
    return problem.replace(running_cost=running, **ending), least / rate


def _least_cost(rules: GridRules) -> float:
    """Over the grid's box and the controls; or 0 if it is about that, or there may be none."""
    grid, model, controls = rules.grid, rules.model, rules.controls

    def costs(points: np.ndarray) -> np.ndarray:
        x, u = np.split(points, [grid.ndim], axis=-1)
        return np.nan_to_num(cost([0], x, u, model.p, model.calm)[:, 0], nan=np.inf)

    cost, nodes = rules.problem.running_cost, np.empty(grid.shape)
    cost.formula.bind([np.zeros(1), grid.mesh, controls.rest, model.p, model.calm], [[nodes]])()
    node = np.unravel_index(np.argmin(np.nan_to_num(nodes, nan=np.inf)), grid.shape)
    sampled = rules.rates.cost
    typical = np.abs(sampled[np.isfinite(sampled)]).mean()
    if sampled.min() >= 0 and 0 <= nodes[node] <= _NEGLIGIBLE * typical:
        return 0.0
    lo, hi = np.append(grid.lo, controls.lo), np.append(grid.hi, controls.hi)
    best = np.append(grid.lo + node * grid.spacing, controls.rest)
    rng = np.random.default_rng(0)
    for k in range(_ROUNDS):
        trials = best + 0.75**k * (hi - lo) * rng.uniform(-1, 1, (_TRIALS, len(best)))
        trials = np.vstack([best, trials.clip(lo, hi)])
        best = trials[costs(trials).argmin()]
    least = float(costs(best[None])[0])
    pressed = controls.open & (best[grid.ndim :] == [controls.lo, controls.hi])
    if pressed.any() or not 1e-9 * typical < abs(least) < 1e9 * typical:
        return 0.0
    return least - 1e-12 * abs(least)
