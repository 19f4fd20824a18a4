"""A cart learns to park near a wall, with and without a safety filter."""

import matplotlib.pyplot as plt
import numpy as np

import octl


def between_walls(x):
    return [x.x >= -1, x.x <= 1]


model = octl.Model(
    lambda x, u: (x.v, u.a),
    states={"x": octl.Real(span=(-1, 1)), "v": octl.Real(span=(-1.5, 1.5))},
    controls={"a": octl.Real(-1, 1)},
)
problem = octl.Problem(
    model,
    running_cost=lambda x, u: (x.x - 0.6) ** 2 + 0.1 * x.v**2 + 0.01 * u.a**2,
    constraints=between_walls,
    horizon=np.inf,
    discount_rate=0.5,
    initial={"x": (-0.6, 0.6), "v": (-0.5, 0.5)},
)
grid = octl.Grid(model, x=(-1.3, 1.3, 61), v=(-2.6, 2.6, 61))
safe = octl.solve(octl.Reachability(model, stay=between_walls, horizon=np.inf), octl.HJB(grid))

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for name, safety in {"unfiltered": None, "filtered": safe}.items():
    method = octl.learn.PolicyGradient(steps=10_000, batch=300, dt=0.2, safety=safety, rng=0)
    history = octl.solve(problem, method).history
    print(name, history)
    history.plot(left, name)
    right.plot(history.samples, history.violations)
right.set(xlabel="samples", ylabel="violations")
plt.savefig("safe_exploration.png")
