# %% [markdown]
# # Lab 4. Exploration against exploitation
#
# A bandit is a control problem with one state and an unknown model. Each pull of an arm both
# earns a reward and measures that arm. A rule is judged by its regret, Σ (μ* − μₐ) over its
# pulls: what it loses by not knowing the best mean μ* from the start.

# %%
import matplotlib.pyplot as plt
import numpy as np

from octl import bandits

arms = bandits.Bernoulli([0.6, 0.5, 0.4])

# %% [markdown]
# ## Never exploring
#
# The greedy rule pulls the arm with the best record. If the best arm starts unluckily, it is
# never pulled again, so its record is never corrected. The mean hides this: look at single runs.

# %%
_, ax = plt.subplots(layout="constrained")
rules = {"greedy": bandits.EpsilonGreedy(0), "Thompson": bandits.Thompson()}
for name, result in bandits.race(arms, rules, steps=2000, runs=2000, rng=0).results.items():
    ax.hist(result.final, np.linspace(0, 410, 42), alpha=0.6, label=name)
    print(f"{name}: {np.mean(result.counts.argmax(axis=1) != 0):.1%} of runs favour a worse arm")
ax.set(xlabel="regret after 2,000 pulls", ylabel="runs")
ax.legend()

# %% [markdown]
# ## Exploring at a fixed rate
#
# ε-greedy pulls any arm with probability ε. That cures the lock-in, but costs ε times the mean
# gap on every pull, for ever. The best ε falls as the game gets longer.

# %%
_, ax = plt.subplots(layout="constrained")
rates = np.geomspace(0.003, 1, 11)
games = [bandits.play(arms, bandits.EpsilonGreedy(e), steps=20_000, runs=500, rng=0) for e in rates]
for steps in (200, 2000, 20_000):
    regrets = np.array([np.interp(steps, game.t, game.regret) for game in games])
    ax.loglog(rates, regrets / steps, ".-", label=f"{steps:,} pulls")
    print(f"For {steps:,} pulls the best ε is about {rates[regrets.argmin()]:.2g}")
ax.loglog(rates, rates * np.mean(0.6 - arms.means), "k--", label="ε × mean gap")
ax.set(xlabel="ε", ylabel="regret of a pull")
ax.legend()

# %% [markdown]
# ## Exploring where there is doubt
#
# UCB1 adds √(2 ln t / n) to the mean of an arm pulled n times, and KL-UCB uses a tighter bound.
# Thompson sampling pulls each arm with the probability that it is the best. All three have
# regret that grows as ln t, which is a straight line on these axes.
#
# Lai and Robbins showed that nothing grows more slowly. To tell arm a from the best takes about
# ln t / KL(μₐ, μ*) pulls, so regret approaches at least C ln t, with C = Σ (μ* − μₐ) / KL. This
# bounds the final slope, and not the height: Thompson sampling stays below the line here.

# %%
rules = [bandits.EpsilonGreedy(0.1), bandits.UCB1(), bandits.KLUCB(), bandits.Thompson()]
race = bandits.race(arms, rules, steps=50_000, runs=200, rng=0)
print(race)
race.plot().set(xscale="log", xlim=(10, 50_000), ylim=(0, 350))

# %% [markdown]
# ## When the world moves
#
# Those rules grow sure of their estimates. If the means drift, old rewards mislead, and a
# simple rule that forgets them wins.

# %%
rules = {
    "Thompson": bandits.Thompson(),
    "ε-greedy": bandits.EpsilonGreedy(0.05),
    "ε-greedy that forgets": bandits.EpsilonGreedy(0.05, step_size=0.1),
}
drifting = bandits.race(bandits.Drifting(np.zeros(10)), rules, steps=20_000, runs=200, rng=0)
print(drifting)
drifting.plot(curve="optimal")

# %% [markdown]
# ## Your own rule
#
# A rule plays all runs at once, and returns a score for each arm. This one tries every arm
# equally for a while, and is greedy from then on.


# %%
def explore_first(tries):
    return lambda t, counts, means: -counts if t < tries * counts.shape[1] else means


rules = {f"{tries} tries each": explore_first(tries) for tries in (3, 30, 300)}
print(bandits.race(arms, rules, steps=2000, runs=500, rng=0))
plt.show()

# %% [markdown]
# ## Exercises
#
# 1. Work out C for these three arms by hand. Check it with `arms.lai_robbins`.
# 2. Predict the final slope of the regret of `EpsilonGreedy(0.2)`, in regret per pull. Check it
#    from the last half of `bandits.play(...).regret` over 50,000 pulls.
# 3. Predict the regret that `explore_first(300)` pays for its tries. How much of its regret above
#    is left for choosing wrongly? Find the best count of tries for 2,000 pulls and for 20,000.
# 4. With two Gaussian arms a gap Δ apart, C = 2/Δ, which is infinite as Δ → 0; yet equal arms
#    have no regret. Plot the regret of `Thompson()` after T = 1,000 pulls against Δ. Check that
#    the worst Δ halves when T is four times larger, and explain why.
# 5. Write ε-greedy with ε = min(1, c/(t + 1)) as a function of `t`, `means` and `rng`. Race it
#    against `Thompson()` for c = 10, 100 and 1,000. Then halve the gaps: does the best c change?
