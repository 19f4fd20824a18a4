# %% [markdown]
# # Lab 7. Safety: reachability and filtered learning
#
# A cart runs between two walls, at x = ±1. Its motor gives an acceleration of at most 1, and a wind
# adds up to 0.2 either way. Being between the walls is not the same as being safe: a cart that is
# too fast will crash whatever we do. We find the states from which it need not, and use them to
# keep a learner out of trouble.

# %%
import matplotlib.pyplot as plt
import numpy as np

import octl

WIND = 0.2
calm = octl.Model(
    lambda x, u: (x.v, u.a),
    states={"x": octl.Real(span=(-1, 1)), "v": octl.Real(span=(-1.5, 1.5))},
    controls={"a": octl.Real(-1, 1)},
)
windy = calm.replace(
    dynamics=lambda x, u, d: (x.v, u.a + d.wind), disturbances={"wind": octl.Real(-WIND, WIND)}
)
grid = octl.Grid(calm, x=(-1.3, 1.3, 81), v=(-2.6, 2.6, 81))


def between_walls(x):
    return abs(x.x) <= 1


# %% [markdown]
# ## The safe set
#
# Let g(x) = 1 − |x| be the distance to the nearer wall. The value V of a state is the least g along
# its future, if we do our best and the wind its worst. The safe set is V ≥ 0.
#
# Here we can check it by hand. Against the wind the cart brakes at 1 − 0.2, so it stops after
# v²/1.6, and V = 1 − max(|x|, |x + v|v|/1.6|).

# %%
game = octl.Reachability(windy, stay=between_walls, horizon=np.inf)
safe = octl.solve(game, octl.HJB(grid))

x, v = np.moveaxis(grid.nodes, -1, 0)
exact = 1 - np.maximum(abs(x), abs(x + v * abs(v) / (2 * (1 - WIND))))
print(f"mean error in the safe set: {abs(safe.values - exact)[exact >= 0].mean():.1e}")
print("unsafe nodes called safe:", np.sum((safe.values >= 0) & (exact < -1e-9)))

# %% [markdown]
# ## A filter
#
# Far from the boundary, any control will do. Only on it must we brake. So a filter can leave a
# policy alone almost all the time. This policy is reckless: it swings from full throttle to full
# reverse every three seconds.


# %%
def reckless(t):
    return [1.0 if t % 6 < 3 else -1.0]


filtered = octl.SafetyFilter(safe, reckless, period=0.05)
run = octl.simulate(game, filtered, initial=[0, 0], duration=9, disturbance=safe.disturbance)
print(f"filtered: {run.status}, no nearer a wall than {1 - abs(run['x']).max():.3f}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
safe.plot(left, paths=[run])
right.plot(run.t, [reckless(t) for t in run.t], "--", label="asked for")
right.plot(run.t, run["a"], label="applied")
right.set(xlabel="t", ylabel="a")
right.legend()

# %% [markdown]
# ## Learning behind the filter
#
# The cart must now learn to park at x = 0.6, near a wall, from samples alone. Exploring means
# trying controls that turn out badly. Without the filter, some of those are crashes.

# %%
parking = octl.Problem(
    calm,
    running_cost=lambda x, u: (x.x - 0.6) ** 2 + 0.1 * x.v**2 + 0.01 * u.a**2,
    constraints=between_walls,
    horizon=np.inf,
    discount_rate=0.5,
    initial={"x": (-0.6, 0.6), "v": (-0.5, 0.5)},
)
starts = [[-0.5, 0], [0, 0.4], [0.3, -0.4]]
best = octl.solve(parking, octl.HJB(grid))
print(f"the optimum costs {best.value(starts).mean():.3f}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for name, safety in {"unfiltered": None, "filtered": safe}.items():
    learner = octl.learn.PolicyGradient(steps=10_000, batch=300, dt=0.2, safety=safety, rng=0)
    learned = octl.solve(parking, learner)
    cost = octl.simulate(parking, learned.policy, initial=starts, duration=15).cost.mean()
    history = learned.history
    print(f"{name}: costs {cost:.3f}, after {history.violations[-1]} crashes while learning")
    history.plot(left, name)
    right.plot(history.samples, history.violations, label=name)
right.set(xlabel="samples", ylabel="crashes so far")
right.legend()
plt.show()

# %% [markdown]
# The filter needed a model, though only of the dynamics and only roughly: the wind stood for all
# that we did not know.
#
# ## Exercises
#
# 1. How fast may the cart pass x = 0 and still be safe? Work it out, then check with
#    `safe.winning([0, v])`.
# 2. Set `WIND` to 0.6, and widen the grid if octl asks you to. Predict how the area of the safe set
#    changes, and check with `np.mean(safe.values >= 0)`. What happens as `WIND` passes 1?
# 3. Solve the game with `calm` in place of `windy`, and filter `reckless` by that. Simulate it in
#    `game`, against `safe.disturbance`. What is `run.status`, and why?
# 4. Print `filtered.replace(period=p).kept` for p = 0.01, 0.1 and 0.3. Why must a slower filter
#    keep a wider margin?
# 5. Add `reach=lambda x: abs(x.x - 0.6) <= 0.1`, with `horizon=1`. From rest, from how far to the
#    left can the cart arrive in time? Compare ½(1 − 0.2)t² with `winning`.
