"""Carry a crane's load to a new place and leave it hanging still, from a URDF file."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import octl

path = Path(__file__).with_name("urdf_crane.urdf")
crane = octl.systems.from_urdf(path, passive=["swing", "sway"])
load = octl.systems.link_position(path, "load", (0, 0, -1.2))

rest = dict.fromkeys(crane.states, 0)
problem = octl.Problem(
    crane,
    running_cost=lambda u: u @ u,
    horizon=5,
    initial=rest | {"slew": -1.2, "reach": 0.7},
    final=rest | {"slew": 0.6, "reach": 1.6},
)
plan = octl.solve(problem)
run = octl.simulate(problem, plan.trajectory.policy)
print(f"Effort {plan.cost:.3f}; replayed, {run}")
print("The load ends at", load(run.x[-1]).round(3))
print(f"It swings by at most {np.degrees(np.abs(run.x[:, 2:4]).max()):.1f} degrees.")

octl.animate(run, "urdf_crane.gif")
run.plot(names=["slew", "reach", "swing", "sway", *crane.controls])
plt.savefig("urdf_crane.png")
