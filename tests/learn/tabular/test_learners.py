import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import octl
from octl import learn
from octl.mdp import cliff_walk, evaluate, four_by_three, garnet, inventory, river_swim, sample
from tests.learn.cases import black_box, episodic_river, loss, scalar_regulator, score

LEARNERS = [
    learn.QLearning(),
    learn.Sarsa(trace_decay=0.5),
    learn.DynaQ(),
    learn.DynaQ(prioritised=False),
    learn.CountedModel(),
    learn.UCBVI(),
    learn.PosteriorSampling(),
]
every_learner = pytest.mark.parametrize("learner", LEARNERS, ids=repr)


def endings():
    """Payoffs, a forbidden action, and a rich action that may lead to a dead end."""
    transitions = np.zeros((3, 4, 4))
    transitions[0, :2, 1], transitions[1, :2, 2] = 1, 1
    transitions[2, :2, 2:] = 0.5
    allowed = np.array([[1, 1, 1], [0, 1, 1], [0, 0, 0], [0, 0, 0]], bool)
    rewards = [[1, 0, 50], [99, 0, 50], [0, 0, 0], [0, 0, 0]]
    return octl.MDP(
        transitions, rewards, 0.9, terminal={2: 5}, allowed=allowed, dead_ends=True, initial=0
    )


@every_learner
@pytest.mark.parametrize(
    "mdp", [garnet(12, 3, 3, 0.8, rng=1), four_by_three(), inventory()], ids=repr
)
def test_the_policy_is_nearly_optimal(mdp, learner):
    solution = octl.solve(mdp, learner.replace(steps=30_000, rng=0))
    assert loss(mdp, solution) < 0.05 * abs(octl.solve(mdp).initial_value)
    assert solution.samples == solution.visits.sum() == solution.history.samples[-1] == 30_000


@every_learner
def test_payoffs_forbidden_actions_and_dead_ends(learner):
    solution = octl.solve(endings(), learner.replace(steps=3000, rng=0))
    assert solution.values == pytest.approx([5.05, 4.5, 5, -np.inf], abs=0.02)
    assert solution.actions[:2].tolist() == [0, 1]
    assert solution.visits[1, 0] == 0


@every_learner
def test_a_horizon_and_its_final_values(learner):
    mdp = garnet(4, 2, 2, 0.9, rng=3).replace(horizon=3, final_values=[4, 0, -2, 1])
    solution, plan = octl.solve(mdp, learner.replace(steps=20_000, rng=0)), octl.solve(mdp)
    # Sarsa's values include the cost of its exploration.
    slack = 0.3 if isinstance(learner, learn.Sarsa) else 0.1
    assert solution.stage_values[0] == pytest.approx(plan.values, abs=slack)
    assert loss(mdp, solution) < 0.02
    assert solution.policy(np.arange(4), 2).tolist() == solution.stage_actions[2].tolist()


def test_q_learning_follows_stages_that_differ():
    mdp = octl.MDP.from_stages([garnet(4, 2, 2, 1, rng=k) for k in range(3)])
    solution = octl.solve(mdp, learn.QLearning(rng=0))
    assert solution.values == pytest.approx(octl.solve(mdp).values, abs=0.03)


@given(st.integers(0, 1000), st.sampled_from([0, 0.5, 0.9]), st.sampled_from([1e-4, 1, -300]))
def test_q_learning_converges_at_any_scale(seed, discount, scale):
    mdp = garnet(5, 2, 2, discount, rng=seed)
    mdp = mdp.replace(rewards=mdp.rewards * scale)
    solution = octl.solve(mdp, learn.QLearning(steps=200_000, epsilon=1, rng=seed))
    assert np.abs(solution.q - octl.solve(mdp).q).max() < 0.04 * abs(scale) / (1 - discount)


def test_on_the_cliff_sarsa_earns_more_and_q_learning_learns_the_shorter_way():
    mdp, settings = cliff_walk(), {"steps": 20_000, "epsilon": 0.1, "step_size": 0.5, "rng": 0}
    q, sarsa = (octl.solve(mdp, kind(**settings)) for kind in (learn.QLearning, learn.Sarsa))
    assert loss(mdp, q) == 0
    assert np.nanmean(sarsa.history.returns[-400:]) > np.nanmean(q.history.returns[-400:]) + 10


