"""Reachability beside hj-reachability: the same grid, WENO5 with RK3, and the same precision."""

import sys

import numpy as np
from harness import HERE, Entry, Race

# The share of Air3D's nodes that lose, as both solvers find it on this grid.
TUBE = 0.25941


def error_of(case):
    if case == "Air3D":
        return lambda values: abs((values <= 0).mean() - TUBE)
    x, y, v, w = np.meshgrid(*[np.linspace(-1, 1, 13)] * 4, indexing="ij")
    exact = 1 - np.max(np.abs([x, y, x + v * abs(v) / 2, y + w * abs(w) / 2]), axis=0)
    return lambda values: np.abs(values[(slice(6, 19),) * 4] - exact).mean()


def ours(case, precision):
    sys.path.append(str(HERE.parents[1]))
    import octl
    import octl.hjb.reach
    from tests.hjb.reach.games import air3d, braking

    def work():
        game, grid = air3d() if case == "Air3D" else (braking(carts=2, horizon=2), None)
        method = octl.HJB(grid or octl.Grid(game.model, 25), precision=precision)
        return octl.solve(game, method).values

    return work, error_of(case)


def theirs(case, precision):
    import jax

    jax.config.update("jax_enable_x64", precision == "double")
    import hj_reachability as hj
    import jax.numpy as jnp

    class TwoCarts(hj.ControlAndDisturbanceAffineDynamics):
        def open_loop_dynamics(self, state, time):
            return jnp.concatenate([state[2:], jnp.zeros(2)])

        def control_jacobian(self, state, time):
            return jnp.eye(4)[:, 2:]

        def disturbance_jacobian(self, state, time):
            return jnp.zeros((4, 1))

    def box(lo, hi):
        return hj.sets.Box(jnp.array(lo, float), jnp.array(hi, float))

    make = hj.Grid.from_lattice_parameters_and_boundary_conditions
    if case == "Air3D":
        grid = make(box([-6, -10, 0], [20, 10, 2 * np.pi]), (51, 40, 50), periodic_dims=2)
        system, horizon = hj.systems.Air3d(), 2.8
        margin = jnp.linalg.norm(grid.states[..., :2], axis=-1) - 5
    else:
        grid = make(box([-2] * 4, [2] * 4), (25,) * 4)
        system, horizon = TwoCarts("max", "min", box([-1, -1], [1, 1]), box([0], [0])), 2.0
        margin = 1 - jnp.abs(grid.states[..., :2]).max(axis=-1)
    tube = hj.solver.backwards_reachable_tube
    settings = hj.SolverSettings.with_accuracy("very_high", hamiltonian_postprocessor=tube)

    def work():
        return np.asarray(
            hj.step(settings, system, grid, 0.0, margin, -horizon, progress_bar=False)
        )

    return work, error_of(case)


RACES = [
    Race(
        f"{case}, {precision} precision",
        [
            Entry("octl", ours, (case, precision), repeats=1),
            Entry("hj-reachability", theirs, (case, precision), ("hj-reachability==0.7.0",), 1, 1),
        ],
        accuracy,
        target=5,
        clocks=("first", "warm"),
    )
    for case, accuracy in (("Air3D", 1e-3), ("braking on 25⁴", 7e-3))
    for precision in ("single", "double")
]
