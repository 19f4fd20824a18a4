"""All of the action lies in the first and last thousandth of the horizon."""

import octl

model = octl.Model(lambda x, u: u.u - x.x**3, states=["x"], controls=["u"])
problem = octl.Problem(
    model,
    running_cost=lambda x, u: (x.x**2 + u.u**2) / 2,
    horizon=10_000,
    initial={"x": 1},
    final={"x": 1.5},
)
optimum = 3.362056904943  # From the stationary HJB equation of each layer.

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
