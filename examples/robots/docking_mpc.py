"""Dock a spacecraft by MPC, from within an approach cone, when it is heavier than modelled."""

import matplotlib.pyplot as plt
import numpy as np

import octl


def corridor(x):
    return [abs(x.x) <= 0.05 - 0.6 * x.y, abs(x.z) <= 0.05 - 0.6 * x.y, x.vy <= 0.05 - 0.06 * x.y]


problem = octl.systems.rendezvous().replace(
    constraints=corridor, terminal_cost=0, horizon=np.inf, initial=[-8, -20, 5, -0.4, 0.8, 0.5]
)
mpc = octl.solve(problem, octl.MPC(dt=1, steps=20, terminal_cost="lqr"))
trial = {"plant": {"mass": 1.1}, "duration": 100, "tolerance": 0.02}
run = octl.simulate(problem, mpc.policy, **trial)
print(f"MPC: {run}, {1e3 * np.median(mpc.policy.step_seconds):.2f} ms a step")

regulator = octl.solve(problem.replace(constraints=None), octl.LQR(dt=1))
heedless = octl.simulate(problem, regulator.policy, **trial)
print(f"LQR: {heedless}")

_, (plane, speed) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
y = np.array([-20, 0])
plane.fill_between(y, 0.6 * y - 0.05, 0.05 - 0.6 * y, color="0.92")
speed.fill_between(y, 0, 0.05 - 0.06 * y, color="0.92", label="allowed")
for label, path in (("MPC", run), ("LQR", heedless)):
    path.plot_phase("y", "x", plane, label=label)
    path.plot_phase("y", "vy", speed, label=label)
speed.legend()
plt.savefig("docking_mpc.png")
