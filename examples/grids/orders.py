"""The schemes of order 1, 3 and 5 against a closed form, with their own estimates of error."""

import matplotlib.pyplot as plt
import numpy as np

import octl

model = octl.Model(lambda x, u: u.a - x.x**3, states={"x": octl.Real(span=(-2, 2))}, controls=["a"])
problem = octl.Problem(model, running_cost=lambda x, u: x.x**2 + u.a**2, horizon=np.inf)


def exact(x):
    return (x**2 * np.sqrt(1 + x**4) + np.arcsinh(x**2) - x**4) / 2


nodes = [41, 81, 161, 321]
for order in (1, 3, 5):
    solutions = [octl.solve(problem, octl.HJB(octl.Grid(model, n), order=order)) for n in nodes]
    errors = [np.abs(s.values - exact(s.grid.axes[0])).mean() for s in solutions]
    print(f"order {order}: observed {np.log2(errors[-2] / errors[-1]):.1f}")
    (line,) = plt.loglog(nodes, errors, "o-", label=f"order {order}")
    plt.loglog(nodes, [s.error for s in solutions], ":", color=line.get_color())
plt.gca().set(xlabel="nodes", ylabel="mean error (dotted: estimated)")
plt.legend()
plt.show()
