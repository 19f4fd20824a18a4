"""Stop a mass at the origin in least time. The control switches once."""

import octl

model = octl.Model(lambda x, u: (x.v, u.a), states=["x", "v"], controls={"a": octl.Real(-1, 1)})
problem = octl.Problem(
    model,
    running_cost=1,
    horizon=octl.Free(0.1, 20, guess=1),
    initial={"x": 1, "v": 1},
    final={"x": 0, "v": 0},
)
optimum = 1 + 6**0.5

if __name__ == "__main__":
    best = octl.solve(problem)
    print(best)
    best.plot()
