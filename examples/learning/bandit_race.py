"""Five rules on the ten-armed testbed, still and drifting, and on two close coins."""

import matplotlib.pyplot as plt
import numpy as np

from octl import bandits

rules = {
    "ε-greedy": bandits.EpsilonGreedy(0.1),
    "ε-greedy that forgets": bandits.EpsilonGreedy(0.1, step_size=0.1),
    "gradient": bandits.Gradient(),
    "UCB1": bandits.UCB1(),
    "Thompson": bandits.Thompson(),
}
games = {
    "testbed": (bandits.Gaussian(np.zeros(10), spread=1), 1000, 2000, "optimal"),
    "drifting": (bandits.Drifting(np.zeros(10)), 10_000, 200, "optimal"),
    "two coins": (bandits.Bernoulli([0.9, 0.8]), 10_000, 300, "regret"),
}
_, panels = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
for ax, (title, (arms, steps, runs, curve)) in zip(panels, games.items(), strict=True):
    race = bandits.race(arms, rules, steps=steps, runs=runs, rng=0)
    print(f"\n{title}\n{race}")
    race.plot(ax, curve).set_title(title)
plt.savefig("bandit_race.png")
