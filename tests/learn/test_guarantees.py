import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octl
from octl import learn
from octl.mdp import cliff_walk, four_by_three, garnet, occupancy
from tests.learn.cases import episodic_river, loss

CYCLE = octl.MDP([[[0, 1], [1, 0]]], [0, 0], 0.99)


def test_the_two_errors_rank_estimates_in_opposite_orders():
    biased, alternating = learn.errors(CYCLE, [100, 100]), learn.errors(CYCLE, [[1], [-1]])
    assert (biased.bellman_error, biased.value_error) == pytest.approx((1, 100))
    assert (alternating.bellman_error, alternating.value_error) == pytest.approx((1.99, 1))
    assert (biased.bounds[1], alternating.bounds[0]) == pytest.approx((100, 1))
    assert len(biased.plot().lines) == 3


def test_at_one_transition_either_error_can_vanish_without_the_other():
    hidden, alarming = (learn.errors(CYCLE, q) for q in ([1, 1 / 0.99], [0, -1 / 0.99]))
    assert (hidden.residuals[0], hidden.gaps[0]) == pytest.approx((0, 1))
    assert (alarming.residuals[0], alarming.gaps[0]) == pytest.approx((1, 0))


@given(st.integers(0, 1000), st.sampled_from([(6,), (6, 3)]), st.sampled_from([None, 1]))
def test_the_bellman_error_brackets_the_value_error(seed, shape, policy):
    mdp = garnet(6, 3, 2, 0.9, rng=seed)
    found = learn.errors(mdp, 5 * np.random.default_rng(seed).normal(size=shape), policy)
    assert found.bounds[0] - 1e-9 <= found.value_error <= found.bounds[1] + 1e-9
    assert policy or found.policy_loss <= 2 * found.value_error / 0.1


def test_the_optimum_has_no_error():
    mdp = four_by_three()
    plan = octl.solve(mdp)
    for estimate in (plan, plan.values, plan.q):
        found = learn.errors(mdp, estimate)
        assert max(found.bellman_error, found.value_error, found.policy_loss) < 1e-9


def test_bairds_star_by_expected_updates():
    star = learn.baird()
    motion = learn.expected_td(star.mdp, star.features, star.policy)
    assert motion.iterate(star.initial, 0.01, 1000)[-1] == pytest.approx(
        [114.433716] * 6 + [6.850030, 335.001209], abs=1e-6
    )
    assert motion.eigenvalues == pytest.approx([0.23925, 0.02218, 0] + [-4 / 7] * 5, abs=1e-5)
    stable = [
        learn.expected_td(learn.baird(g).mdp, star.features, 1).stable for g in (0.882, 0.884)
    ]
    assert stable == [True, False]


def test_sampled_td_diverges_on_bairds_star_off_policy_only():
    star = learn.baird()
    method = learn.TD(
        star.features, policy=star.policy, initial=star.initial, step_size=0.01, steps=1000, rng=0
    )
    with pytest.raises(octl.SolveError, match="TD diverged") as caught:
        octl.solve(star.mdp, method.replace(behaviour=star.behaviour))
    history = caught.value.last.history
    assert 0 < history.diverged < 1000
    assert history.sizes[-1] > 100
    assert history.plot().get_ylabel() == "largest estimate"
    assert octl.solve(star.mdp, method).history.diverged is None


def test_fitted_value_iteration_diverges_as_tsitsiklis_and_van_roy_showed():
    example = learn.tsitsiklis_van_roy()
    method = learn.FittedValueIteration(example.features, initial=example.initial)
    with pytest.raises(octl.SolveError, match="diverged") as caught:
        octl.solve(example.mdp, method.replace(iterations=50))
    assert caught.value.last.weights.item() == pytest.approx(174.848, abs=1e-3)
    assert caught.value.last.plot().get_yscale() == "log"
    gentler = learn.tsitsiklis_van_roy(0.85).mdp
    with pytest.raises(octl.SolveError, match="still moved") as caught:
        octl.solve(gentler, method.replace(iterations=1))
    assert caught.value.last.weights.item() == pytest.approx(0.952)
    assert abs(octl.solve(gentler, method).weights.item()) < 1e-5


def test_td_on_the_first_transition_alone():
    example = learn.tsitsiklis_van_roy()
    motion = learn.expected_td(example.mdp, example.features, 0, [1, 0, 0])
    assert motion.iterate(1, 0.1, 1)[1] == pytest.approx(1 + 0.1 * (2 * 0.99 - 1))


def test_regret_equals_the_shortfall_in_return_on_average():
    mdp = episodic_river()
    solution = octl.solve(mdp, learn.QLearning(steps=400_000, epsilon=0.3, rng=0))
    samples, regret = learn.regret(mdp, solution)
    assert samples[-1] == 400_000
    assert regret[-1] == pytest.approx(np.sum(3.397264 - solution.history.returns), rel=0.02)


def test_counting_needs_fewer_samples_than_q_learning():
    mdp = cliff_walk(0.95)
    slow, quick = (
        learn.samples_needed(mdp, kind(steps=30_000), 0.1, seeds=7, rng=0)
        for kind in (learn.QLearning, learn.CountedModel)
    )
    assert quick.interval()[1] < slow.interval()[0]
    assert quick.interval()[0] < quick.needed.min() <= quick.needed.max() == quick.interval()[1]
    assert "7 of 7 seeds" in repr(quick)
    assert quick.plot().get_xscale() == "log"


def test_a_seed_arrives_only_when_it_stays():
    study = learn.SampleComplexity(
        np.tile([1, 2, 4], (3, 1)), np.array([[0, 9, 0], [9, 0, 0], [0, 0, 9]]), 1
    )
    assert study.needed.tolist() == [4, 2, np.inf]
    assert study.interval() == (0, np.inf)


def test_safe_actions_keep_a_learner_off_the_ice_holes():
    mdp = octl.MDP.from_gymnasium("FrozenLake8x8-v1", 0.99)
    holes = [19, 29, 35, 41, 42, 46, 49, 52, 54, 59]
    safe, learner = learn.safe_actions(mdp, holes), learn.QLearning(steps=1e6, unsafe=holes, rng=0)
    bold, careful = octl.solve(mdp, learner), octl.solve(mdp, learner.replace(safety=safe))
    assert bold.history.violations[-1] > 1000
    assert careful.history.violations[-1] == 0
    assert occupancy(mdp, careful)[holes].sum() == 0
    assert loss(mdp.replace(allowed=safe | ~safe.any(axis=1, keepdims=True)), careful) < 0.1


def test_td_with_one_feature_for_each_state_rests_at_the_true_values():
    # V₀ = 1 + V₁/2 and V₁ = V₀/2.
    mdp = octl.MDP([[[0, 1], [1, 0]]], [[1], [0]], 0.5)
    motion = learn.expected_td(mdp, np.eye(2), 0, [3, 1])
    assert motion.fixed_point == pytest.approx([4 / 3, 2 / 3])


def test_the_interval_for_a_median_of_twenty_runs_from_the_sixth_to_the_fifteenth():
    # Seed k arrives at k samples, and the lower end is taken back by one checkpoint.
    samples = np.tile(np.arange(1, 21), (20, 1))
    assert learn.SampleComplexity(samples, 1.0 * (samples < samples.T), 0.5).interval() == (5, 15)