@pytest.mark.parametrize("trace_decay", [0, 0.7, 1])
def test_one_episode_of_traces_by_hand(trace_decay):
    chain = octl.MDP(np.eye(5, k=1)[None], [0, 0, 0, 1, 0], 0.9, terminal=[4], initial=0)
    solution = octl.solve(chain, learn.Sarsa(steps=4, step_size=0.5, trace_decay=trace_decay))
    assert solution.values[:4] == pytest.approx(0.5 * (0.9 * trace_decay) ** np.arange(3, -1, -1))


def test_prioritised_sweeping_carries_one_reward_all_the_way_back():
    chain = octl.MDP(np.eye(31, k=1)[None], np.arange(31) == 29, 0.9, terminal=[30], initial=0)
    ranked, blind = (
        octl.solve(chain, learn.DynaQ(steps=30, planning=29, prioritised=p, rng=0))
        for p in (True, False)
    )
    assert ranked.values[:30] == pytest.approx(0.9 ** np.arange(29, -1, -1))
    assert blind.values[0] == 0


def test_posterior_sampling_beats_its_published_regret_on_the_river():
    mdp = episodic_river()
    assert octl.solve(mdp).initial_value == pytest.approx(3.397264, abs=1e-6)
    solutions = [
        octl.solve(mdp, learn.PosteriorSampling(steps=10_000, rng=k)) for k in range(100, 106)
    ]
    assert np.mean([learn.regret(mdp, s)[1][-1] for s in solutions]) < 68.8


@pytest.mark.parametrize("kind", [learn.CountedModel, learn.UCBVI, learn.PosteriorSampling])
def test_a_rare_reward_far_above_the_first_guess_is_found(kind):
    mdp = river_swim()
    solutions = (octl.solve(mdp, kind(steps=10_000, checkpoints=1, rng=k)) for k in range(5))
    assert all((solution.actions == 1).all() for solution in solutions)


@pytest.mark.parametrize("kind", [learn.QLearning, learn.Sarsa, learn.SemiGradientSarsa])
def test_a_constant_added_to_every_reward_does_not_hide_the_best_actions(kind):
    mdp = garnet(10, 3, 3, 0.9, rng=5)
    solution = octl.solve(mdp.replace(rewards=mdp.rewards + 1000), kind(steps=10_000, rng=0))
    assert loss(mdp, solution.actions) < 0.05 * octl.solve(mdp).initial_value


@pytest.mark.parametrize(
    "learner", [learn.QLearning(steps=8000), learn.CountedModel(steps=3000)], ids=repr
)
def test_learning_from_a_black_box(learner):
    env = black_box("FrozenLake-v1", is_slippery=False)
    first, again = (octl.solve(env, learner.replace(discount=0.9, rng=1)) for _ in range(2))
    assert first.value(0) == pytest.approx(0.9**5, abs=1e-3)
    assert np.array_equal(first.q, again.q)


def test_a_time_limit_is_not_an_end():
    class Fountain:
        observation_space, action_space = (
            gym.spaces.Discrete(1, start=7),
            gym.spaces.Discrete(1, start=-1),
        )

        def reset(self, seed=None):
            return 7, {}

        def step(self, action):
            return 7, -action, False, True, {}

    solution = octl.solve(Fountain(), learn.QLearning(steps=200, step_size=1, discount=0.5))
    assert (solution.value(7), solution.policy(7)) == (2, -1)


def test_tuple_observations():
    solution = octl.solve(gym.make("Blackjack-v1"), learn.QLearning(steps=5000, discount=1, rng=0))
    assert solution.policy((20, 10, 0)) == 0
    assert score("Blackjack-v1", solution.policy, 200) > -0.3


def test_learning_from_a_log():
    mdp = inventory()
    path = sample(mdp, np.full((6, 3), 1 / 3), steps=5000, rng=0)
    log = learn.Log(path.states[0, :-1], path.actions[0], path.rewards[0], path.states[0, 1:])
    counted = octl.solve(log, learn.CountedModel(discount=0.95))
    replayed = octl.solve(log, learn.QLearning(discount=0.95, steps=2e6, rng=0))
    assert counted.samples == replayed.samples == 5000
    assert replayed.q == pytest.approx(counted.q, abs=0.1)
    assert evaluate(mdp, counted) == pytest.approx(octl.solve(mdp).values, rel=0.03)


def test_an_action_missing_from_the_log_is_never_chosen():
    solution = octl.solve(
        learn.Log([0, 0], [1, 2], [-5, -3], [0, 0]), learn.QLearning(steps=500, discount=0.5)
    )
    assert (solution.actions[0], solution.values[0]) == pytest.approx((2, -6), abs=0.01)


