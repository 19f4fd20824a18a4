import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octl
from octl import MDP, ModelError, mdp
from tests.mdp import cases

rngs = st.integers(0, 2**32).map(np.random.default_rng)


def mixed(rng, problem):
    weights = rng.random(problem.allowed.shape) * problem.allowed
    return weights / weights.sum(axis=1, keepdims=True)


def test_a_student_can_write_both_algorithms():
    world = mdp.four_by_three()
    plan, values, policy = octl.solve(world), np.zeros(11), "uniform"
    for _ in range(100):
        values = mdp.backup(world, values)
    for _ in range(5):
        policy = mdp.greedy(world, mdp.evaluate(world, policy))
    assert mdp.q_values(world, values) == pytest.approx(plan.q)
    assert np.array_equal(policy, plan.actions)


@given(rngs, st.sampled_from([4, 200]))
def test_value_and_occupancy_solve_their_linear_systems(rng, states):
    problem = cases.discounted(rng, states, 2, 0.95)
    policy = mixed(rng, problem) * ~problem.terminal[:, None]
    system = np.eye(states) - 0.95 * np.einsum("sa,sat->st", policy, cases.dense(problem))
    earned = (policy * problem.rewards).sum(axis=1) + problem.terminal * problem.payoffs
    values, visits = np.linalg.solve(system, earned), np.linalg.solve(system.T, problem.initial)
    assert mdp.evaluate(problem, policy) == pytest.approx(values, abs=1e-10)
    assert mdp.backup(problem, values, policy) == pytest.approx(values, abs=1e-10)
    assert mdp.occupancy(problem, policy) == pytest.approx(visits[:, None] * policy, abs=1e-10)


def test_a_policy_that_never_ends():
    corridor = mdp.gridworld(".#.S.G", 1, step=-1)
    policy = [3, 3, 3, 1, 0]
    assert mdp.evaluate(corridor, policy) == pytest.approx([-np.inf, -np.inf, -np.inf, 0, 1])
    assert mdp.occupancy(corridor, policy).sum(axis=1).tolist() == [0, np.inf, 1, 0, 0]
    assert mdp.evaluate(mdp.gridworld(".#.S.G", 1), policy) == pytest.approx([0, 0, 0, 1, 1])
    with pytest.raises(ModelError, match="Pass `steps`"):
        mdp.sample(corridor, policy)


def test_policies_in_every_form():
    problem = mdp.forest(5).replace(horizon=6)
    plan = octl.solve(problem)
    assert mdp.evaluate(problem, plan.policy) == pytest.approx(plan.values)
    assert (mdp.occupancy(problem, plan) * problem.rewards).sum() == pytest.approx(plan.values[0])
    for policy in 1, [1] * 5, [[0, 1]] * 5, lambda s: 1, lambda s: [0, 1]:
        assert mdp.evaluate(problem, policy).tolist() == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([1, 1], "each of the 5 states"),
        (2, "state 1, action 2, which is not"),
        (0.5, "action 0.5"),
        (np.ones((5, 3)), "sum to 1"),
        ("random", "uniform"),
    ],
)
def test_wrong_policies_are_named(policy, message):
    with pytest.raises(ModelError, match=message):
        mdp.evaluate(mdp.gambler(4), policy)


@pytest.mark.parametrize("kind", ["endless", "ending", "finite", "staged"])
def test_sampled_returns_average_to_the_value(kind):
    rng = np.random.default_rng(0)
    stages = [cases.discounted(rng, 8, 3, 0.8).replace(terminal={i: 5}) for i in range(3)]
    problem = {
        "endless": mdp.river_swim(3, 0.8),
        "ending": MDP.from_gymnasium(cases.TAXI, 0.9).replace(horizon=40),
        "finite": stages[0].replace(horizon=3, final_values=np.arange(8), initial=np.ones(8) / 8),
        "staged": MDP.from_stages(stages, np.arange(8)),
    }[kind]
    policy = octl.solve(problem) if kind == "ending" else "uniform"
    returns = mdp.sample(problem, policy, 10_000, rng=0).returns
    value = problem.initial @ mdp.evaluate(problem, policy)
    assert returns.mean() == pytest.approx(value, abs=4 * returns.std() / 100)


def test_episodes_hold_each_step():
    world = mdp.gridworld("S.G", 0.5, step=-1, exits={"G": 8})
    run = mdp.sample(world, 1)
    assert (run.states.tolist(), run.rewards.tolist()) == ([[0, 1, 2]], [[-1, 3]])
    assert (run.returns[0], run.ended[0], mdp.sample(world, 1, steps=1).ended[0]) == (
        0.5,
        True,
        False,
    )
    assert mdp.step(world, 1, 1) == (2, 3, True)


def test_steps_follow_the_transitions_and_their_own_rewards():
    river, rng = mdp.river_swim(), np.random.default_rng(0)
    steps = [mdp.step(river, 5, 1, rng=rng) for _ in range(2000)]
    assert set(steps) == {(5, 10_000, False), (4, 0, False)}
    assert steps.count((4, 0, False)) == pytest.approx(1400, abs=80)
