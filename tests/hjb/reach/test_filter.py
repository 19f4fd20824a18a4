import numpy as np
import pytest

import octl
from tests.hjb.reach.games import braking, braking_margin

PUSH = 0.25


@pytest.fixture(scope="module")
def safe():
    game = braking(PUSH)
    return octl.solve(game, octl.HJB(octl.Grid(game.model, 101)))


@pytest.mark.parametrize("dt", [0.02, 0.2])
def test_a_thousand_random_policies_never_cross_the_wall(safe, dt):
    rng, count = np.random.default_rng(0), 1000
    shield = octl.SafetyFilter(safe, lambda x: 0, period=dt)
    x = rng.uniform(-2, 2, (20 * count, 2))
    x = x[shield.allows(x)][:count]
    gains, bias, pace = (
        rng.normal(0, 3, (count, 2)),
        rng.normal(0, 1, count),
        rng.uniform(0, 3, count),
    )

    def farthest(x, filtered):
        far = np.zeros(count)
        for t in np.arange(0, 8, dt):
            u = np.clip((gains * x).sum(axis=1) + bias * np.cos(pace * t), -1, 1)[:, None]
            a = (shield.correct(x, u) if filtered else u)[:, 0] + PUSH * np.sign(x[:, 1])
            for h in np.full(10, dt / 10):
                x = x + np.column_stack([x[:, 1] * h + a * h**2 / 2, a * h])
                far = np.maximum(far, abs(x[:, 0]))
        return far

    assert len(x) == count
    assert 0.9 < farthest(x, filtered=True).max() <= 1
    assert np.mean(farthest(x, filtered=False) > 1) > 0.7


def test_the_control_changes_only_as_much_as_needed(safe):
    shield = octl.SafetyFilter(safe, lambda x: 1.0, period=0.2)
    assert shield([0, 0]) == [1]
    x = np.column_stack([np.linspace(0, 0.7, 200), np.full(200, 0.5)])
    u = shield(x)[:, 0]
    between = abs(u) < 0.95
    assert between.sum() > 20
    # Wherever it steps in, the held control ends on the margin that it keeps.
    a = u[between] + PUSH
    after = x[between] + np.column_stack([0.5 * 0.2 + a * 0.02, a * 0.2])
    np.testing.assert_allclose(braking_margin(after, PUSH), shield.kept, atol=0.01)


@pytest.mark.parametrize("traced", [False, True])
def test_it_runs_in_the_simulator_against_the_worst_disturbance(safe, traced):
    def reckless(x):
        return 1 + 0 * x[0]

    policy = octl.Policy(safe.problem.model, reckless) if traced else reckless
    settings = {"initial": [0, 0], "duration": 5, "dt": 0.05, "disturbance": safe.disturbance}
    assert octl.simulate(safe.problem, policy, **settings).status == "violated"
    run = octl.simulate(safe.problem, octl.SafetyFilter(safe, policy), **settings)
    assert run.status == "ok"
    assert 0.8 < run["x"].max() <= 1


def test_it_needs_a_solved_game():
    with pytest.raises(octl.ModelError, match="solved Reachability"):
        octl.SafetyFilter(braking(), lambda x: 0)


def test_an_unstable_system_keeps_most_of_its_safe_set():
    rope = octl.Model(
        lambda x, u: (x.v, 4 * x.p + 3 * u.a), states=["p", "v"], controls={"a": (-1, 1)}
    )
    game = octl.Reachability(rope, stay=lambda x: abs(x.p) <= 1, horizon=np.inf)
    grid = octl.Grid(rope, p=(-1.3, 1.3, 61), v=(-4.5, 4.5, 61))
    pushing = octl.Policy(rope, lambda x: np.sign(x.v))
    shield = octl.SafetyFilter(octl.solve(game, octl.HJB(grid)), pushing, period=0.1)
    x = grid.nodes[shield.allows(grid.nodes)]
    # Beyond these two lines, the stable manifolds under full thrust, nothing can hold it.
    assert (abs(x[:, 1] + 2 * x[:, 0]) <= 1.5).all()
    assert len(x) > 0.8 * np.sum(shield.solution.values >= 0)
    assert (octl.simulate(game, shield, initial=x, duration=5).status == "ok").all()