def test_through_the_bridge_and_on_the_motion_itself(tmp_path):
    problem, p, _ = scalar_regulator()
    grid = octl.Grid(problem.model, 21)
    direct = learn.QLearning(grid=grid, actions=11, steps=15_000, episode_steps=4, rng=0)
    for method in (octl.Bridge(grid, learn.QLearning(steps=1e6, rng=0), actions=11), direct):
        octl.save(octl.solve(problem, method), tmp_path / "q.octl")
        solution = octl.load(tmp_path / "q.octl")
        for policy in (solution.policy, solution.history.checkpoints[-1].policy):
            assert octl.simulate(problem, policy, initial=[0.9]).cost == pytest.approx(
                p * 0.81, rel=0.1
            )
        assert solution.value([0.9]) == pytest.approx(p * 0.81, rel=0.1)


def test_a_generator_gives_a_repeatable_method_and_solutions_survive(tmp_path):
    mdp, method = four_by_three(), learn.CountedModel(steps=2000, rng=np.random.default_rng(0))
    solution = octl.solve(mdp, method)
    octl.save(solution, tmp_path / "table.octl")
    copies = (
        octl.solve(mdp, method),
        octl.load(tmp_path / "table.octl"),
        pickle.loads(pickle.dumps(solution)),
    )
    for copy in copies:
        assert np.array_equal(copy.q, solution.q)
        assert copy.policy(mdp.state_labels[3]) == solution.actions[3]
    assert solution.plot().get_xlabel() == "samples"


def test_a_long_history_is_merged_without_losing_reward():
    coin = octl.MDP([[[0, 1], [0, 1]]] * 2, [[0, 1], [0, 0]], 1, terminal=[1])
    solution = octl.solve(coin, learn.QLearning(steps=1e6, rng=0))
    history = solution.history
    assert len(history.samples) <= 250_000
    assert history.returns @ np.diff(history.episodes, prepend=0) == pytest.approx(
        solution.visits[0, 1]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learn.QLearning(step_size=2), "at most 1"),
        (lambda: learn.QLearning(epsilon=(1, 0.5, 0)), "pair"),
        (lambda: learn.QLearning(rng=-1), "`rng`"),
        (lambda: learn.Log([0, 1, 2], [0, 0], [1, 1], [1, 2]), r"x\[:-1\]"),
        (
            lambda: octl.solve(inventory(), learn.QLearning(discount=0.5)),
            "discounts each step by 0.95",
        ),
        (lambda: octl.solve(inventory(), learn.QLearning(dt=0.1)), "`dt` has no meaning"),
        (lambda: octl.solve(inventory().replace(discount=1), learn.QLearning()), "no end"),
        (lambda: octl.solve(scalar_regulator()[0], learn.QLearning()), "Bridge"),
        (lambda: octl.solve(gym.make("CartPole-v1"), learn.QLearning()), "grid="),
        (lambda: octl.solve(learn.Log([0.5], [0], [1], [0]), learn.QLearning()), "FittedQ"),
        (lambda: octl.solve(learn.Log([0], [0], [1], [0]), learn.Sarsa()), "a log"),
        (lambda: octl.solve(inventory(), learn.QLearning(steps=9)).policy(6), "0 to 5"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(octl.ModelError, match=message):
        call()


DYNA_MAZE = """
. . . . . . . # +
. . # . . . . # .
S . # . . . . # .
. . # . . . . . .
. . . . . # . . .
. . . . . . . . .
"""


def test_a_discount_does_not_cut_episodes_before_a_distant_goal_is_found():
    maze = octl.mdp.gridworld(DYNA_MAZE, discount=0.95)
    runs = [octl.solve(maze, learn.QLearning(steps=5000, rng=seed)) for seed in range(20)]
    assert sum(maze.initial @ evaluate(maze, run.actions) > 0 for run in runs) >= 12
    assert runs[0].plot_values().images[0].get_array().shape == (6, 9)


def test_what_was_learned_from_a_log_is_drawn_as_values():
    log = learn.Log([0, 1], [0, 0], [0, 1], [1, 0])
    solution = octl.solve(log, learn.QLearning(discount=0.5, rng=0))
    assert solution.plot().lines[0].get_ydata() == pytest.approx([2 / 3, 4 / 3], abs=0.01)
    assert "No episode finished" in solution.history.plot().get_title()
