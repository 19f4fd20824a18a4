import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import octl

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples" / "robots"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        return SimpleNamespace(**found)

    return run


def test_the_cart_pole_balances_with_the_wrong_masses_only_when_tracked(example):
    found = example("cart_pole_tracking")
    np.testing.assert_allclose(found.tracked.x[-1], 0, atol=0.01)
    assert abs(octl.wrap(found.blind["theta"][-1])) > 1


def test_the_acrobot_swings_up_and_balances(example):
    found = example("acrobot")
    np.testing.assert_allclose(found.run.x[-1], [np.pi, 0, 0, 0], atol=1e-4)
    within = found.region.level_set.contains(found.region.starts)
    assert within.any()
    assert found.region.inside[within].all()


def test_the_quadrotor_follows_its_course_at_nearly_the_least_cost(example):
    found = example("quadrotor_ilqr")
    assert found.miss < 0.15
    best = octl.solve(found.problem, octl.Collocation(guess=found.plan.trajectory, tol=1e-4))
    assert 0 < found.plan.cost - best.cost < found.plan.error < 0.01 * best.cost


def test_three_quadrotors_change_places_and_keep_apart(example):
    found = example("three_quadrotors")
    places = found.run(np.linspace(0, 4, 2001)).reshape(-1, 3, 6)[..., :2]
    np.testing.assert_allclose(places[-1], list(found.goals.values()), atol=1e-4)
    gaps = np.linalg.norm(places - np.roll(places, 1, axis=1), axis=-1)
    assert gaps.min() == pytest.approx(0.8, abs=1e-3)


def test_mpc_docks_within_the_corridor_and_lqr_does_not(example):
    found = example("docking_mpc")
    assert (found.run.status, found.heedless.status) == ("ok", "violated")
    np.testing.assert_allclose(found.run.x[-1], 0, atol=1e-2)


def test_the_cranes_load_arrives_and_hangs_still(example):
    found = example("urdf_crane")
    assert found.run.status == "ok"
    place = [1.6 * np.cos(0.6), 1.6 * np.sin(0.6)]
    np.testing.assert_allclose(found.load(found.run.x[-1])[:2], place, atol=1e-3)
