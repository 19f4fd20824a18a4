import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octl
from octl.systems import from_urdf, link_position
from tests.systems.robots import ARM, Reference, arm, gap, random_robot, slope

KINDS = ["revolute", "continuous", "prismatic", "fixed"]


@settings(max_examples=15)
@given(st.integers(0, 1000), st.lists(st.sampled_from(KINDS), max_size=7), st.permutations(KINDS))
def test_askew_branching_robots_match_pinocchio(seed, some, each):
    text = random_robot(seed, some + each)

    assert gap(from_urdf(text), text) < 1e-9


@pytest.mark.parametrize("kind", KINDS[:3])
def test_one_joint_matches_pinocchio(kind):
    text = random_robot(0, [kind])

    assert gap(from_urdf(text), text) < 1e-9


def test_limits_become_bounds_and_passive_joints_lose_their_control():
    model = pickle.loads(pickle.dumps(from_urdf(ARM, passive="shoulder")))
    x = [0.3, -0.5, 1, 2]

    assert list(model.states) == ["shoulder", "elbow", "shoulder_dot", "elbow_dot"]
    assert list(model.states.periodic) == [True, False, False, False]
    assert [*model.states.lo[1::2], *model.states.hi[1::2]] == [-2, -4, 1.5, 4]
    assert (list(model.controls), *model.controls.hi) == (["elbow_effort"], 7)
    truth = Reference(ARM, ["shoulder", "elbow"]).accelerations(x[:2], x[2:], [0, 3])
    assert model(x, [3])[2:] == pytest.approx(truth, abs=1e-9)


def test_transmissions_say_which_joints_have_motors():
    text = arm(("</robot>", '<transmission><joint name="elbow"/></transmission></robot>'))

    assert list(from_urdf(text).controls) == ["elbow_effort"]
    assert len(from_urdf(text, passive=[]).controls) == 2
    assert not from_urdf(text, passive=["shoulder", "elbow"]).controls


def test_parameters_make_a_mismatched_plant():
    plant = from_urdf(ARM).replace(params={"lower_mass": 0.9, "shoulder_damping": 2})

    assert gap(plant, arm(('value="0.5"', 'value="0.9"'), ('damping="0.3"', 'damping="2"'))) < 1e-9


def test_gravity_sideways_is_a_base_on_a_wall():
    turned = arm(('<axis xyz="0 1 0"/>', f'<axis xyz="0 1 0"/><origin rpy="0 {np.pi / 2} 0"/>'))

    assert gap(from_urdf(ARM, gravity=(9.81, 0, 0)), turned) < 1e-9


def test_a_locked_joint_is_a_weld():
    welded = arm(('"revolute"', '"fixed"'), ('xyz="0 0 -0.6"', 'xyz="0 0 -0.6" rpy="0.7 0 0"'))

    assert gap(from_urdf(ARM, locked={"elbow": 0.7}), welded) < 1e-9


def test_a_mimic_joint_moves_as_a_gear_would():
    model = from_urdf(arm(("<limit", '<mimic joint="shoulder" multiplier="-2" offset="1"/><limit')))
    free, gear = Reference(ARM, ["shoulder", "elbow"]), np.array([1, -2])
    q, v = np.array([0.4, 1 - 2 * 0.4]), gear * 1.3
    pin = free.pin
    arguments = free.model, free.data, pin.integrate(free.model, pin.neutral(free.model), q)

    effort = pin.rnea(*arguments, v, gear * slope(model, [0.4, 1.3], 5)[1]) + v * [0.3, 0]
    assert gear @ effort == pytest.approx(5, abs=1e-9)
    assert [*model.states.lo, *model.states.hi] == [-0.25, -2, 1.5, 2]


def test_link_positions_match_pinocchio_and_can_be_traced():
    text = random_robot(3, KINDS, chain=True)
    model, hand = from_urdf(text), link_position(text, "l4", (0.1, 0.2, 0.3))
    x = np.random.default_rng(0).uniform(-2, 2, (5, 6))
    cost = octl.Problem(model, running_cost=lambda x: np.sum(hand(x) ** 2), horizon=1).running_cost

    reference = Reference(text, list(model.states)[:3])
    truth = np.array([reference.position(q, "l4", (0.1, 0.2, 0.3)) for q in x[:, :3]])
    assert hand(x) == pytest.approx(truth, abs=1e-12)
    assert cost(0, x, np.zeros(3), model.p, [])[:, 0] == pytest.approx((truth**2).sum(axis=1))


def test_a_planar_robot_is_drawn_square_on():
    model = from_urdf(arm(('<axis xyz="1 0 0"/>', '<axis xyz="0 1 0"/>')))
    parts = model.draw.parts([np.pi / 2, 0, 0, 0], [0, 0], model.p)

    assert dict(parts)["trail"][0] == pytest.approx([-0.8, 0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"passive": ["Elbow"]}, "Did you mean `elbow`"),
        ({"locked": ["elbow"]}, "must map"),
        ({"locked": {"elbow": 90}}, r"locked in \[-2, 1.5\]"),
        ({"locked": {"elbow": 0, "shoulder": 0}}, "No joint is free"),
        ({"gravity": -9.81}, "Pass 9.81"),
        ({"gravity": (0, 1)}, "3 numbers"),
    ],
)
def test_mistaken_options_are_named(keywords, message):
    with pytest.raises(octl.ModelError, match=message):
        from_urdf(ARM, **keywords)
