"""Small problems on which approximation is known to fail (Sutton and Barto, chapter 11)."""

from typing import NamedTuple

import numpy as np

from octl.mdp.model import MDP


class Counterexample(NamedTuple):
    """All rewards are zero, so zero weights are exact. Learning starts from `initial`."""

    mdp: MDP
    features: np.ndarray
    initial: np.ndarray
    policy: np.ndarray
    behaviour: np.ndarray


def baird(discount: float = 0.99) -> Counterexample:
    """Baird's star, on which off-policy TD diverges.

    Action 0 leads to any of states 0 to 5 and action 1 to state 6. The behaviour takes action 1
    once in seven; the policy, always. Values are 2wᵢ + w₇ for i < 6, and w₆ + 2w₇.
    """
    transitions = np.zeros((2, 7, 7))
    transitions[0, :, :6], transitions[1, :, 6] = 1 / 6, 1
    features = np.c_[np.diag([2.0] * 6 + [1]), [1] * 6 + [2]]
    mdp, initial = MDP(transitions, np.zeros((7, 2)), discount), np.array([1.0] * 6 + [10, 1])
    return Counterexample(mdp, features, initial, np.ones(7, int), np.tile([6 / 7, 1 / 7], (7, 1)))


def tsitsiklis_van_roy(discount: float = 0.99, ending: float = 0.1) -> Counterexample:
    """Two states valued w and 2w. The first leads to the second, which repeats or, with
    probability p = `ending`, ends. Each least-squares fit multiplies w by γ (6 − 4p)/5.
    """
    transitions = np.array([[[0, 1, 0], [0, 1 - ending, ending], [0, 0, 1]]])
    mdp, only = MDP(transitions, np.zeros((3, 1)), discount, terminal=[2]), np.zeros(3, int)
    return Counterexample(mdp, np.array([[1.0], [2], [0]]), np.ones(1), only, only)
