"""One solve of a chain, and what becomes of the paths under its policy."""

from functools import cached_property
from typing import Any

import numpy as np

from octl.bridge.chain import Chain
from octl.core.method import Method, solve
from octl.core.progress import progress
from octl.mdp import MDP, ModifiedPolicyIteration, Planner


class Sweep:
    """`costs` (times, S) and `actions` (times, S) from running `method` on `chain`.

    A stationary problem has one time. With N steps, `costs` has N + 1 and `actions` N; a learner
    that keeps only step 0's has one. `answer` is the method's own solution.
    """

    def __init__(self, chain: Chain, method: Method, start: np.ndarray | None = None) -> None:
        self.chain, self.planned = chain, isinstance(method, Planner)
        if self.planned and chain.varying:
            self._backwards(method)
            return
        if start is not None and self.planned:
            method = method.replace(start=-start)
        self._mdp = chain.mdp()
        self.answer = answer = solve(self._mdp, method)
        self.costs, self.actions = -_by_time(answer, "values"), self.actions_of(answer)

    def actions_of(self, answer: Any) -> np.ndarray:
        """A solution's or checkpoint's actions (times, S), with the idlest at terminal nodes."""
        idle = self.chain.rules.controls.by_effort(self.chain.actions)[0]
        return np.where(self._mdp.terminal, idle, _by_time(answer, "actions"))

    @cached_property
    def losses(self) -> np.ndarray:
        """Each node's discounted chance of ending with the charge, shaped like `costs`."""
        chain, stopped = self.chain, ~self.chain.rules.feasible_nodes().ravel()
        if chain.steps is None:
            return self._total(self._lost(0), self._mdp.discount, stopped)[None]
        losses = np.zeros(self.costs.shape)
        losses[-1] = ~chain.rules.feasible_nodes(chain.steps * chain.dt).ravel()
        for k in reversed(range(chain.steps)):
            if chain.varying:
                self._mdp = chain.stage(k)
                stopped = ~chain.rules.feasible_nodes(k * chain.dt).ravel()
            data, indices, ends = self._rows(k)
            later = self._mdp.discount * (data * ~ends * losses[k + 1][indices]).sum(axis=1)
            losses[k] = np.where(self._mdp.terminal, stopped, self._lost(k) + later)
        return losses

    def failures(self) -> np.ndarray:
        """Each node's chance of ever ending with the charge, with no fixed horizon."""
        if self._mdp.discount == 1:
            return self.losses[0]
        return self._total(self._lost(0), 1, ~self.chain.rules.feasible_nodes().ravel())

    def durations(self) -> np.ndarray:
        """Each node's expected time until its path ends; infinite if it may never."""
        return -self._total(np.full(self._mdp.n_states, -self.chain.dt), 1, 0)

    def _backwards(self, method: Method) -> None:
        """Stage by stage, so that only one stage's transitions exist at a time."""
        chain, steps = self.chain, self.chain.steps or 0
        values, actions = [chain.final_values], []
        for k in progress("Bridge", range(steps - 1, -1, -1)):
            self._mdp = chain.stage(k, horizon=1, final_values=values[-1])
            self.answer = solve(self._mdp, method)
            values.append(self.answer.values)
            actions.append(self.actions_of(self.answer)[0])
        self.costs, self.actions = -np.array(values[::-1]), np.array(actions[::-1])

    def _lost(self, k: int) -> np.ndarray:
        return self.chain.lost[np.arange(self._mdp.n_states), self.actions[k]]

    def _rows(self, k: int) -> list[np.ndarray]:
        mdp = self._mdp
        pairs = np.arange(mdp.n_states) * mdp.n_actions + self.actions[k]
        parts = mdp.transitions.data, mdp.transitions.indices, mdp.ends
        return [part.reshape(-1, self.chain.width)[pairs] for part in parts]

    def _total(self, rewards: np.ndarray, discount: float, payoffs: Any) -> np.ndarray:
        """The expected total of `rewards` (S,) under the policy."""
        data, indices, ends = self._rows(0)
        followed = MDP.from_pairs(
            data,
            indices,
            np.arange(0, data.size + 1, self.chain.width, dtype=np.int32),
            rewards[:, None],
            discount,
            terminal=self._mdp.terminal,
            payoffs=payoffs,
            ends=ends.ravel(),
        )
        return solve(followed, ModifiedPolicyIteration(1e-3 * (np.abs(rewards).max() or 1))).values


def _by_time(answer: Any, name: str) -> np.ndarray:
    """A solution's or checkpoint's `values` or `actions`, as (times, S)."""
    stages = getattr(answer, f"stage_{name}", None)
    return np.atleast_2d(getattr(answer, name) if stages is None else stages)
