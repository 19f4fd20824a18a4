"""Random transitions and episodes."""

import math
from typing import Any

import numpy as np

from octl.core import checks
from octl.core.errors import ModelError
from octl.core.frozen import Frozen
from octl.mdp.horizon import final_values
from octl.mdp.model import MDP
from octl.mdp.pairs import unsigned
from octl.mdp.policies import read_policy
from octl.mdp.reading import sealed
from octl.native.jit import jit

_LONGEST = 100_000


class Episodes(Frozen):
    """`states` (episodes, steps + 1), with `actions` and `rewards` (episodes, steps).

    After an episode's `lengths` steps, states and actions are −1 and rewards 0. `returns` are
    the discounted totals. `ended` is false for an episode that was cut short.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    ended: np.ndarray

    def __repr__(self) -> str:
        return (
            f"Episodes({len(self.returns):,}, of which {self.ended.sum():,} ended; mean length "
            f"{self.lengths.mean():.4g}, mean return {self.returns.mean():.4g})"
        )


def step(mdp: MDP, state: int, action: int, *, rng: Any = None) -> tuple[int, float, bool]:
    """One random transition: (next state, reward, whether the episode has ended).

    On entering a terminal state, the reward includes γ times its payoff. In a loop, pass one
    `np.random.Generator` as `rng`, since a seed would give the same draw each time.
    """
    state, action = checks.whole("state", state, 0), checks.whole("action", action, 0)
    if state >= mdp.n_states or action >= mdp.n_actions:
        raise ModelError(f"There is no state {state} with action {action} in {mdp}.")
    if mdp.terminal[state] or not mdp.allowed[state, action]:
        cause = "the state is terminal" if mdp.terminal[state] else "the action is not allowed"
        raise ModelError(f"There is no step from {mdp.describe(state, action)}: {cause}.")
    row, matrix = state * mdp.n_actions + action, mdp.transitions
    entry = _draw(unsigned(matrix), row, np.random.default_rng(rng).random())
    reward, ended = _outcome(mdp, row, entry)
    return int(matrix.indices[entry]), float(reward), bool(ended)


def sample(
    mdp: MDP, policy: Any, episodes: int = 1, *, steps: int | None = None, rng: Any = None
) -> Episodes:
    """Run a policy, in any form that `evaluate` takes, from the initial distribution.

    Episodes are cut after `steps`; by default at the horizon, else once γᵗ is below 1e-6. If
    neither comes within 100,000 steps and an episode is still going, ModelError asks for `steps`.
    Rewards are as in `step`. `returns` also counts `final_values` at the horizon.
    """
    count, rng = checks.whole("episodes", episodes), np.random.default_rng(rng)
    fading = math.log(1e-6) / math.log(max(mdp.discount, 1e-7)) if mdp.discount < 1 else math.inf
    wanted = mdp.horizon or fading if steps is None else checks.whole("steps", steps)
    capped = steps is None and mdp.horizon is None and wanted > _LONGEST
    limit = _LONGEST if capped else math.ceil(min(wanted, mdp.horizon or math.inf))
    weights, varies = read_policy(mdp, policy)
    starts = rng.choice(mdp.n_states, count, p=mdp.initial)
    now, returns, t, pieces = starts.copy(), np.zeros(count), 0, []
    while t < limit and (now >= 0).any():
        stage, length = mdp.stage(t), 1 if varies else min(max(t, 16), limit - t)
        checks.require_memory(80.0 * count * (t + length), "These episodes", "Pass fewer `steps`.")
        taken, going = weights(t), np.flatnonzero(now >= 0)
        idle = going[np.diff(taken.indptr)[now[going]] == 0]
        returns[idle] += (
            mdp.discount**t * np.where(stage.terminal, stage.payoffs, -np.inf)[now[idle]]
        )
        now[idle] = -1
        rows, entries = np.full((2, count, length), -1)
        after = mdp.stage(min(t + 1, len(mdp.stages) - 1))
        ends = sealed(np.zeros(0, bool) if stage.ends is None else stage.ends)
        stops = after.terminal | ~after.allowed.any(axis=1)
        _walk(
            unsigned(taken),
            unsigned(stage.transitions),
            ends,
            stops,
            rng.random((count, length, 2)),
            now,
            rows,
            entries,
        )
        moved = rows >= 0
        states, rewards = np.full(rows.shape, -1), np.zeros(rows.shape)
        states[moved] = stage.transitions.indices[entries[moved]]
        rewards[moved] = _outcome(stage, rows[moved], entries[moved], after)[0]
        returns += rewards @ np.maximum(mdp.discount ** np.arange(t, t + length), 1e-300)
        pieces.append((states, np.where(moved, rows % mdp.n_actions, -1), rewards))
        t += length
    if (going := now >= 0).any() and capped:
        raise ModelError(f"An episode was still going after {t:,} steps. Pass `steps` to cut it.")
    if t == mdp.horizon:
        returns[going] += mdp.discount**t * final_values(mdp)[now[going]]
    states, actions, rewards = map(np.hstack, zip(*pieces, strict=True))
    lengths = (actions >= 0).sum(axis=1)
    states, actions, rewards = (a[:, : lengths.max()] for a in (states, actions, rewards))
    ended = ~going | (t == mdp.horizon)
    return Episodes(np.c_[starts, states], actions, rewards, lengths, returns, ended)


def _outcome(mdp: MDP, rows: Any, entries: Any, after: MDP | None = None) -> tuple[Any, Any]:
    """The reward of each transition, payoff included, and whether it ends the episode."""
    after, states = after or mdp, mdp.transitions.indices[entries]
    each = mdp.transition_rewards
    reward = mdp.rewards.ravel()[rows] if each is None else each[entries]
    cut = np.False_ if mdp.ends is None else mdp.ends[entries]
    terminal = after.terminal[states]
    stopped = terminal | ~after.allowed[states].any(axis=-1)
    payoff = np.where(terminal, after.payoffs[states], -np.inf)
    return reward + mdp.discount * np.where(
        stopped & ~cut & (mdp.discount > 0), payoff, 0
    ), stopped | cut


@jit
def _draw(rows: Any, row: int, chance: float) -> int:
    """The entry of a row on which a uniform number falls."""
    indptr, _, data = rows
    found = 0
    for e in range(np.int64(indptr[row]), np.int64(indptr[row + 1])):
        if data[e] > 0 and chance >= 0:
            found, chance = e, chance - data[e]
    return found


@jit
def _walk(
    policy: Any, moves: Any, ends: Any, stops: Any, chances: Any, now: Any, rows: Any, entries: Any
) -> None:
    """Advance each episode from `now`, which becomes −1 when it ends."""
    for i in range(len(now)):
        for t in range(rows.shape[1]):
            if now[i] < 0:
                break
            rows[i, t] = policy[1][_draw(policy, now[i], chances[i, t, 0])]
            entry = entries[i, t] = _draw(moves, rows[i, t], chances[i, t, 1])
            now[i] = moves[1][entry]
            if stops[now[i]] or (len(ends) and ends[entry]):
                now[i] = -1
