"""Tile-coded Sarsa on Gymnasium's mountain car, at three step sizes."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import octl
from octl import learn

_, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
env = gym.make("MountainCar-v0", max_episode_steps=1000)
for share in (0.1, 0.2, 0.5):
    method = learn.SemiGradientSarsa(
        learn.Tiles(8, 8), step_size=share / 8, epsilon=0, discount=1, rng=0
    )
    solution = octl.solve(env, method)
    solution.history.plot(left, f"α = {share}/8")

x, v = np.meshgrid(np.linspace(-1.2, 0.6, 90), np.linspace(-0.07, 0.07, 90))
plt.colorbar(
    right.pcolormesh(x, v, -solution.value(np.stack([x, v], axis=-1))), label="steps to go"
)
right.set(xlabel="position", ylabel="velocity")
plt.savefig("mountain_car.png")
