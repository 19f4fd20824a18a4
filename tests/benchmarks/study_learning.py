"""Regret and safety over many seeds: `python -m tests.benchmarks.study_learning [PART ...]`."""

import sys

import numpy as np

import octl
from octl import bandits, learn
from tests.learn.cases import episodic_river, ledge

# None of these was used in choosing a default.
SEEDS = range(1000, 1050)


def summary(values):
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.1f}"


def bandit():
    rules = [bandits.Thompson(), bandits.KLUCB(), bandits.UCB1()]
    for means in ([0.9, 0.8], np.repeat([0.1, 0.05, 0.02, 0.01], [1, 3, 3, 3])):
        arms = bandits.Bernoulli(means)
        print(f"{len(means)} arms, C = {arms.lai_robbins:.6f}, 10,000 pulls, 1,000 runs")
        print(bandits.race(arms, rules, steps=10_000, runs=1000, rng=SEEDS[0]))


def river():
    mdp = episodic_river()
    for learner in (learn.PosteriorSampling(), learn.UCBVI(), learn.CountedModel(epsilon=0)):
        solutions = (octl.solve(mdp, learner.replace(steps=10_000, rng=k)) for k in SEEDS)
        regrets = [learn.regret(mdp, solution)[1][-1] for solution in solutions]
        print(f"RiverSwim, {learner}: regret {summary(regrets)}")


def safety():
    problem, safe, grid = ledge()
    solved = octl.solve(safe, octl.HJB(grid))
    starts = np.random.default_rng(0).uniform(*problem.initial_box, (30, 2))

    def cost(policy):
        return octl.simulate(problem, policy, initial=starts, duration=15, paths=False).cost.mean()

    best = octl.solve(problem, octl.Bridge(grid, octl.ValueIteration()))
    print(f"Value iteration costs {cost(best.policy):.3f}")
    for learner in (
        learn.QLearning(grid=octl.Grid(problem.model, 15), steps=20_000),
        learn.FittedQ(steps=5000),
        learn.PolicyGradient(steps=10_000, batch=300),
    ):
        for shield in (None, solved):
            runs = [
                octl.solve(problem, learner.replace(dt=0.2, safety=shield, rng=k))
                for k in SEEDS[:3]
            ]
            violations = [int(run.history.violations[-1]) for run in runs]
            costs = np.round([cost(run.policy) for run in runs], 3)
            print(type(learner).__name__, f"{bool(shield)=}, {violations=}, costs {costs}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("bandit", "river", "safety"):
        {"bandit": bandit, "river": river, "safety": safety}[part]()
