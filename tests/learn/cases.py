"""Problems that the tests of several learners share."""

import gymnasium as gym
import numpy as np

import octl
from octl.mdp import evaluate


def episodic_river():
    """RiverSwim as in Osband, Russo and Van Roy (2013). An episode is worth 3.397264."""
    transitions, rewards = np.zeros((2, 6, 6)), np.zeros((6, 2))
    transitions[0, range(6), [0, 0, 1, 2, 3, 4]] = 1
    for s in range(1, 5):
        transitions[1, s, s - 1 : s + 2] = 0.05, 0.6, 0.35
    transitions[1, 0, :2] = transitions[1, 5, 4:] = 0.4, 0.6
    rewards[0, 0], rewards[5, 1] = 0.005, 1
    return octl.MDP(transitions, rewards, 1, initial=0, horizon=20)


def loss(mdp, solution):
    starts = mdp.initial > 0
    return octl.solve(mdp).initial_value - mdp.initial[starts] @ evaluate(mdp, solution)[starts]


def black_box(name, **options):
    """An environment with nothing to read but its spaces."""
    env = gym.make(name, **options)

    class Box:
        __slots__ = ()
        observation_space, action_space = env.observation_space, env.action_space

        def reset(self, seed=None):
            return env.reset(seed=seed)

        def step(self, action):
            return env.step(action)

    return Box()


def score(name, policy, episodes=5):
    env, total = gym.make(name), 0
    for seed in range(episodes):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, over = total + reward, terminated or truncated
    return total / episodes


def scalar_regulator():
    """x′ = 0.9 x + u at cost x² + u² and γ = 0.9, with its Riccati P and gain."""
    model = octl.Model(
        lambda x, u: 0.9 * x.x + u.u,
        states={"x": octl.Real(span=(-1, 1))},
        controls={"u": octl.Real(-1, 1)},
        dt=1,
    )
    problem = octl.Problem(
        model, running_cost=lambda x, u: x.x**2 + u.u**2, horizon=np.inf, discount_rate=-np.log(0.9)
    )
    p = 0
    for _ in range(200):
        gain = 0.81 * p / (1 + 0.9 * p)
        p = 1 + gain**2 + 0.9 * p * (0.9 - gain) ** 2
    return problem, p, gain


def ledge():
    """A cart that should park at x = 0.6, near a wall at x = 1; and its safe set."""
    model = octl.Model(
        lambda x, u: (x.v, u.a),
        states={"x": octl.Real(span=(-1, 1)), "v": octl.Real(span=(-1.5, 1.5))},
        controls={"a": octl.Real(-1, 1)},
    )
    problem = octl.Problem(
        model,
        running_cost=lambda x, u: (x.x - 0.6) ** 2 + 0.1 * x.v**2 + 0.01 * u.a**2,
        constraints=lambda x: [x.x <= 1, x.x >= -1],
        horizon=np.inf,
        discount_rate=0.5,
        initial={"x": (-0.6, 0.6), "v": (-0.5, 0.5)},
    )
    safe = octl.Reachability(model, stay=lambda x: [x.x <= 1, x.x >= -1], horizon=np.inf)
    return problem, safe, octl.Grid(model, x=(-1.3, 1.3, 61), v=(-2.6, 2.6, 61))
