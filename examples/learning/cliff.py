"""What Sarsa and Q-learning earn on the cliff as they learn, and how many samples they need."""

import matplotlib.pyplot as plt

import octl
from octl import learn

mdp = octl.mdp.cliff_walk()
_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for kind in (learn.QLearning, learn.Sarsa):
    solution = octl.solve(mdp, kind(steps=20_000, epsilon=0.1, step_size=0.5, rng=0))
    solution.history.plot(left, kind.__name__)
left.set_ylim(-150, 0)

for kind in (learn.QLearning, learn.DynaQ, learn.CountedModel):
    study = learn.samples_needed(
        mdp.replace(discount=0.95),
        kind(steps=10_000, epsilon=0.1, checkpoints=30),
        0.1,
        seeds=10,
        rng=0,
    )
    print(kind.__name__, study)
    study.plot(right, kind.__name__)
plt.savefig("cliff.png")
