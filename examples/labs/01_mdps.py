# %% [markdown]
# # Lab 1. Markov decision processes and value iteration
#
# A robot crosses a slippery floor to a charger (`+`), past a stairwell (`-`). One move in five goes
# astray to the side. Should it take the short way by the stairs, or the long way round the wall?
#
# An MDP has states s, actions a, chances P_a(s, s′) of the next state, rewards R(s, a), and a
# discount γ. The value V*(s) is the greatest expected Σ γᵗ Rₜ that can be had from s. In this lab
# we compute it in three ways, and learn how to know when to stop.

# %%
import matplotlib.pyplot as plt
import numpy as np

import octl
from octl.mdp import backup, evaluate, greedy, sample

FLOOR = """
. . . . . .
. # # # # .
S . . . . +
. - - - - .
"""
world = octl.mdp.gridworld(FLOOR, discount=0.95, step=-0.02, slip=0.2)
print(world)

P = np.array([matrix.toarray() for matrix in world.matrices()])  # P[a, s, s′]
R, gamma = world.rewards, world.discount  # R[s, a]
row = P[world.action_labels.index("right"), world.index((2, 1))]
print("Right from (2, 1):", {world.state_labels[s]: float(row[s]) for s in np.flatnonzero(row)})

# %% [markdown]
# ## Bellman's equation
#
# The best plan from s is one action, followed by the best plan from wherever that leads:
#
# V*(s) = maxₐ [R(s, a) + γ Σ P_a(s, s′) V*(s′)].
#
# Call the right side T. *Value iteration* starts from any V and applies T again and again. After k
# sweeps from V = 0, V is the best that can be had in k steps, so news of the charger spreads by one
# cell a sweep. A terminal state is just worth its payoff.


# %%
def bellman(values):
    q = R + gamma * (P @ values).T
    return np.where(world.terminal, world.payoffs, q.max(axis=1))


iterates = [np.where(world.terminal, world.payoffs, 0)]
for _ in range(60):
    iterates.append(bellman(iterates[-1]))
assert np.allclose(iterates[5], backup(world, iterates[4]))

cells = tuple(np.array(world.state_labels).T)
_, axes = plt.subplots(1, 4, figsize=(12, 2.4), layout="constrained")
for ax, k in zip(axes, [1, 3, 6, 12], strict=True):
    picture = np.full((4, 6), np.nan)
    picture[cells] = iterates[k]
    image = ax.imshow(picture, vmin=-1, vmax=1)
    ax.set(title=f"after sweep {k}", xticks=[], yticks=[], facecolor="0.6")
plt.colorbar(image, ax=axes, label="value")

# %% [markdown]
# The best action is the one that attains the maximum. The robot takes the long way.

# %%
plan = octl.solve(world, octl.ValueIteration(tol=1e-12))
print(plan, plan.at((2, 0)))
plan.plot(plt.subplots(layout="constrained")[1])

# %% [markdown]
# ## When to stop
#
# T is a contraction: max |TV − TW| ≤ γ max |V − W|. So the error falls by at least γ in each sweep.
# We cannot see the error, but we can see the last change, and the changes still to come sum to at
# most γ/(1 − γ) times that. This is the idea behind `plan.error`.
#
# The factor matters. On the floor, episodes end and the iteration beats its bound. In a forest that
# grows for ever, with γ = 0.99, the bound is exact: the error is 99 times the change.

# %%
forest = octl.mdp.forest(discount=0.99)
_, axes = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
for ax, name, mdp, sweeps in zip(
    axes, ["floor", "forest"], [world, forest], [40, 600], strict=True
):
    best, values = octl.solve(mdp).values, [np.zeros(mdp.n_states)]
    for _ in range(sweeps):
        values.append(backup(mdp, values[-1]))
    change = np.abs(np.diff(values, axis=0)).max(axis=1)
    ax.semilogy(np.abs(values[1:] - best).max(axis=1), label="true error")
    ax.semilogy(change, label="last change")
    ax.semilogy(change * mdp.discount / (1 - mdp.discount), "k:", label="bound")
    ax.set(title=name, xlabel="sweep")
    ax.legend()

# %% [markdown]
# ## Policy iteration
#
# For a fixed policy there is no maximum, so its value solves a *linear* system. Evaluate the policy
# exactly, act greedily on those values, and repeat. No round makes any state worse, and there are
# finitely many policies, so this ends at the optimum, usually within a few rounds.

# %%
policy, start = "uniform", world.index((2, 0))
while True:
    values = evaluate(world, policy)
    print(f"The start is worth {values[start]:+.4f}")
    if np.array_equal(better := greedy(world, values), policy):
        break
    policy = better
assert np.allclose(values, plan.values)

# %% [markdown]
# ## A value is only a mean
#
# Let the robot run. The returns scatter widely, and their mean is the value. A learner has
# no table P, and must make do with such samples.

# %%
returns = sample(world, plan, 10_000, rng=0).returns
print(f"Sampled {returns.mean():.3f} ± {returns.std() / 100:.3f}, exact {plan.initial_value:.3f}")
_, ax = plt.subplots(layout="constrained")
ax.hist(returns, bins=60)
ax.axvline(plan.initial_value, color="k", label="value of the start")
ax.set(xlabel="discounted return", ylabel="episodes")
ax.legend()
plt.show()

# %% [markdown]
# ## Exercises
#
# 1. With `slip=0` the short way takes five moves. Write down the value of the start as a sum in γ.
#    Check it with `octl.solve(...).initial_value`.
# 2. Make each step dearer. Find, to two digits, the `step` at which the first move changes from
#    "up" to "right"; `plan.at((2, 0))` gives the move. Explain what the robot does at `step=-2`.
# 3. After which sweep is `greedy(world, iterates[k])` first optimal? Check with `evaluate`. How
#    wrong are the values then? Why can a policy be right long before its values are?
# 4. In the forest, stop when a sweep changes no value by more than 0.01. Predict the error, then
#    measure it against `octl.solve(forest).values`.
# 5. Add 10 to every reward, by `forest.replace(rewards=forest.rewards + 10)`. Predict the new
#    values and policy, and check. Why does the same change to `world` alter its policy?
# 6. A machine has wear 0 to 9 and costs that much each day. Each day's use adds 1 to the wear with
#    chance 0.3. Replacing it takes a day, and costs 10 in all. State this with
#    `octl.MDP.from_function`. At what wear should it be replaced, for γ = 0.5 and for γ = 0.95?
