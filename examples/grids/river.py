"""The quickest way across a river to a jetty, round an island, from anywhere."""

import matplotlib.pyplot as plt
import numpy as np

import octl


def dynamics(x, u):
    current = 1.2 * (1 - (x.y / 50) ** 2)  # m/s, fastest in midstream
    return 2 * np.cos(u.heading) + current, 2 * np.sin(u.heading)


model = octl.Model(
    dynamics,
    states={"x": octl.Real(span=(-100, 100)), "y": octl.Real(-50, 50)},
    controls={"heading": octl.Angle()},
)
problem = octl.Problem(
    model,
    running_cost=1,
    horizon=octl.Free(),
    target=lambda x: x.x**2 + (x.y - 45) ** 2 <= 5**2,
    constraints=lambda x: (x.x / 30) ** 2 + (x.y / 12) ** 2 >= 1,
)
solution = octl.solve(problem, octl.HJB(octl.Grid(model, x=201, y=101)))

starts = [[-80, -45], [-5, -45], [15, -45], [80, -45]]
runs = [octl.simulate(problem, solution.policy, initial=start) for start in starts]
for start, run in zip(starts, runs, strict=True):
    print(f"from {start}: predicted {solution.value(start):.1f} s, took {run.cost:.1f} s")
solution.plot(paths=runs).set_aspect("equal")
plt.show()
