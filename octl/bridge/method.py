"""Any MDP planner or learner, run on a continuous problem."""

from dataclasses import KW_ONLY, field
from typing import Any

import casadi as ca
import numpy as np

from octl.bridge.chain import SUPPORTED, Chain, require_stationary_or_finite
from octl.bridge.accuracy import interior
from octl.bridge.solution import BridgeSolution
from octl.bridge.sweep import Sweep
from octl.bridge.weights import WEIGHTS, nearest
from octl.core.checks import one_of, positive
from octl.core.errors import ModelError, SolveError, listing
from octl.core.features import Feature
from octl.core.grid import Grid
from octl.core.grid_rules import GridRules
from octl.core.lookahead import lookahead
from octl.core.method import Method
from octl.core.policy import Policy, Value
from octl.core.problem import Problem
from octl.core.variables import Free
from octl.mdp import ModifiedPolicyIteration
from octl.native import Formula, Table

_ATTEMPTS = 6


class Bridge(Method):
    """Runs `method`, any MDP planner or learner, on `to_mdp(problem, grid, ...)`.

    `actions`, `dt` and `weights` are those of `to_mdp`. `start`, an earlier solution or a `Value`
    on any grid, gives a planner its first values. The default method is the fastest planner.

    A planner's policy looks one step ahead on the model, between the sampled actions too unless
    they were listed. A learner's takes the action of the nearest node. If a planner's answer
    presses on a default range of controls or on the charge, that is raised and the chain solved
    again. Raises SolveError if the method does, or if a compulsory target is not reached.
    """

    supports = SUPPORTED

    grid: Grid
    method: Method = field(default_factory=lambda: ModifiedPolicyIteration(tol=None))
    _: KW_ONLY
    actions: Any = None
    dt: float | None = None
    weights: str | None = None
    start: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.grid, Grid):
            raise ModelError(f"Bridge takes an octl.Grid first, not {self.grid!r}.")
        if not isinstance(self.method, Method) or Feature.MDP not in self.method.supports:
            raise ModelError(
                "Bridge takes a method for MDPs second, such as octl.ValueIteration() or "
                f"octl.learn.QLearning(), not {self.method!r}."
            )
        if self.dt is not None:
            self._set(dt=positive("dt", self.dt))
        if self.weights is not None:
            one_of("`weights` option", self.weights, WEIGHTS)
        self._set(start=(start := getattr(self.start, "value", self.start)))
        if start is not None and not (
            isinstance(start, Value) and start.states.size == self.grid.ndim
        ):
            raise ModelError(f"`start` must be a solution or a Value on these states: {start!r}.")

    def check(self, statement: Any) -> None:
        super().check(statement)
        require_stationary_or_finite(statement, "Bridge")

    def run(self, statement: Problem) -> BridgeSolution:
        rules = GridRules(statement, self.grid)
        sweep = self._settle(rules)
        chain, answer, costs = sweep.chain, sweep.answer, sweep.costs
        layers = costs.reshape(-1, *self.grid.shape)
        layered = chain.dt if len(layers) > 1 else None
        feasible = [
            rules.feasible_nodes(k * chain.dt) for k in range(len(layers) if chain.varying else 1)
        ]
        layers = np.where(feasible, layers, np.inf)
        value, history = rules.value(layers, layered), getattr(answer, "history", None)
        if sweep.planned:
            listed = None if chain.sampled else chain.actions
            # A control that looks often can answer the noise.
            often = rules.reflects and chain.step.continuous and chain.steps is None
            period = chain.dt / 4 if often else chain.dt
            policy = lookahead(rules, value, chain.step, period=period, actions=listed)
            if (lost := _hopeless(sweep)).any():
                layers = np.where(lost.reshape(layers.shape), np.inf, layers)
                value = rules.value(layers, layered)
        else:
            policy = _nearest_node_policy(chain, sweep.actions)
        if history is not None:
            checkpoints = [
                point.replace(policy=_nearest_node_policy(chain, sweep.actions_of(point)))
                for point in history.checkpoints
            ]
            history = history.replace(checkpoints=checkpoints)
        return BridgeSolution(
            problem=statement,
            method=self.replace(start=None),
            dt=chain.dt,
            action_set=chain.actions,
            values=layers[0],
            actions=sweep.actions[0].reshape(self.grid.shape),
            value=value,
            policy=policy,
            iterations=getattr(answer, "iterations", None),
            samples=getattr(answer, "samples", None),
            history=history,
        )

    def _settle(self, rules: GridRules) -> Sweep:
        """Solve, and again while the answer presses on a limit that is not the problem's own."""
        start, dt = None, self.dt
        if self.start is not None:
            start = self.start(self.grid.nodes, outside="clip").ravel()
            start = np.where(np.isfinite(start), start, rules.charge)
        for _ in range(_ATTEMPTS):
            sweep = Sweep(Chain(rules, self.actions, dt, self.weights), self.method, start)
            if not sweep.planned:
                return sweep
            pressed = _pressed_ends(sweep) & (self.actions is None)
            if not (_charge_is_low(sweep) or pressed.any()):
                return sweep
            rules.controls, rules.charge = rules.controls.widened(pressed), 4 * rules.charge
            dt = sweep.chain.dt
        names = np.array(rules.model.controls.labels)[pressed.any(axis=0)]
        raise SolveError(
            f"The best {listing(names)} kept growing, so there may be no optimum. Bound it."
            if pressed.any()
            else "The values kept growing, so they may be infinite. Add a `discount_rate`.",
            sweep.costs,
        )


