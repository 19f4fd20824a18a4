"""Three planar quadrotors change places without coming within 0.8 m of each other."""

from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np

import octl

one = octl.systems.planar_quadrotor(mass=1, arm=0.15, inertia=0.018).model
starts = {"a": (-2, 0), "b": (0, 0), "c": (2, 0)}
goals = {"a": (2, 0), "b": (-2, 0), "c": (0, 0)}

team = octl.Model(
    lambda x, u: [one(x[name], u[f"thrust_{name}"]) for name in starts],
    states=dict.fromkeys(starts, octl.Real(size=6)),
    controls={f"thrust_{name}": octl.Real(0, 9.81, size=2) for name in starts},
)


def apart(x):
    return [np.sum((x[i][:2] - x[j][:2]) ** 2) >= 0.8**2 for i, j in combinations(starts, 2)]


problem = octl.Problem(
    team,
    running_cost=lambda x, u: np.sum((u - 9.81 / 2) ** 2) + 0.1 * sum(x[k][5] ** 2 for k in starts),
    constraints=apart,
    horizon=4,
    initial={name: [*place, 0, 0, 0, 0] for name, place in starts.items()},
    final={name: [*place, 0, 0, 0, 0] for name, place in goals.items()},
)
plan = octl.solve(problem, octl.ILQR(dt=0.1))
run = octl.simulate(problem, plan.policy)
print(plan, run, sep="\n")

_, (paths, gaps) = plt.subplots(2, figsize=(7, 6), layout="constrained")
for name in starts:
    (line,) = paths.plot(*run[name][:, :2].T, label=name)
    paths.plot(*starts[name], "o", color=line.get_color(), zorder=3)
for i, j in combinations(starts, 2):
    gaps.plot(run.t, np.hypot(*(run[i] - run[j])[:, :2].T), label=f"{i} to {j}")
gaps.axhline(0.8, color="0.5", linestyle="--")
paths.set(xlabel="x", ylabel="y", aspect="equal")
gaps.set(xlabel="t", ylabel="distance", ylim=0)
paths.legend()
gaps.legend()
plt.savefig("three_quadrotors.png")
