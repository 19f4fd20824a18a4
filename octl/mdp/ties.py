"""Choosing among actions that are equally good, as far as the values can tell."""

import numpy as np

from octl.mdp.graph import Graph, end_components
from octl.mdp.pairs import Pairs


def tied(pairs: Pairs, values: np.ndarray, window: float, states: np.ndarray) -> np.ndarray:
    """The pairs of these `states`, in order, whose Q is finite and within `window` of the best."""
    actions, found = len(pairs.rewards) // pairs.states, [np.zeros(0, int)]
    for start in range(0, len(states), step := max(1, (1 << 18) // actions)):
        rows = states[start : start + step, None] * actions + np.arange(actions)
        q = pairs.q(values, rows.ravel()).reshape(rows.shape)
        found.append(rows[(q >= q.max(axis=1, keepdims=True) - window) & (q > -np.inf)])
    return np.concatenate(found)


def lowest(
    pairs: Pairs, values: np.ndarray, window: float, choice: np.ndarray, contested: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`choice`, with the first of the tied pairs in each contested state; and those pairs."""
    if not contested.any():
        return choice, np.zeros(0, int)
    marked = tied(pairs, values, window, np.flatnonzero(contested))
    choice, owners = np.where(contested, -1, choice), marked // (len(pairs.rewards) // pairs.states)
    leading = np.diff(owners, prepend=-1) > 0
    choice[owners[leading]] = marked[leading]
    return choice, marked


def onward(
    pairs: Pairs, values: np.ndarray, window: float, choice: np.ndarray, contested: np.ndarray
) -> np.ndarray:
    """As `lowest`, but preferring the tied pair most likely to bring the episode's end nearer."""
    choice, marked = lowest(pairs, values, window, choice, contested)
    owners = marked // (len(pairs.rewards) // pairs.states)
    if not (twice := np.diff(owners) == 0).any() or (pairs.closed and pairs.discount < 1):
        return choice
    if pairs.discount < 1:
        # A discount makes every best action safe, so it is enough to head out of the tied region.
        # No pair does that better than one that is sure to end.
        first = choice[owners]
        may_go_on = ~pairs.leaks[first] | (
            pairs.q(np.ones(pairs.states), first) != pairs.rewards[first]
        )
        marked = marked[(np.append(twice, False) | np.append(False, twice)) & may_go_on]
        return _out_of(pairs, marked, choice) if len(marked) else choice
    usable, goals = pairs.mask(choice), ~pairs.live
    usable[marked] = True
    graph = Graph(pairs, usable)
    better = graph.toward(goals)
    if (stuck := (better < 0) & ~goals).any():
        # With no end to head for, head for a free loop in which nothing more is to be had.
        spent = stuck & (np.abs(values) <= window)
        idle = end_components(pairs, (pairs.rewards == 0) & spent[pairs.owner])[1]
        resting = pairs.first_of(np.flatnonzero(idle))
        heading = graph.toward(goals | (resting >= 0))
        better = np.where(stuck, np.where(resting >= 0, resting, heading), better)
    return np.where(better >= 0, better, choice)


def _out_of(pairs: Pairs, marked: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """`choice`, with the `marked` pairs likeliest to lead to a state that has none of them."""
    counts = np.bincount(marked // (len(pairs.rewards) // pairs.states), minlength=pairs.states)
    few = pairs.replace(
        first=np.append(0, counts.cumsum()),
        matrix=pairs.matrix[marked],
        rewards=pairs.rewards[marked],
        leaks=pairs.leaks[marked],
    )
    better = Graph(few, np.ones(len(marked), bool)).toward(counts == 0)
    return np.where(better >= 0, marked[better], choice)


def as_actions(choice: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The action of each chosen pair. Where none is chosen, the first that is allowed."""
    actions = choice - np.arange(0, allowed.size, allowed.shape[1])
    actions[choice < 0] = allowed[choice < 0].argmax(axis=1)
    return actions
