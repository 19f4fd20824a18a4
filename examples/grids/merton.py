"""Merton's investor, whose choice of a risky share sets the noise. The answer is known."""

import matplotlib.pyplot as plt
import numpy as np

import octl

model = octl.Model(
    lambda x, u: (0.03 + 0.05 * u.risky - u.spent) * x.wealth,
    states={"wealth": octl.Real(0, np.inf, span=(0, 8))},
    controls={"risky": octl.Real(), "spent": octl.Real(0, np.inf)},
    noise=lambda x, u: 0.25 * u.risky * x.wealth,
)
problem = octl.Problem(
    model,
    running_cost=lambda x, u: -2 * np.sqrt(u.spent * x.wealth),  # utility, as a cost
    horizon=np.inf,
    discount_rate=0.1,
)


def exact(wealth):
    return -2 * np.sqrt(wealth / 0.13)


# Wealth can grow past any grid, so the edge needs a value.
grid = octl.Grid(model, 201)
solution = octl.solve(problem, octl.HJB(grid, edge=lambda x: exact(x.wealth)))
print("risky share and spending:", solution.policy([4]).round(3), "exact: [1.6 0.13]")

ax = solution.plot(label="HJB")
ax.plot(grid.axes[0][::10], exact(grid.axes[0][::10]), "k.", label="exact")
ax.legend()
plt.show()
