import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octl
from octl import MDP
from octl.mdp import AverageReward, forest
from tests.mdp import cases


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_gains_are_the_best_of_all_policies(seed, states):
    problem = cases.discounted(np.random.default_rng(seed), states, 2, 1)
    plan, known = octl.solve(problem, AverageReward()), cases.by_enumeration(problem) / 2**30
    assert plan.values == pytest.approx(known, abs=plan.error + 2e-7)
    assert cases.totals(problem, plan.actions) / 2**30 == pytest.approx(known, abs=2e-6)
    live = ~problem.terminal
    assert plan.q.max(axis=1)[live] == pytest.approx((plan.values + plan.bias)[live], abs=2e-6)


def test_moving_on_pays_when_the_future_counts():
    problem = MDP([np.eye(2), [[0, 1], [0, 1]]], [[1, 0], [2, 2]], 1)
    plan = octl.solve(problem, AverageReward())
    assert (plan.gain, plan.policy(0)) == (pytest.approx(2), 1)
    assert [octl.solve(problem.replace(discount=g)).policy(0) for g in (0.49, 0.51)] == [0, 1]
    with pytest.raises(octl.SolveError, match=r"infinite.*AverageReward"):
        octl.solve(problem)


def test_long_queue_has_its_known_mean_length():
    def outcomes(n, _):
        return [(0.45, min(n + 1, 2000), -n), (0.55, max(n - 1, 0), -n)]

    plan = octl.solve(MDP.from_function(outcomes, 2001, 1, 1), AverageReward())
    assert abs(plan.gain + 4.5) <= plan.error <= 1e-6


def test_refusals():
    with pytest.raises(octl.UnsupportedError, match="discount=1"):
        octl.solve(forest(), AverageReward())
    with pytest.raises(octl.SolveError, match="max_iterations"):
        octl.solve(forest(discount=1), AverageReward(max_iterations=2))
