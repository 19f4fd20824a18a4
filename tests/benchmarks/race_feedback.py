"""MPC against do-mpc, iLQR against Crocoddyl, and the simulator against SciPy's `solve_ivp`.

Both sides of each race solve the same problem from the same guess, and an answer's error is its
cost against a reference.
"""

import math

import numpy as np
from harness import Entry, Race

DO_MPC, CROCODDYL = ("do-mpc==5.1.2",), ("crocoddyl==3.2.1", "casadi==3.8.2")
DT, WEIGHTS, EFFORT = 0.05, np.array([1, 0.1, 5, 0.1]), 0.05
# A closed loop of cart-pole MPC: its steps, the window, and limits on the force and the cart.
STEPS, WINDOW, FORCE, RAIL = 80, 40, 15, 1.0
HANGING, TILTED = np.array([0, 0, 3.0, 0]), np.array([-0.3, 0, 0.4, 0])
# Closed loops under a saturating LQR: its gain, the starts, and how many of them SciPy runs.
GAIN, SECONDS, FEW = (-4.472, -5.728, -43.92, -9.314), 10, 100
STARTS = np.random.default_rng(0).uniform(-0.3, 0.3, (1000, 4))


def cart_pole(x, u, lib=np):
    """The rates of (cart, speed, angle from upright, spin), for masses 1 and 0.2 and length ½."""
    sin, cos = lib.sin(x[2]), lib.cos(x[2])
    push = (u[0] + 0.1 * x[3] ** 2 * sin - 1.962 * sin * cos) / (1 + 0.2 * sin**2)
    return [x[1], push, x[3], 2 * (9.81 * sin - push * cos)]


def rk4(x, u, lib=np, stack=np.array):
    k1 = stack(cart_pole(x, u, lib))
    k2 = stack(cart_pole(x + DT / 2 * k1, u, lib))
    k3 = stack(cart_pole(x + DT / 2 * k2, u, lib))
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + stack(cart_pole(x + DT * k3, u, lib)))


def state_cost(x):
    return sum(weight * x[i] ** 2 for i, weight in enumerate(WEIGHTS.tolist()))


def stage_cost(x, u):
    return state_cost(x) + EFFORT * u[0] ** 2


def off(reference):
    return lambda cost: abs(cost / reference - 1)


def octl_problem(start, steps, force=np.inf, rail=np.inf):
    import octl

    model = octl.Model(
        lambda x, u: rk4(x, u, stack=octl.array),
        states={"x": (-rail, rail), **dict.fromkeys(("v", "theta", "omega"), octl.Real())},
        controls={"force": (-force, force)},
        dt=DT,
    )
    costs = {"running_cost": stage_cost, "terminal_cost": lambda x: 10 * state_cost(x)}
    return octl.Problem(model, **costs, horizon=steps * DT, initial=start)


def closed_loop(control, start):
    x, cost = start, 0.0
    for k in range(STEPS):
        u = np.ravel(control(x, k * DT))
        x, cost = rk4(x, u), cost + stage_cost(x, u)
    return cost


def octl_mpc(start):
    import octl

    problem = octl_problem(start, 1000, FORCE, RAIL)
    controller = octl.solve(problem, octl.MPC(DT, WINDOW)).policy
    return lambda: closed_loop(controller, start), off(LOOP_COSTS[start[2]])


