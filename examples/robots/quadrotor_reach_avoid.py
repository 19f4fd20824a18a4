"""From where can a quadrotor reach a landing zone behind a wall, whatever the wind?

A fast inner loop holds the attitude, so the controls are the tilt and the thrust, and four states
remain: the position and the velocity in a vertical plane.
"""

import matplotlib.pyplot as plt
import numpy as np

import octl

GRAVITY = 9.81
model = octl.Model(
    lambda x, u, d: (x.vx, x.vz, GRAVITY * u.lean + d.wind, u.lift - GRAVITY),
    states={
        "x": octl.Real(-3, 3),
        "z": octl.Real(0, 4),
        "vx": octl.Real(-3, 3),
        "vz": octl.Real(-3, 3),
    },
    # `lean` is the sideways thrust as a part of the weight, and `lift` the upward one per kg.
    controls={"lean": octl.Real(-0.4, 0.4), "lift": octl.Real(5, 15)},
    disturbances={"wind": octl.Real(-0.5, 0.5)},
)
game = octl.Reachability(
    model,
    reach=lambda x: [np.hypot(x.x - 1.8, x.z - 1.2) <= 0.8, abs(x.vx) <= 1.5, abs(x.vz) <= 1.5],
    avoid=lambda x: octl.all_of(abs(x.x) <= 0.4, x.z <= 2),
    horizon=2.2,
)
solution = octl.solve(game, octl.HJB(octl.Grid(model, x=31, z=21, vx=17, vz=17)))
print(solution)

start = [-1.5, 1.5, 0, 0]
run = octl.simulate(game, solution.policy, initial=start, disturbance=solution.disturbance)
print(f"from rest at {start[:2]}: {run.status} after {run.t[-1]:.2f} s against the worst wind")
assert solution.winning(start)
assert run.status == "ok"

_, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
solution.plot(axes[0], at={"vx": 0, "vz": 0}, paths=[run])
solution.plot(axes[1], at={"vx": 2, "vz": -1})
plt.show()
