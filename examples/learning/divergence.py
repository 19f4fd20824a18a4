"""Two ways in which approximation diverges, and how little a Bellman error says."""

import matplotlib.pyplot as plt

import octl
from octl import learn

_, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")

star = learn.baird()
motion = learn.expected_td(star.mdp, star.features, star.policy)
print("Eigenvalues of the mean update:", motion.eigenvalues.round(5))
left.plot(motion.iterate(star.initial, 0.01, 1000))
left.set(title="Baird's star", xlabel="sweeps", ylabel="weights")

pair = learn.tsitsiklis_van_roy()
try:
    octl.solve(pair.mdp, learn.FittedValueIteration(pair.features, initial=pair.initial))
except octl.SolveError as error:
    print(error)
    error.last.plot(middle).set_title("Tsitsiklis and Van Roy")

mdp = octl.mdp.garnet(30, 4, 3, rng=0)
found = learn.errors(mdp, octl.solve(mdp, learn.QLearning(steps=30_000, rng=0)))
print(found)
found.plot(right).set_title("Q-learning, stopped early")
plt.savefig("divergence.png")
