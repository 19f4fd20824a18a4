"""Fitted value iteration on three masses and one weak motor: six states, against a clipped LQR."""

import matplotlib.pyplot as plt
import numpy as np

import octl

springs = 2 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1)
model = octl.Model(
    lambda x, u: {"q": x.v, "v": -(springs @ x.q) - x.q**3 + np.array([1, 0, 0]) * u.force},
    states={"q": octl.Real(span=(-1, 1), size=3), "v": octl.Real(span=(-1, 1), size=3)},
    controls={"force": octl.Real(-0.5, 0.5)},
)
problem = octl.Problem(
    model, running_cost=lambda x, u: x @ x + u.force**2, horizon=np.inf, discount_rate=0.1
)
fitted = octl.solve(problem, octl.learn.FittedValueIteration(rng=0))
print(fitted)

starts = np.random.default_rng(1).uniform(-1, 1, (100, 6))
policies = {"fitted": fitted.policy, "LQR": octl.solve(problem, octl.LQR(about=np.zeros(6))).policy}
for name, policy in policies.items():
    costs = octl.simulate(problem, policy, initial=starts, duration=60, paths=False).cost
    plt.plot(fitted.value(starts), costs, ".", label=f"{name}: mean {costs.mean():.2f}")
plt.axline((0, 0), slope=1, color="0.5", linewidth=1)
plt.gca().set(xlabel="fitted value", ylabel="closed-loop cost")
plt.legend()
plt.savefig("beyond_grids.png")