def _pressed_ends(sweep: Sweep) -> np.ndarray:
    """The open ends (2, controls) at which the policy sits, away from the grid's edge."""
    chain, grid, controls = sweep.chain, sweep.chain.grid, sweep.chain.rules.controls
    if not controls.open.any():
        return controls.open
    inner = interior(grid, 0.8).ravel() & ~chain.rules.target_nodes().ravel()
    ends = np.array([controls.lo, controls.hi])
    at_end = np.abs(chain.actions[:, None] - ends) <= 1e-9 * (controls.hi - controls.lo)

    def shares(counted: np.ndarray) -> np.ndarray:
        uses = np.bincount(
            sweep.actions[np.broadcast_to(counted, sweep.actions.shape)], minlength=len(at_end)
        )
        return controls.open & (
            np.tensordot(uses, at_end, 1) > 0.02 * sweep.actions.size * inner.mean()
        )

    if not shares(inner).any():
        return shares(inner)
    return shares(inner & (sweep.losses[: len(sweep.actions)] < 0.01))


def _charge_is_low(sweep: Sweep) -> bool:
    """Whether an estimated charge is near the cost of some path that stays."""
    rules = sweep.chain.rules
    if rules.problem.discount_rate or sweep.chain.steps is not None:
        return False
    dear = sweep.costs > 0.6 * rules.charge
    return bool(dear.any() and (dear & (sweep.losses < 0.1)).any())


def _hopeless(sweep: Sweep) -> np.ndarray:
    """Where a constraint will be broken, or a compulsory target missed, more likely than not."""
    rules, horizon = sweep.chain.rules, sweep.chain.rules.problem.horizon
    if not isinstance(horizon, Free):
        return sweep.losses > 0.5 if rules.feasible else np.zeros(sweep.costs.shape, bool)
    lost, durations = sweep.failures() > 0.5, sweep.durations()
    judged = ~lost & ~rules.target_nodes().ravel()
    lo, hi = rules.problem.initial_box
    if (lo == hi).all() and rules.grid.contains(lo):
        gaps = rules.model.states.difference(rules.grid.nodes, lo) / rules.grid.spacing
        node = np.argmin((gaps**2).sum(axis=-1))
        judged &= np.arange(len(lost)) == node
        if lost[node]:
            raise SolveError(
                f"From the start, {rules.model.states.describe(lo)}, the chain does not reach the "
                f"target within {rules.grid!r} and the constraints. Widen or refine the grid.",
                sweep.costs,
            )
    slack = sweep.chain.dt
    outside = (durations < horizon.lo - slack) | (durations > horizon.hi + slack)
    for wrong, cause in (
        (
            np.isinf(durations),
            "never entering the target costs no more than entering it. Add a cost on time, or make the horizon infinite",
        ),
        (
            outside,
            f"the best time of arrival is outside {horizon!r}, which a grid cannot enforce. Widen those limits, or use octl.Collocation()",
        ),
    ):
        if (wrong & judged).sum() > 0.05 * judged.sum():
            raise SolveError(f"In the chain, {cause}.", sweep.costs)
    return (lost | (durations > horizon.hi + slack))[None]


def _nearest_node_policy(chain: Chain, actions: np.ndarray) -> Policy:
    """The action of the node nearest x, from `actions` (times, S)."""
    rules, grid, table = chain.rules, chain.grid, Table(chain.actions[actions.ravel()])
    t, x, *_ = rules.model.symbols()
    layer = ca.fmin(ca.fmax(ca.floor(t / chain.dt + 1e-9), 0), len(actions) - 1)
    u = table[layer * grid.size + nearest(grid, x)[0][0]]
    if chain.sampled and rules.controls.varying:
        u = rules.controls.project(t, x, u, rules.numbers(rules.model.p))
    law = Formula([t, x], [u])
    return Policy(rules.model, law, period=chain.dt, domain=grid, tolerance=grid.spacing)
