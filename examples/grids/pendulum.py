"""Swing-up from every state at once: the value, the policy, and how wrong they may be."""

import matplotlib.pyplot as plt
import numpy as np

import octl

problem = octl.systems.pendulum()
solution = octl.solve(problem, octl.HJB(octl.Grid(problem.model, theta=200, omega=201)))
run = octl.simulate(problem, solution.policy, duration=10)
print(f"from hanging: value {solution.value([np.pi, 0]):.2f}, closed loop {run.cost:.2f}")
print(f"mean error away from the edge: about {solution.interior_error:.2g}")

_, axes = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
solution.plot(axes[0], paths=run)
solution.plot_policy(axes[1])
solution.plot_error(axes[2])
plt.show()
