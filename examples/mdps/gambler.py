"""The gambler's problem: value iteration's sweeps, and every optimal stake."""

import matplotlib.pyplot as plt
import numpy as np

import octl

plan = octl.solve(octl.mdp.gambler(heads=0.4), octl.ValueIteration(tol=1e-9, record=True))
print(plan)
print("Optimal stakes with a capital of 64:", np.flatnonzero(plan.ties[64]))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for sweep in 1, 2, 3, plan.iterations:
    left.plot(plan.iterates[sweep], label=f"sweep {sweep}")
left.set(xlabel="capital", ylabel="chance of winning")
left.legend()
right.plot(*plan.ties.nonzero(), ".", label="optimal")
right.plot(plan.actions, linewidth=0.8, label="chosen")
right.set(xlabel="capital", ylabel="stake")
right.legend()
plt.show()
