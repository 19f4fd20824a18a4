# %% [markdown]
# # Lab 6. Function approximation, and how it fails
#
# A table has one number for each state. With too many states we write V(s) ≈ φ(s)ᵀw instead, so
# that an update to one state moves the others. This lab shows what that buys, when it diverges,
# and how little the one error that a learner can measure says of the error that matters.

# %%
import matplotlib.pyplot as plt
import numpy as np

import octl
from octl import learn

# %% [markdown]
# ## Sharing what is learned
#
# A walker on 200 states jumps up to 20 either way. It earns −1 for falling off the left end and
# +1 for the right. LSTD finds the weights at which temporal-difference learning would rest. From
# the same 5,000 steps, a table is noisy, a line is too stiff, and a cubic beats both.

# %%
states = np.arange(202)
jumps = np.zeros((1, 202, 202))
for jump in (*range(-20, 0), *range(1, 21)):
    jumps[0, states, np.clip(states + jump, 0, 201)] += 1 / 40
walk = octl.MDP(jumps, np.zeros(202), 0.95, terminal={0: -1, 201: 1})
truth = octl.mdp.evaluate(walk, np.zeros(202, int))

_, ax = plt.subplots(layout="constrained")
families = {"a table": None, "a line": learn.Polynomial(1), "a cubic": learn.Polynomial(3)}
for name, features in families.items():
    values = octl.solve(walk, learn.LSTD(features, policy=0, steps=5000, rng=0)).values
    error = np.sqrt(np.mean((values - truth) ** 2))
    ax.plot(states[1:-1], values[1:-1], label=f"{name}: RMS error {error:.3f}")
ax.plot(states[1:-1], truth[1:-1], "k--", label="the truth")
ax.set(xlabel="state", ylabel="value")
ax.legend()

# %% [markdown]
# ## Divergence
#
# On average, TD(0) moves the weights by α (Aw + b), where A = ΦᵀD(γP − I)Φ and D says how often
# each state is updated. If D is the policy's own distribution, no eigenvalue of A has a positive
# real part. For any other D, one may.
#
# In Baird's star every reward is zero, so w = 0 is exact. The policy always goes to the last
# state, but all seven are updated equally. Approximation, bootstrapping and updates off the
# policy together make the weights grow for ever, however small α is.

# %%
star = learn.baird()
_, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
updates = {"all states alike": np.ones(7), "the policy's own states": np.eye(7)[6]}
for ax, (name, distribution) in zip(panels, updates.items(), strict=True):
    motion = learn.expected_td(star.mdp, star.features, star.policy, distribution)
    print(f"Updating {name}: stable is {motion.stable}")
    ax.plot(motion.iterate(star.initial, 0.01, 1000))
    ax.set(title=f"Updating {name}", xlabel="sweeps", ylabel="weights")

# %% [markdown]
# An exact fit is no cure. Tsitsiklis and Van Roy value two states at w and 2w. The first leads
# to the second, which ends with probability p. A Bellman backup shrinks the largest error, and a
# least-squares fit shrinks the squared error, but one after the other they multiply w by
# γ (6 − 4p)/5. octl raises an error on divergence, and keeps the history in it.

# %%
_, ax = plt.subplots(layout="constrained")
for discount in (0.85, 0.99):
    pair = learn.tsitsiklis_van_roy(discount)
    method = learn.FittedValueIteration(pair.features, initial=pair.initial)
    try:
        solution = octl.solve(pair.mdp, method)
    except octl.SolveError as error:
        print(error)
        solution = error.last
    factor = solution.changes[-1] / solution.changes[-2]
    ax.semilogy(solution.changes, label=f"γ = {discount}: × {factor:.4f} a fit")
ax.set(xlabel="fits", ylabel="change in V")
ax.legend()

# %% [markdown]
# ## Bellman error against value error
#
# The Bellman error ε = V − TV needs no knowledge of the true value, so it is tempting as a score.
# But the value error is (I − γP)⁻¹ε, so the size of ε only places it between ‖ε‖/(1 + γ) and
# ‖ε‖/(1 − γ). An error that neighbouring states share cancels in ε, and one that alternates is
# doubled. Spoil the optimal values of an MDP in both ways, and see which the score prefers.

# %%
mdp = octl.mdp.garnet(50, 4, 3, 0.99, rng=0)
best, rng = octl.solve(mdp).values, np.random.default_rng(0)
sizes = np.geomspace(0.01, 10, 16)
spoiled = {
    "a shared error": [best + size * (1 + 0.002 * rng.standard_normal(50)) for size in sizes],
    "independent errors": [best + size * rng.uniform(-1, 1, 50) for size in sizes],
}
_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, estimates in spoiled.items():
    found = [learn.errors(mdp, estimate) for estimate in estimates]
    left.loglog([e.bellman_error for e in found], [e.value_error for e in found], "o", label=name)
    right.semilogx([e.value_error for e in found], [e.policy_loss for e in found], "o")
span = np.array([1e-4, 20])
left.fill_between(span, span / 1.99, span / 0.01, color="0.9", zorder=0, label="what is possible")
left.set(xlabel="Bellman error", ylabel="value error", ylim=(0.005, 20))
right.set(xlabel="value error", ylabel="policy loss")
left.legend()
plt.show()

# %% [markdown]
# At one Bellman error, value errors differ a hundredfold. Nor is the value error the last word:
# a shared error changes no choice, so the policy that it gives loses next to nothing.
#
# ## Exercises
#
# 1. Repeat the walk with 100,000 steps. Which errors fall, and which stays? Find that floor
#    without sampling, from `learn.expected_td(walk, features, np.zeros(202, int)).fixed_point`
#    with `features = np.c_[np.ones(202), states]`. Why is it not quite LSTD's?
# 2. Find by bisection the discount at which Baird's star turns unstable, using
#    `learn.baird(discount)` and `expected_td(...).stable`. (It is between 0.88 and 0.89.)
# 3. Keep the uniform updates of the star, but give it the features `np.eye(7)`. Predict `stable`,
#    and check it. Which of the three causes did you remove?
# 4. Derive the factor γ (6 − 4p)/5. At γ = 0.99, which p is just large enough for the fits to
#    converge? Try `learn.tsitsiklis_van_roy(0.99, ending=p)` on each side of it.
# 5. On `octl.MDP([[[0, 1], [1, 0]]], [0, 0], 0.99)`, find two estimates with a Bellman error of
#    1 that reach the two ends of the bound. Check them with `learn.errors`.
