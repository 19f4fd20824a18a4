import numpy as np
import pytest

import octl
from octl import learn
from tests.learn.cases import ledge

PROBLEM, SAFE, GRID = ledge()
STARTS = np.array([[-0.5, 0], [0, 0.4], [0.3, -0.4]])
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def safety():
    return octl.solve(SAFE, octl.HJB(GRID))


@pytest.mark.parametrize(
    "learner",
    [
        learn.FittedQ(steps=3000, checkpoints=3),
        pytest.param(learn.QLearning(grid=octl.Grid(PROBLEM.model, 15), steps=20_000), marks=slow),
        pytest.param(learn.SemiGradientSarsa(steps=10_000, episode_steps=25), marks=slow),
        pytest.param(learn.PolicyGradient(steps=10_000, batch=300), marks=slow),
        pytest.param(learn.CrossEntropy(steps=10_000, episode_steps=25), marks=slow),
    ],
    ids=lambda learner: type(learner).__name__,
)
def test_behind_the_filter_there_are_no_violations_and_it_still_learns(learner, safety):
    learner = learner.replace(dt=0.2, rng=0)
    bold, careful = (octl.solve(PROBLEM, learner.replace(safety=s)) for s in (None, safety))
    assert bold.history.violations[-1] >= 10
    assert careful.history.violations[-1] == 0
    # Optimal control costs 0.370 on average from these starts, and staying put 1.1.
    costs = octl.simulate(PROBLEM, careful.policy, initial=STARTS, duration=15).cost
    assert costs.mean() < 0.5
