"""Calm Van der Pol's oscillator while its velocity keeps above a floor."""

import octl

model = octl.Model(
    lambda x, u: ((1 - x.y**2) * x.v - x.y + u.u, x.v),
    states={"v": octl.Real(lo=-0.4), "y": octl.Real()},
    controls=["u"],
)
problem = octl.Problem(
    model, running_cost=lambda x, u: x @ x + u.u**2, horizon=5, initial={"v": 0, "y": 1}
)
optimum = 2.95370134

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
