"""Planning on a grid: the learned model is tabulated, and the bridge solves the table."""

import math
from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np

from octl.bridge import Bridge
from octl.core.checks import require_memory
from octl.core.errors import ModelError, listing
from octl.core.grid import Grid
from octl.core.method import solve
from octl.core.model import Model
from octl.core.policy import Policy, Value
from octl.core.problem import Problem
from octl.core.space import Box, Space
from octl.core.variables import Angle, Real
from octl.learn.model_based.regressors import combinations
from octl.learn.model_based.statement import rate_of, sampled, stepped, unbounded
from octl.learn.model_based.world import World
from octl.learn.source import Source
from octl.mdp import ModifiedPolicyIteration
from octl.native import Table, keeping_tables

# Nodes along each axis of the default grid, by the number of states.
NODES = {1: 400, 2: 150, 3: 40, 4: 20}
# Entries in the table of the model, and nodes in two dimensions for a plan that is soon replaced.
_ENTRIES, _ROUGH_NODES, _BONUS_NODES = 1e6, 4000, 1000
# The most that a step into the unknown earns, and a step outside the safe set costs, in standard
# deviations of the cost.
_BONUS, _UNSAFE = 3.0, 10.0
# A sample counts as all new if it teaches this many nats, or lies this far from the others.
_NATS, _FAR = 3.0, 0.5


class GridPlanner:
    """Plans on `grid`: a `Grid`, or counts of nodes over the states' range, or None for the usual.

    A table costs the same to look up whatever the regressor, and needs no new machine code.
    """

    def __init__(self, source: Source, grid: Grid | tuple[int, ...] | None) -> None:
        self.source, states = source, source.states
        self._last: Value | None = None
        if isinstance(grid, tuple) and len(grid) not in (1, states.size):
            raise ModelError(
                f"`grid` needs one count of nodes, or one for each of {listing(states.labels)}."
            )
        if grid is None and states.size not in NODES:
            raise ModelError(
                f"There is no default grid for {states.size} states. Give the nodes for each axis, "
                'as in ModelBased(7), or use planner="mpc".'
            )
        counts = (
            grid.shape if isinstance(grid, Grid) else grid or NODES[states.size] + ~states.periodic
        )
        self.shape = np.broadcast_to(counts, states.size).tolist()
        size = math.prod(self.shape)
        pairs = size * self._levels(size, 21) ** source.controls.size
        require_memory(
            40 * pairs * (states.size + 1),
            f"A plan on {size:,} nodes",
            'Use fewer, or planner="mpc".',
        )

    def explore(self, world: World, discount: float, eagerness: float) -> Policy:
        """The best policy if each step earns a bonus for what it would teach."""
        return self._plan(world, discount, eagerness, roughly=True)[0]

    def exploit(self, world: World, discount: float, roughly: bool = False) -> tuple[Policy, Value]:
        """The best policy for the model as it stands, and its value."""
        return self._plan(world, discount, 0, roughly)

    def _plan(
        self, world: World, discount: float, eagerness: float, roughly: bool
    ) -> tuple[Policy, Value]:
        source, grid = self.source, self._grid(world.box)
        sparse = _with_controls(_at_most(grid, _BONUS_NODES), source.controls, self._levels(1, 3))
        grid = _at_most(grid, _ROUGH_NODES * 3 ** (grid.ndim - 2)) if roughly else grid
        levels = self._levels(grid.size, 9 if roughly else 21)
        joint = _with_controls(grid, source.controls, levels)
        with keeping_tables():
            step = _interpolant(joint, self._steps(world, grid, joint))
            bonus = _interpolant(sparse, eagerness * _bonus(world, sparse) if eagerness else [0.0])
            end = _interpolant(grid, _ends(world, grid, hopeful=eagerness > 0))
            model = Model(
                lambda x, u: stepped(source, ca.SX(x), step(x, u)[:-1]),
                states=grid.states,
                controls=sampled(source.controls),
                dt=source.dt,
            )
            problem = Problem(
                model,
                running_cost=lambda x, u: step(x, u)[-1] - bonus(x, u),
                terminal_cost=(lambda x: end(x)[1]) if world.payoff or world.forbidden else 0,
                target=(lambda x: end(x)[0] >= 0) if world.ended or world.forbidden else None,
                horizon=source.horizon,
                discount_rate=rate_of(discount, source.dt),
            )
        # An error in the values far below a step's cost changes no choice that matters.
        method = ModifiedPolicyIteration(world.cost_scale * (0.1 if roughly else 0.003))
        actions = levels if source.choices is None else source.choices
        start = None if roughly else self._last
        solution = solve(problem, Bridge(grid, method, actions=actions, start=start))
        self._last = self._last if eagerness else solution.value
        return solution.policy, solution.value

    def _grid(self, box: Box) -> Grid:
        states = unbounded(self.source.states, box)
        axes = zip(*box, self.shape, strict=True)
        return Grid(states, **dict(zip(states.labels, axes, strict=True)))

    def _levels(self, nodes: int, usual: int) -> int:
        """Values of each control: `usual` for one, fewer for several or on many `nodes`, and odd."""
        if self.source.choices is not None:
            return len(self.source.choices)
        controls = self.source.controls
        most = min(_ENTRIES / nodes, usual * 3 ** (controls.size - 1))
        count = math.floor(most ** (1 / controls.size) / 2 + 0.501) * 2 - 1
        return max(count, 8 if controls.periodic.any() else 3)

    def _steps(self, world: World, grid: Grid, joint: Grid) -> np.ndarray:
        """Each state's change and the cost, at every node of `joint`."""
        axes = world.encoding.axes(joint.axes)
        steps = np.stack([fit.on_mesh(axes).astype(np.float32) for fit in world.fits], axis=1)
        costs = steps.reshape(grid.size, -1, steps.shape[1])[..., -1]
        # No plan should rest on a cost lower than any that was ever seen.
        np.maximum(costs, world.least_cost, out=costs)
        if shield := self.source.shield:
            costs[~shield.is_safe(grid.nodes).ravel()] += _UNSAFE * world.cost_scale
        return steps


