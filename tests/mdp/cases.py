"""Random MDPs, and their values by means that share nothing with the planners."""

import itertools
from fractions import Fraction

import gymnasium
import numpy as np
from scipy.optimize import linprog

from octl import MDP, LinearProgram, ModifiedPolicyIteration, PolicyIteration, ValueIteration

TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
PLANNERS = {
    "value": ValueIteration(),
    "gauss-seidel": ValueIteration(gauss_seidel=True),
    "policy": PolicyIteration(),
    "modified": ModifiedPolicyIteration(),
    "five sweeps": ModifiedPolicyIteration(sweeps=5),
    "linear": LinearProgram(),
}


def transitions(rng, states, actions, most=3):
    """(A, S, S) in eighths, so that rows sum to 1 exactly."""
    p = np.zeros((actions, states, states))
    for row in p.reshape(-1, states):
        np.add.at(row, rng.choice(rng.integers(states, size=rng.integers(1, most + 1)), 8), 1 / 8)
    return p


def discounted(rng, states, actions, discount, scale=1.0):
    allowed = rng.random((states, actions)) < 0.8
    allowed[np.arange(states), rng.integers(actions, size=states)] = True
    return MDP(
        transitions(rng, states, actions),
        scale * (rng.normal(size=(states, actions)) + rng.choice([-2, 0, 2])),
        discount,
        allowed=allowed,
        terminal=rng.random(states) < rng.choice([0, 0.2]),
        payoffs=scale * rng.normal(size=states),
    )


def undiscounted(rng, states, actions):
    """Free loops, traps and dead ends abound. Only the end pays, so no value is +inf."""
    return MDP(
        transitions(rng, states, actions, most=2),
        rng.choice([0, 0, -0.25, -1], (states, actions)),
        1,
        allowed=rng.random((states, actions)) < 0.85,
        terminal={0: rng.choice([-3, 0, 2]), 1: rng.choice([-1, 1])},
        dead_ends=True,
    )


def dense(mdp):
    """P as (S, A, S)."""
    return mdp.transitions.toarray().reshape(mdp.n_states, mdp.n_actions, -1)


def by_linear_program(mdp):
    used = mdp.allowed & ~mdp.terminal[:, None]
    system = (mdp.discount * dense(mdp) - np.eye(mdp.n_states)[:, None])[used]
    bounds = [(v, v) if t else (None, None) for t, v in zip(mdp.terminal, mdp.payoffs, strict=True)]
    return linprog(np.ones(mdp.n_states), system, -mdp.rewards[used], bounds=bounds).x


def by_fractions(mdp, actions):
    """Policy iteration in rational arithmetic, from `actions`."""
    exact = np.vectorize(Fraction, otypes=[object])
    p, r = exact(dense(mdp)) * Fraction(mdp.discount), exact(mdp.rewards)
    p[mdp.terminal], r[mdp.terminal] = 0, exact(mdp.payoffs)[mdp.terminal, None]
    each = np.arange(mdp.n_states)
    while True:
        system = np.c_[exact(np.eye(len(each))) - p[each, actions], r[each, actions]]
        for i in each:
            system[i] /= system[i, i]
            system[each != i] -= np.outer(system[each != i, i], system[i])
        values = system[:, -1]
        q = np.where(mdp.allowed, r + p @ values, -np.inf)
        if (q.max(axis=1) == values).all():
            return values
        actions = q.argmax(axis=1)


def totals(mdp, actions, doublings=30):
    """A policy's reward over 2³⁰ undiscounted steps. Terminal states pay once, dead ends always."""
    each, stuck = np.arange(mdp.n_states), ~mdp.allowed.any(axis=1) & ~mdp.terminal
    p, r = dense(mdp)[each, actions], mdp.rewards[each, actions]
    p[mdp.terminal], r[mdp.terminal] = 0, mdp.payoffs[mdp.terminal]
    p[stuck], r[stuck] = np.eye(len(each))[stuck], -1e9
    for _ in range(doublings):
        p, r = p @ p, r + p @ r
    return r


def by_enumeration(mdp):
    """The best of `totals` over every policy."""
    options = [np.flatnonzero(row) if row.any() else [0] for row in mdp.allowed]
    options = [o[:1] if stop else o for o, stop in zip(options, mdp.terminal, strict=True)]
    return np.max([totals(mdp, list(actions)) for actions in itertools.product(*options)], axis=0)


def finite_or_not(values):
    return np.where(values < -1e4, -np.inf, values)
