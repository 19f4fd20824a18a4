"""HJB and value iteration converge to the same values, at very different rates."""

import matplotlib.pyplot as plt
import numpy as np

import octl

model = octl.Model(
    lambda x, u: u.push - x.x**3, states={"x": octl.Real(span=(-2, 2))}, controls=["push"]
)
problem = octl.Problem(model, running_cost=lambda x, u: x.x**2 + u.push**2, horizon=np.inf)


def exact(states):
    square = states[:, 0] ** 2
    return (square * np.sqrt(1 + square**2) + np.arcsinh(square) - square**2) / 2


study = octl.convergence(problem, nodes=[51, 101, 201, 401], reference=exact)
print(study)
study.plot()
plt.show()
