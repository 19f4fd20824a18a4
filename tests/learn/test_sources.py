"""Every learner, on every kind of statement that it takes, and through a file."""

import gymnasium as gym
import numpy as np
import pytest

import octl
from octl import learn
from tests.learn.cases import black_box, scalar_regulator

TABULAR = [
    learn.QLearning(steps=3000),
    learn.Sarsa(steps=3000),
    learn.DynaQ(steps=1000),
    learn.CountedModel(steps=1000),
    learn.UCBVI(steps=1000),
    learn.PosteriorSampling(steps=1000),
]
APPROXIMATE = [
    learn.SemiGradientSarsa(steps=1000),
    learn.FittedQ(steps=600),
    learn.PolicyGradient(steps=1500, batch=100),
    learn.CrossEntropy(steps=4000, population=10),
]
CONTROLLERS = [m.replace(rng=0, checkpoints=2, episode_steps=5) for m in TABULAR + APPROXIMATE]
PROBLEM, P, GAIN = scalar_regulator()
GRID = octl.Grid(PROBLEM.model, 11)
LEVELS = np.linspace(-0.6, 0.6, 5)
# Action 1 moves on and pays at the end. Action 0 stays, at a small cost.
CORRIDOR = octl.MDP(
    [np.eye(3), np.eye(3, k=1)], [[-0.1, 0], [-0.1, 1], [0, 0]], 0.9, terminal=[2], initial=0
)


class Corridor:
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, seed=None):
        self._state = 0
        return 0, {}

    def step(self, action):
        self._state += action
        ended = self._state == 2
        return self._state, 1.0 * ended if action else -0.1, ended, False, {}


class Regulator:
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, seed=None):
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._x = self._rng.uniform(-1, 1, 1)
        return self._x, {}

    def step(self, u):
        cost, self._x = self._x @ self._x + u @ u, np.clip(0.9 * self._x + u, -1, 1)
        return self._x, -cost, False, False, {}


def through_a_file(solution, folder):
    octl.save(solution, folder / "learned.octl")
    return octl.load(folder / "learned.octl")


def name(method):
    return type(method).__name__


@pytest.mark.parametrize("statement", [CORRIDOR, Corridor()], ids=["mdp", "environment"])
@pytest.mark.parametrize("learner", CONTROLLERS, ids=name)
def test_over_numbered_states(learner, statement, tmp_path):
    solution = octl.solve(statement, learner.replace(discount=0.9))
    loaded = through_a_file(solution, tmp_path)
    assert [loaded.policy(0), loaded.policy(1)] == [1, 1]
    assert loaded.samples == loaded.history.checkpoints[-1].samples == learner.steps


@pytest.mark.parametrize("source", ["problem", "environment", "bridge"])
@pytest.mark.parametrize("learner", CONTROLLERS, ids=name)
def test_over_continuous_states(learner, source, tmp_path):
    if source == "bridge":
        solution = octl.solve(PROBLEM, octl.Bridge(GRID, learner, actions=LEVELS))
    else:
        grid = GRID if isinstance(learner, tuple(map(type, TABULAR))) else None
        statement = PROBLEM if source == "problem" else Regulator()
        solution = octl.solve(statement, learner.replace(grid=grid, actions=LEVELS, discount=0.9))
    policy, cost = through_a_file(solution, tmp_path).policy, 0
    for start in (-0.9, 0.9):
        x = np.array([start])
        for k in range(3):
            u = policy(x)
            cost, x = cost + 0.9**k * (x @ x + u @ u), np.clip(0.9 * x + u, -1, 1)
    # Over three steps, the optimum costs 2.35 and doing nothing 3.66.
    assert cost < 3.1


@pytest.mark.parametrize("statement", [CORRIDOR, Corridor()], ids=["mdp", "environment"])
@pytest.mark.parametrize("kind", [learn.TD, learn.LSTD])
def test_evaluating_over_numbered_states(kind, statement, tmp_path):
    solution = octl.solve(statement, kind(policy=1, steps=300, discount=0.9, rng=0))
    assert through_a_file(solution, tmp_path).value([0, 1]) == pytest.approx([0.9, 1], abs=0.01)


@pytest.mark.parametrize("kind", [learn.TD, learn.LSTD])
def test_evaluating_over_continuous_states(kind, tmp_path):
    lqr = octl.solve(PROBLEM, octl.LQR(about=[0])).policy
    method = kind(
        lambda x: [x[0] ** 2], policy=lqr, steps=600, episode_steps=2, discount=0.9, rng=0
    )
    for statement, sign in ((PROBLEM, 1), (Regulator(), -1)):
        loaded = through_a_file(octl.solve(statement, method), tmp_path)
        assert loaded.value([0.5]) == pytest.approx(sign * P / 4, rel=0.01)


@pytest.mark.parametrize(
    "learner", [learn.QLearning(steps=3000), learn.CountedModel(), learn.FittedQ()], ids=name
)
def test_from_a_log(learner, tmp_path):
    rows = np.tile(
        [[0, 0, 0.01, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0.01, 1, 0], [1, 1, 1, 2, 1]], (50, 1)
    )
    solution = octl.solve(learn.Log(*rows.T), learner.replace(discount=0.9, rng=0))
    loaded = through_a_file(solution, tmp_path)
    assert [loaded.policy(0), loaded.policy(1)] == [1, 1]
    assert loaded.value(0) == pytest.approx(0.9, abs=0.02)


def test_values_take_observations_as_policies_do():
    grid = octl.Grid(octl.systems.pendulum(), 5)
    for learner in (learn.QLearning(grid=grid), learn.SemiGradientSarsa(), learn.FittedQ()):
        method = learner.replace(steps=200, angles=[(0, 1)], checkpoints=1, rng=0)
        value = octl.solve(black_box("Pendulum-v1"), method).value
        assert value([np.cos(3), np.sin(3), 1]) == pytest.approx(value([3, 1]))


def test_lstd_from_a_log_with_a_feature_matrix():
    log = learn.Log([0, 1], [1, 1], [0, 1], [1, 2], [False, True])
    solution = octl.solve(log, learn.LSTD([[1, 0], [1, 1], [0, 0]], discount=0.9))
    assert solution.weights[:, 0] == pytest.approx([0.9, 0.1])
    assert solution.policy(0) == 1


def test_in_a_comparison_on_an_mdp():
    report = octl.compare(CORRIDOR, {name(m): m for m in CONTROLLERS}, rng=0)
    for method in CONTROLLERS:
        assert report[name(method)].excess == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_in_a_comparison_on_a_problem():
    methods = {name(m): m.replace(actions=LEVELS, grid=GRID) for m in CONTROLLERS}
    methods["bridge"] = octl.Bridge(GRID, CONTROLLERS[0], actions=LEVELS)
    report = octl.compare(
        PROBLEM, methods, starts=[[-0.9], [0.9]], reference=lambda x: P * x[0] ** 2, rng=0
    )
    # Doing nothing has an excess of 1.5.
    assert max(report[key].excess for key in methods) < 1
