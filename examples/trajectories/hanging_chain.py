"""A chain of given length hangs so that its energy is least. Here t runs along the ground."""

import numpy as np

import octl


def length(u):
    return np.sqrt(1 + u.slope**2)


model = octl.Model(lambda u: u.slope, states=["height"], controls=["slope"])
problem = octl.Problem(
    model,
    running_cost=lambda x, u: x.height * length(u),
    horizon=1,
    initial={"height": 1},
    final={"height": 3},
    integrals=[(length, 4, 4)],
)
guess = {"slope": 2}
optimum = 5.068480110993  # From the catenary.

if __name__ == "__main__":
    best = octl.solve(problem, octl.Collocation(guess=guess))
    print(best)
    best.plot()