def _bonus(world: World, joint: Grid) -> np.ndarray:
    axes = world.encoding.axes(joint.axes)
    information = world.information(combinations(axes))
    remoteness = world.remoteness(combinations(axes[: len(world.changes)]))
    remoteness = np.repeat(remoteness, joint.size // len(remoteness))
    novelty = np.tanh(information / _NATS) + np.tanh((remoteness / _FAR) ** 2)
    return _BONUS * world.cost_scale * novelty


def _ends(world: World, grid: Grid, hopeful: bool) -> np.ndarray:
    """At each node, a margin that is positive where episodes end, and the cost of ending."""
    if not (world.payoff or world.forbidden):
        return np.zeros((1, 2))
    e = combinations(world.encoding.axes(grid.axes))
    regions = world.ended, world.forbidden
    ended, forbidden = (r.margin(e, hopeful) if r else np.full(len(e), -1e3) for r in regions)
    payoff = world.payoff(e) if world.payoff else world.charge
    failing = forbidden > np.minimum(0, ended if world.ended else 0)
    return np.c_[np.maximum(ended, forbidden), np.where(failing, world.charge, payoff)]


def _at_most(grid: Grid, nodes: float) -> Grid:
    """The grid thinned to about so many nodes, keeping one in the middle of each axis."""
    if grid.size <= nodes:
        return grid
    halves = np.array(grid.shape) * (nodes / grid.size) ** (1 / grid.ndim) / 2
    return grid.resized(2 * np.maximum(halves.astype(int), 1 + grid.periodic) + ~grid.periodic)


def _with_controls(grid: Grid, controls: Space, levels: int) -> Grid:
    lo, hi = np.r_[grid.lo, controls.span.lo], np.r_[grid.hi, controls.span.hi]
    angles = np.r_[grid.periodic, controls.periodic]
    counts = [*grid.shape, *[max(levels, 2)] * controls.size]
    axes = zip(lo, np.where(hi > lo, hi, lo + 1), counts, strict=True)
    space = Space.of("state", {f"z{i}": Angle() if a else Real() for i, a in enumerate(angles)})
    return Grid(space, **dict(zip(space, axes, strict=True)))


def _interpolant(grid: Grid, rows: Any) -> Callable[..., ca.SX]:
    """Multilinear interpolation of `rows`, one for each node, or one for all."""
    table = Table(rows)

    def interpolate(*parts: Any) -> ca.SX:
        corners = grid.corners(ca.vcat([ca.SX(part) for part in parts]))
        return sum(weight * table[index] for index, weight in corners)

    return interpolate