def do_mpc_mpc(start, warm):
    import warnings

    import casadi as ca

    with warnings.catch_warnings(action="ignore"):
        import do_mpc

    model = do_mpc.model.Model("discrete", "SX")
    x, u = model.set_variable("_x", "x", (4, 1)), model.set_variable("_u", "u")
    model.set_rhs("x", rk4(x, u, ca, ca.vcat))
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.settings.n_horizon, mpc.settings.t_step = WINDOW, DT
    mpc.settings.store_lagr_multiplier, mpc.settings.store_solver_stats = False, []
    mpc.settings.use_terminal_bounds = True
    mpc.settings.supress_ipopt_output()
    mpc.settings.nlpsol_opts["ipopt.tol"] = 1e-6
    if warm:
        mpc.settings.nlpsol_opts |= {"ipopt.warm_start_init_point": "yes", "ipopt.mu_init": 1e-5}
    mpc.set_objective(lterm=stage_cost(x, u), mterm=10 * state_cost(x))
    mpc.set_rterm(u=0)
    for side, sign in (("lower", -1), ("upper", 1)):
        mpc.bounds[side, "_u", "u"] = sign * FORCE
        mpc.bounds[side, "_x", "x"] = sign * np.array([RAIL, np.inf, np.inf, np.inf])
    mpc.setup()

    def work():
        mpc.reset_history()
        mpc.x0, mpc.u0 = start, np.zeros(1)
        mpc.set_initial_guess()
        return closed_loop(lambda x, t: mpc.make_step(x[:, None]), start)

    return work, off(LOOP_COSTS[start[2]])


def octl_ilqr():
    import octl

    problem, method = octl_problem(HANGING, WINDOW), octl.ILQR(DT, guess=np.zeros((WINDOW, 1)))
    return lambda: octl.solve(problem, method).cost, off(PLAN_COST)


def crocoddyl_in_python():
    """Derivatives come from CasADi, which is far quicker than Crocoddyl's own differences."""
    import casadi as ca
    import crocoddyl

    x, u = ca.SX.sym("x", 4), ca.SX.sym("u")
    after = rk4(x, u, ca, ca.vcat)

    def buffered(*results):
        inputs, outputs = np.zeros(5), [np.zeros(r.shape, order="F") for r in results]
        function = ca.Function("f", [ca.vertcat(x, u)], list(map(ca.densify, results)))
        buffer, run = function.buffer()
        buffer.set_arg(0, memoryview(inputs))
        for i, output in enumerate(outputs):
            buffer.set_res(i, memoryview(output.ravel("F")))

        def call(x, u, kept=(function, buffer)):
            inputs[:4], inputs[4:] = x, u
            run()
            return outputs

        return call

    step, slopes = buffered(after), buffered(ca.jacobian(after, x), ca.jacobian(after, u))

    class CartPole(crocoddyl.ActionModelAbstract):
        def __init__(self, scale):
            super().__init__(crocoddyl.StateVector(4), 1, 5)
            self.weights = scale * WEIGHTS
            self.curvature = np.diag(2 * self.weights)

        def calc(self, data, x, u=None):
            data.cost = self.weights @ x**2
            if u is not None:
                data.cost += EFFORT * u[0] ** 2
                data.xnext = step(x, u)[0]

        def calcDiff(self, data, x, u=None):
            data.Lx, data.Lxx = 2 * self.weights * x, self.curvature
            if u is not None:
                data.Fx, data.Fu = slopes(x, u)
                data.Lu, data.Luu = 2 * EFFORT * u, np.array([[2 * EFFORT]])

    running, terminal = CartPole(1), CartPole(10)
    problem = crocoddyl.ShootingProblem(HANGING, [running] * WINDOW, terminal)
    return crocoddyl_solve(crocoddyl, problem, (running, terminal)), off(PLAN_COST)


def crocoddyl_solve(crocoddyl, problem, kept=None):
    solver, controls = (
        crocoddyl.SolverDDP(problem),
        [np.zeros(problem.runningModels[0].nu)] * problem.T,
    )

    def work(kept=kept):
        solver.solve(problem.rollout(controls), controls, 500, True)
        return solver.cost

    return work


def octl_unicycle(steps):
    import octl

    model = octl.Model(
        lambda x, u: x + 0.1 * octl.array([u.v * np.cos(x.theta), u.v * np.sin(x.theta), u.w]),
        states=["x", "y", "theta"],
        controls=["v", "w"],
        dt=0.1,
    )
    problem = octl.Problem(
        model,
        running_cost=lambda x, u: (100 * (x @ x) + u @ u) / 2,
        terminal_cost=lambda x: 50 * (x @ x),
        horizon=0.1 * steps,
        initial=[-1, -1, 1],
    )
    method = octl.ILQR(guess=np.zeros((steps, 2)))
    return lambda: octl.solve(problem, method).cost, off(UNICYCLE_COSTS[steps])


