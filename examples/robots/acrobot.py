"""Swing an acrobot up by iLQR, then track the swing and balance by LQR."""

import matplotlib.pyplot as plt
import numpy as np

import octl

balance = octl.systems.acrobot().replace(discount_rate=0)
upright = [np.pi, 0, 0, 0]
swing = balance.replace(running_cost=lambda u: u.tau**2, horizon=6, final=upright)
plan = octl.solve(swing, octl.ILQR(dt=0.05))
tracker = octl.solve(balance, octl.LQR(about=plan))
run = octl.simulate(balance, tracker.policy, initial=[0.1, -0.1, 0, 0], duration=14)
print(plan)
print("The run ends at", balance.model.states.describe(run.x[-1].round(3)))

angles = np.linspace(-0.25, 0.25, 41)
starts = {"theta1": np.pi + angles, "theta2": 2 * angles}
region = octl.region_of_attraction(balance, octl.solve(balance, octl.LQR()), starts, duration=8)
print(region)

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
run.plot(left, names=["theta1", "theta2", "tau"])
region.plot(ax=right)
plt.savefig("acrobot.png")
