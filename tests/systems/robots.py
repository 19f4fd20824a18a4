"""URDF text for tests, and Pinocchio's accelerations for it."""

import numpy as np
import pytest

from octl.systems import from_urdf

ARM = """<?xml version="1.0" encoding="UTF-8"?>
<robot name="arm">
  <link name="base"/>
  <link name="upper">
    <inertial>
      <origin xyz="0.1 0 -0.3" rpy="0.2 0 0.5"/>
      <mass value="1.5"/>
      <inertia ixx="0.06" ixy="0.002" ixz="0" iyy="0.07" iyz="0" izz="0.03"/>
    </inertial>
  </link>
  <link name="lower">
    <inertial>
      <origin xyz="0 0 -0.2"/>
      <mass value="0.5"/>
      <inertia ixx="0.02" ixy="0" ixz="0" iyy="0.02" iyz="0" izz="0.01"/>
    </inertial>
  </link>
  <joint name="shoulder" type="continuous">
    <parent link="base"/><child link="upper"/>
    <axis xyz="0 1 0"/>
    <dynamics damping="0.3"/>
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper"/><child link="lower"/>
    <origin xyz="0 0 -0.6"/>
    <axis xyz="1 0 0"/>
    <limit lower="-2" upper="1.5" effort="7" velocity="4"/>
  </joint>
</robot>
"""


def arm(*swaps):
    """ARM with each (old, new) replaced once."""
    text = ARM
    for old, new in swaps:
        assert old in text
        text = text.replace(old, new, 1)
    return text


def random_robot(seed, kinds, chain=False):
    """A tree with a joint of each kind listed, and every frame, axis and tensor askew."""
    rng = np.random.default_rng(seed)

    def three(reach):
        return " ".join(map(str, rng.uniform(-reach, reach, 3)))

    parts = []
    for i, kind in enumerate(kinds, 1):
        root = rng.normal(0, 0.2, (3, 3))
        tensor = root @ root.T + 0.01 * np.eye(3)
        moments = [f'i{"xyz"[a]}{"xyz"[b]}="{tensor[a, b]}"' for a in range(3) for b in range(a, 3)]
        parent = i - 1 if chain else rng.integers(max(i - 3, 0), i)
        parts.append(
            f'<link name="l{i}"><inertial><origin xyz="{three(0.3)}" rpy="{three(3)}"/>'
            f'<mass value="{rng.uniform(0.3, 3)}"/><inertia {" ".join(moments)}/></inertial></link>'
            f'<joint name="j{i}" type="{kind}"><parent link="l{parent}"/><child link="l{i}"/>'
            f'<origin xyz="{three(0.5)}" rpy="{three(3)}"/><axis xyz="{three(2)}"/>'
            '<limit lower="-3" upper="3" effort="50" velocity="9"/>'
            f'<dynamics damping="{rng.uniform()}"/></joint>'
        )
    return f'<robot name="r"><link name="l0"/>{"".join(rng.permutation(parts))}</robot>'


class Reference:
    """Numeric Pinocchio, with joints in the order of `names`."""

    def __init__(self, text, names):
        self.pin = pytest.importorskip("pinocchio")
        self.model = self.pin.buildModelFromXML(text)
        self.data = self.model.createData()
        self.places = [self.model.joints[self.model.getJointId(name)].idx_v for name in names]

    def accelerations(self, q, v, effort):
        v, effort = self._ordered(v), self._ordered(effort)
        effort -= self.model.damping * v
        return self.pin.aba(self.model, self.data, self._configuration(q), v, effort)[self.places]

    def position(self, q, link, point):
        self.pin.framesForwardKinematics(self.model, self.data, self._configuration(q))
        return self.data.oMf[self.model.getFrameId(link)].act(np.array(point, float))

    def _ordered(self, values):
        return np.array(values, float)[np.argsort(self.places)]

    def _configuration(self, q):
        return self.pin.integrate(self.model, self.pin.neutral(self.model), self._ordered(q))


def slope(model, x, u):
    """f without compiling it."""
    return model.dynamics.formula.function(0, x, u, model.p, []).full().ravel()


def gap(model, text):
    """The largest difference from Pinocchio's accelerations for `text`, at 20 random points."""
    model = model or from_urdf(text)
    n = model.states.size // 2
    reference = Reference(text, list(model.states)[:n])
    return max(
        np.abs(slope(model, np.r_[q, v], u) - np.r_[v, reference.accelerations(q, v, u)]).max()
        for q, v, u in np.random.default_rng(0).uniform(-2, 2, (20, 3, n))
    )