def crocoddyl_unicycle(steps):
    import crocoddyl

    model = crocoddyl.ActionModelUnicycle()
    model.costWeights = np.array([10.0, 1.0])
    problem = crocoddyl.ShootingProblem(np.array([-1.0, -1, 1]), [model] * steps, model)
    return crocoddyl_solve(crocoddyl, problem), off(UNICYCLE_COSTS[steps])


def push(x):
    return -(GAIN[0] * x[0] + GAIN[1] * x[1] + GAIN[2] * x[2] + GAIN[3] * x[3])


def octl_loops():
    import octl

    model = octl.Model(
        lambda x, u: cart_pole(x, u),
        states=["x", "v", "theta", "omega"],
        controls={"force": (-FORCE, FORCE)},
    )
    problem = octl.Problem(model, running_cost=stage_cost, horizon=SECONDS)
    policy = octl.Policy(model, push)
    return lambda: octl.simulate(problem, policy, initial=STARTS, dt=0).cost, worst_loop


def scipy_loops(method, rtol):
    """The rates are in plain floats, which is several times quicker than NumPy."""
    from scipy.integrate import solve_ivp

    a, b, c, d = WEIGHTS.tolist()

    def rates(t, z):
        x = z.tolist()
        u = min(max(push(x), -FORCE), FORCE)
        cost = a * x[0] ** 2 + b * x[1] ** 2 + c * x[2] ** 2 + d * x[3] ** 2 + EFFORT * u * u
        return [*cart_pole(x, (u,), math), cost]

    def loop(start):
        return solve_ivp(rates, (0, SECONDS), [*start, 0], method, rtol=rtol, atol=rtol).y[-1, -1]

    return lambda: np.array([loop(start) for start in STARTS[:FEW]]), worst_loop


def worst_loop(costs):
    return np.abs(costs[:FEW] / scipy_loops("LSODA", 1e-13)[0]() - 1).max()


# As the peers find them.
LOOP_COSTS = {3.0: 872.610099, 0.4: 32.2855543}
PLAN_COST = 527.46141577
UNICYCLE_COSTS = {20: 249.560897931, 100: 250.039319973, 200: 250.104608347}

RACES = [
    *(
        Race(f"MPC step, cart-pole {name}", accuracy=1e-3, target=2, entries=[
            Entry("octl", octl_mpc, (start,), units=STEPS),
            Entry("do-mpc", do_mpc_mpc, (start, False), DO_MPC, units=STEPS, repeats=2),
            Entry("do-mpc, warm IPOPT", do_mpc_mpc, (start, True), DO_MPC, units=STEPS, repeats=2),
        ])
        for name, start in (("swing-up", HANGING), ("recovery", TILTED))
    ),
    Race("iLQR, cart-pole written in Python", accuracy=1e-6, target=10, entries=[
        Entry("octl", octl_ilqr),
        Entry("Crocoddyl", crocoddyl_in_python, requires=CROCODDYL),
    ]),
    *(
        Race(f"iLQR, unicycle, {steps} steps", accuracy=1e-6, target=1, entries=[
            Entry("octl", octl_unicycle, (steps,)),
            Entry("Crocoddyl's C++ model", crocoddyl_unicycle, (steps,), CROCODDYL),
        ])
        for steps in UNICYCLE_COSTS
    ),
    Race("1,000 closed loops of the cart-pole", accuracy=1e-8, target=50, entries=[
        Entry("octl", octl_loops),
        *(
            Entry(f"solve_ivp, {method}", scipy_loops, (method, rtol), units=FEW / len(STARTS))
            for method, rtol in (("DOP853", 1e-8), ("LSODA", 1e-10))
        ),
    ]),
]  # fmt: skip
