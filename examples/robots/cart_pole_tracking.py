"""Plan a cart-pole swing-up, then follow it on a plant whose masses are not the model's."""

import matplotlib.pyplot as plt
import numpy as np

import octl

system = octl.systems.cart_pole(max_force=20)
swing = system.replace(
    running_cost=lambda x, u: x @ x + 0.1 * u.force**2,
    horizon=2,
    discount_rate=0,
    final=[0, 0, 0, 0],
)
plan = octl.solve(swing, octl.Collocation())
tracker = octl.solve(swing, octl.LQR(about=plan))

# The tracker goes on to balance, so the runs last longer than the plan.
trial = swing.replace(horizon=8, final=None)
plant = {"cart_mass": 1.2, "pole_mass": 0.16, "length": 0.55}
tracked = octl.simulate(trial, tracker.policy, plant=plant)
blind = octl.simulate(trial, plan.trajectory.policy, plant=plant, duration=2)
for name, run in (("Tracked", tracked), ("Open loop", blind)):
    print(f"{name}: {np.degrees(octl.wrap(run(2.0)[2])):.1f} degrees from upright at 2 s")

ax = plan.trajectory.plot(label="plan")
tracked.plot(ax, label="tracked")
blind.plot(ax, label="open loop")
plt.savefig("cart_pole_tracking.png")
