"""A cart learns to park near a wall, with and without a safety filter."""

import matplotlib.pyplot as plt
import numpy as np

import octl
from octl import learn


def between_walls(x):
    return [x.x >= -1, x.x <= 1]


model = octl.Model(
    lambda x, u: (x.v, u.a),
    states={"x": octl.Real(span=(-1.5, 1.5)), "v": octl.Real(span=(-1.5, 1.5))},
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
starts = np.random.default_rng(0).uniform(*problem.initial_box, (30, 2))

learners = learn.PolicyGradient(steps=10_000, batch=300), learn.ModelBased(61, steps=300)
_, panels = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for ax, learner in zip(panels, learners, strict=True):
    title = type(learner).__name__
    for name, safety in {"unfiltered": None, "filtered": safe}.items():
        solution = octl.solve(problem, learner.replace(dt=0.2, safety=safety, rng=0))
        cost = octl.simulate(problem, solution.policy, initial=starts, duration=15).cost.mean()
        history = solution.history
        print(f"{title}, {name}: costs {cost:.3f}, after {history.violations[-1]} crashes")
        ax.step([0, *history.samples], [0, *history.violations], where="post", label=name)
    ax.set(title=title, xlabel="samples", ylabel="crashes so far")
    ax.legend()
plt.savefig("safe_exploration.png")
