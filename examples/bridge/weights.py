"""Minimum time for a cart, and why the next state is shared among nodes rather than snapped."""

import matplotlib.pyplot as plt

import octl

model = octl.Model(
    lambda x, u: (x.v, u.force),
    states={"x": octl.Real(span=(-2, 2)), "v": octl.Real(span=(-2, 2))},
    controls={"force": octl.Real(-1, 1)},
)
problem = octl.Problem(model, running_cost=1, horizon=octl.Free(), final={"x": 0, "v": 0})
grid = octl.Grid(model, 101)

_, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, weights in zip(axes, ["linear", "nearest"], strict=True):
    # In so short a step a slow cart moves under half a cell, which snapping rounds to nothing.
    solution = octl.solve(problem, octl.Bridge(grid, dt=0.04, weights=weights))
    run = octl.simulate(problem, solution.policy, initial=[1, 0], duration=10)
    print(f"{weights}: predicts {solution.value([1, 0]):.2f} s, takes {run.cost:.2f} s, best 2 s")
    solution.plot(ax, paths=[run]).set_title(weights)
plt.show()
