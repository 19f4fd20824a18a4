"""Bandits: one state, several arms, and the exact regret of thousands of runs at once."""

from octl.bandits.arms import Arms, Bernoulli, Drifting, Gaussian
from octl.bandits.playing import play, race
from octl.bandits.results import Race, Regret
from octl.bandits.rules import KLUCB, UCB1, EpsilonGreedy, Gradient, Thompson

__all__ = [
    "KLUCB",
    "UCB1",
    "Arms",
    "Bernoulli",
    "Drifting",
    "EpsilonGreedy",
    "Gaussian",
    "Gradient",
    "Race",
    "Regret",
    "Thompson",
    "play",
    "race",
]
