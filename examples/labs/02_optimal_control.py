# %% [markdown]
# # Optimal control: LQR, collocation and Pontryagin's conditions
#
# A cart of unit mass obeys x' = v, v' = a. We bring it to rest three ways: by a formula, by
# numerical optimisation, and by reasoning about costates. Each checks the others.

# %%
import matplotlib.pyplot as plt
import numpy as np

import octl


def cart(limit=np.inf):
    controls = {"a": octl.Real(-limit, limit)}
    return octl.Model(lambda x, u: (x.v, u.a), states=["x", "v"], controls=controls)


regulate = octl.Problem(
    cart(), running_cost=lambda x, u: x.x**2 + x.v**2 + u.a**2, horizon=np.inf, initial=[4, 0]
)

# %% [markdown]
# ## 1. The linear-quadratic regulator
#
# With linear dynamics and a quadratic cost, the optimal cost from x is xᵀPx and the optimal
# control is −Kx. Riccati's equation AᵀP + PA − PBBᵀP + I = 0 can here be solved by hand:
# P = [[√3, 1], [1, √3]] and K = BᵀP = [1, √3].
#
# Collocation knows none of this. It makes the path piecewise polynomial, asks the dynamics to hold
# at a few points in each piece, and minimises over the coefficients. The answers agree.

# %%
P = np.array([[3**0.5, 1], [1, 3**0.5]])
lqr = octl.solve(regulate, octl.LQR(about=[0, 0]))
free = octl.solve(regulate, octl.Collocation())
print(f"K = {lqr.gain}; by hand J = {16 * P[0, 0]:.7f}, by collocation {free.cost:.7f}")

# %% [markdown]
# ## 2. Costates
#
# Define the Hamiltonian H = ℓ + λ·f. Pontryagin's conditions say that along an optimal path
#
# 1. λ' = −∂H/∂x,
# 2. the control minimises H at each instant, and
# 3. H is constant if nothing depends on time, and zero if the final time is free.
#
# λ(t) is the gradient of the cost still to come, so for the regulator it must be 2Px.

# %%
t = np.linspace(0, 8, 200)
_, ax = plt.subplots(layout="constrained")
ax.plot(t, free.costate(t), label=["λ of x", "λ of v"])
ax.plot(t[::8], 2 * free.trajectory(t[::8]) @ P, "k.", label=["2Px", None])
ax.set(xlabel="t", title="The costate is the gradient of the value")
ax.legend()

# %% [markdown]
# ## 3. A limit on the control
#
# Now let |a| ≤ 0.1. Condition 2 becomes a = clip(−λᵥ/2). It is tempting to clip the regulator's
# control instead, but λ is no longer 2Px: the optimum knows that it cannot brake hard later, so it
# brakes early.

# %%
limited = regulate.replace(model=cart(0.1))
best = octl.solve(limited)
clipped = octl.simulate(limited, lambda x: np.clip(-P[1] @ x, -0.1, 0.1), duration=80)
print(f"optimal {best.cost:.3f}, clipped regulator {clipped.cost:.3f}")

t = np.linspace(0, 30, 400)
_, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
for name, run in (("optimal", best.trajectory), ("clipped regulator", clipped)):
    top.plot(t, run(t)[:, 0], label=name)
    bottom.plot(t, run.control(t))
bottom.plot(t[::8], np.clip(-best.costate(t[::8])[:, 1] / 2, -0.1, 0.1), "k.", label="clip(−λᵥ/2)")
top.set(ylabel="x")
bottom.set(xlabel="t", ylabel="a")
top.legend()
bottom.legend()

# %% [markdown]
# ## 4. Least time
#
# With ℓ = 1, H = 1 + λₓv + λᵥa is linear in a, so a sits on the limit opposite to the sign of λᵥ.
# Condition 1 makes λₓ constant and λᵥ a straight line, which changes sign at most once. So from
# (4, 0) with |a| ≤ 1 there is one switch, halfway, and T = 4.

# %%
hurry = octl.Problem(cart(1), running_cost=1, horizon=octl.Free(), initial=[4, 0], final=[0, 0])
quick = octl.solve(hurry)
print(f"T = {quick.horizon:.7f}, and |H| is at most {abs(quick.hamiltonian).max():.0e}")

t = np.linspace(0, quick.horizon, 400)
_, ax = plt.subplots(layout="constrained")
ax.plot(t, quick.trajectory.control(t), label="a")
ax.plot(t, quick.costate(t)[:, 1], label="λᵥ")
ax.plot(quick.trajectory.t, quick.hamiltonian, "k:", label="H")
ax.set(xlabel="t", title="The control switches where λᵥ changes sign")
ax.legend()

# %% [markdown]
# ## 5. How fine a mesh?
#
# On a smooth problem the trapezoidal rule's error falls as h², and Hermite–Simpson's as h⁴. The
# default method raises its polynomials' degree as well, and picks the mesh for you.

# %%
short = regulate.replace(horizon=5)
exact, counts = octl.solve(short, octl.Collocation(tol=1e-10)).cost, [5, 10, 20, 40, 80]
_, ax = plt.subplots(layout="constrained")
for scheme in ("trapezoidal", "hermite-simpson"):
    costs = [octl.solve(short, octl.Collocation(scheme=scheme, intervals=n)).cost for n in counts]
    ax.loglog(counts, np.abs(np.subtract(costs, exact)), "o-", label=scheme)
ax.set_xticks(counts, counts)
ax.minorticks_off()
ax.set(xlabel="intervals", ylabel="error in the cost")
ax.legend()
plt.show()

# %% [markdown]
# ## Exercises
#
# 1. Weight the control by r instead of 1, and solve Riccati's equation by hand for K(r). Check
#    r = 4 with `octl.LQR`.
# 2. Find the least time T(x₀) from rest at x₀ and differentiate it. Compare T′(4) with
#    `quick.costates[0, 0]`.
# 3. Add `constraints=lambda x: x.v >= -1` to `hurry`. Predict the three arcs and T, then solve.
#    When is `multipliers["constraints"]` positive, and what does its integral tell you?
# 4. Give `hurry` the horizon 5 and the running cost `abs(u.a)`. Use condition 2 to show that the
#    cart coasts while |λᵥ| < 1, work out the fuel, and check it.
# 5. From which starts (x₀, 0) is the clipped regulator of section 3 exactly optimal? Check by
#    comparing the two costs.
