"""Fly a 12-state quadrotor round a climbing figure of eight, by iLQR and its own gains."""

import matplotlib.pyplot as plt
import numpy as np

import octl


def course(t):
    turn = 2 * np.pi * (t / 6 - np.sin(2 * np.pi * t / 6) / (2 * np.pi))
    return [2 * np.sin(turn), np.sin(2 * turn), turn / (2 * np.pi)]


def cost(t, x, u, p):
    miss, effort = x[:3] - octl.array(course(t)), u - p.mass * p.gravity / 4
    return 50 * (miss @ miss) + x.yaw**2 + 0.02 * (x[9:] @ x[9:]) + effort @ effort


problem = octl.systems.quadrotor(max_thrust=3).replace(
    running_cost=cost,
    terminal_cost=lambda x: 10 * (x[3:] @ x[3:]),
    horizon=6,
    initial=np.zeros(12),
)
plan = octl.solve(problem, octl.ILQR(dt=0.05))
plant = {"mass": 0.52, "inertia": [0.003, 0.002, 0.005]}
run = octl.simulate(problem, plan.policy, plant=plant)
miss = np.linalg.norm(run.x[:, :3] - np.transpose(course(run.t)), axis=1).max()
print(plan)
print(f"With other inertias and mass, it strays from the course by at most {miss:.2f} m.")

ax = plt.figure(layout="constrained").add_subplot(projection="3d")
ax.plot(*course(run.t), "--", color="0.5", label="course")
ax.plot(*plan.trajectory(run.t)[:, :3].T, label="plan")
ax.plot(*run.x[:, :3].T, label="flown")
ax.set(xlabel="x", ylabel="y", zlabel="z")
ax.legend()
plt.savefig("quadrotor_ilqr.png")
