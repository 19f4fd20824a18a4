"""A slippery world drawn as text, solved by three planners and checked by sampling."""

import matplotlib.pyplot as plt

import octl

world = octl.mdp.gridworld(
    """
    . . . . . . .
    . # # # ~ # .
    . # . . . # G
    S . . . . . .
    - - - - - - -
    """,
    discount=0.95,
    slip=0.2,
    exits={"G": 10, "-": -10},
    rewards={"~": -1},
)
methods = octl.ValueIteration(), octl.PolicyIteration(), octl.LinearProgram()
plans = [octl.solve(world, method) for method in methods]
for method, plan in zip(methods, plans, strict=True):
    print(method, plan)
print(octl.mdp.sample(world, plans[0], 10_000, rng=0))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
plans[0].plot(left)
plans[0].plot_convergence(right)
plt.show()
