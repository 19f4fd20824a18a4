"""Steps of tabular Q-learning, and pulls of a bandit. Times are for a million of either."""

import contextlib
import io
import os
from multiprocessing import get_context

import numpy as np
from harness import Entry, Race

# The mean regret after 10,000 pulls; and the value of the lake's start at a discount of 0.99.
MEANS = np.repeat([0.1, 0.05, 0.02, 0.01], [1, 3, 3, 3])
PULLS, REGRETS, LAKE = 10_000, {"UCB1": 500, "Thompson": 80}, 0.41464
SMPYBANDITS = ("SMPyBandits==0.9.7", "scipy<1.14", "numpy<2")


def lake_error(q):
    """The share of the start's value that the greedy policy loses."""
    import octl

    mdp = octl.MDP.from_gymnasium("FrozenLake8x8-v1", 0.99)
    return 1 - octl.mdp.evaluate(mdp, q.argmax(axis=1))[0] / LAKE


def octl_lake(steps):
    import octl

    mdp = octl.MDP.from_gymnasium("FrozenLake8x8-v1", 0.99)
    method = octl.learn.QLearning(
        steps=steps, epsilon=0.3, step_size=0.02, episode_steps=200, rng=0
    )
    return lambda: octl.solve(mdp, method).q, lake_error


def gymnasium_lake(steps):
    """Without wrappers, and with lists and the standard generator, which beat NumPy here."""
    import random

    import gymnasium

    env = gymnasium.make("FrozenLake8x8-v1").unwrapped

    def work():
        q, luck, age = [[0.0] * 4 for _ in range(64)], random.Random(0), 0
        state = env.reset(seed=0)[0]
        for _ in range(steps):
            row = q[state]
            top = max(row)
            wild = luck.random() < 0.3 or top == 0
            action = int(4 * luck.random()) if wild else row.index(top)
            state, reward, ended, _, _ = env.step(action)
            row[action] += 0.02 * (reward + 0.99 * (not ended) * max(q[state]) - row[action])
            if ended or (age := age + 1) == 200:
                state, age = env.reset()[0], 0
        return np.array(q)

    return work, lake_error


def octl_bandit(rule, runs):
    from octl import bandits

    arms, chooser = bandits.Bernoulli(MEANS), getattr(bandits, rule)()
    return (
        lambda: bandits.play(arms, chooser, steps=PULLS, runs=runs, rng=0).regret[-1],
        lambda regret: abs(regret / REGRETS[rule] - 1),
    )


def smpybandits_run(rule, seed):
    from SMPyBandits import Policies

    np.random.seed(seed)  # noqa: NPY002
    policy = {"UCB1": Policies.UCB, "Thompson": Policies.Thompson}[rule](len(MEANS))
    policy.startGame()
    means, pulls = MEANS.tolist(), [0] * len(MEANS)
    for chance in np.random.default_rng(seed).random(PULLS).tolist():
        arm = policy.choice()
        policy.getReward(arm, int(chance < means[arm]))
        pulls[arm] += 1
    return (MEANS.max() - MEANS) @ pulls


def smpybandits(rule, runs):
    """Its policies in a bare loop, which is quicker than its Evaluator, on every core allowed."""
    with contextlib.redirect_stdout(io.StringIO()):
        import SMPyBandits.Policies  # noqa: F401

    def work():
        games = [(rule, seed) for seed in range(runs)]
        if (cores := int(os.environ.get("OCTL_THREADS", 1))) == 1:
            return np.mean([smpybandits_run(*game) for game in games])
        with get_context("fork").Pool(cores) as pool:
            return np.mean(pool.starmap(smpybandits_run, games))

    return work, lambda regret: abs(regret / REGRETS[rule] - 1)


RACES = [
    Race(
        "Q-learning on the slippery 8×8 lake",
        accuracy=0.25,
        target=100,
        entries=[
            Entry("octl", octl_lake, (10_000_000,), units=10),
            Entry("Gymnasium loop", gymnasium_lake, (1_000_000,), repeats=1),
        ],
    ),
    *(
        Race(
            f"{rule} on ten Bernoulli arms",
            accuracy=0.15,
            target=100,
            entries=[
                Entry("octl", octl_bandit, (rule, 1000), units=10),
                Entry("SMPyBandits", smpybandits, (rule, 20), SMPYBANDITS, units=0.2, repeats=1),
            ],
        )
        for rule in REGRETS
    ),
]
