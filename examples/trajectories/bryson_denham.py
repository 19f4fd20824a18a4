"""Bryson and Denham's problem: turn a mass round, with least effort, before it meets a wall."""

import octl

WALL = 1 / 9

model = octl.Model(
    lambda x, u: (x.v, u.a), states={"x": octl.Real(hi=WALL), "v": octl.Real()}, controls=["a"]
)
problem = octl.Problem(
    model,
    running_cost=lambda u: u.a**2 / 2,
    horizon=1,
    initial={"x": 0, "v": 1},
    final={"x": 0, "v": -1},
)
optimum = 4 / (9 * WALL)

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
