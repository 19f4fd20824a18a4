"""Six trajectory problems against YAPSS and MAPTOR: stating, building and solving, to 1e-6.

The peers get every help: meshes picked with hindsight, the shuttle scaled by hand with a sensible
guess for its controls, and a graded mesh and a zero guess for the hypersensitive problem. When it
refines, octl gets none of that; on the fixed meshes it gets the same. Every first call includes
loading IPOPT.
"""

import math
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
from harness import HERE, Entry, Race

INF, DEGREE = math.inf, math.pi / 180
OPEN = (-INF, INF)
YAPSS, MAPTOR = ("yapss==0.2.3",), ("maptor==0.2.1",)


@dataclass(frozen=True)
class Task:
    """`rates(m, x, u)` takes sin, cos and exp from `m`. A None in `end` leaves that state free.

    The cost is ∫ `running`, else −`prize`(final state), else the final time.
    """

    rates: object
    start: tuple
    end: tuple
    states: tuple
    controls: tuple
    times: tuple  # The least, the guess and the most.
    optimum: float
    running: object = None
    prize: int | None = None
    control_guess: tuple | None = None
    state_guess: tuple | None = None
    graded: bool = False

    def line(self):
        """The guess for the states at both ends, (2, states)."""
        end = [a if b is None else b for a, b in zip(self.start, self.end, strict=True)]
        return np.array([self.state_guess] * 2 if self.state_guess else [self.start, end], float)

    def held(self):
        return np.array(self.control_guess or [0] * len(self.controls), float)

    def breaks(self, count):
        if not self.graded:
            return np.linspace(0, 1, count + 1)
        layer = 0.3 * (np.geomspace(1, 41, (count + 1) // 2) - 1) / self.times[1]
        return np.concatenate([layer, [0.5] * (1 - count % 2), 1 - layer[::-1]])

    def error(self, cost):
        return abs(cost / self.optimum - 1)


def bead(m, x, u):
    return [x[2] * m.sin(u[0]), x[2] * m.cos(u[0]), 9.80665 * m.cos(u[0])]


def cart(m, x, u):
    s, c = m.sin(x[1]), m.cos(x[1])
    mass, pull = 1 + 0.3 * s**2, u[0] + 0.15 * s * x[3] ** 2
    return [x[2], x[3], (pull + 2.943 * c * s) / mass, -2 * (pull * c + 12.753 * s) / mass]


def arm(m, x, u):
    inertia = ((5 - x[0]) ** 3 + x[0] ** 3) / 3
    return [x[3], x[4], x[5], u[0] / 5, u[1] / inertia / m.sin(x[2]) ** 2, u[2] / inertia]


def shuttle(height, speed, control_guess):
    """With heights and speeds in units of so many feet."""

    def rates(m, x, u):
        r, v, a = 20902900 + height * x[0], speed * x[3], u[0] / DEGREE
        push = 0.002378 * m.exp(-height * x[0] / 23800) * v**2 / 2 * 2690 * 32.174 / 203000
        lift = push * (0.029244 * a - 0.20704)
        drag = push * (0.07854 - 0.61592e-2 * a + 0.621408e-3 * a**2)
        g, up, level = 0.14076539e17 / r**2, m.sin(x[4]), m.cos(x[4])
        east = v / r * level * m.sin(x[5]) / m.cos(x[2])
        return [
            v * up / height,
            east,
            v / r * level * m.cos(x[5]),
            -(drag + g * up) / speed,
            lift * m.cos(u[1]) / v + level * (v / r - g / v),
            lift * m.sin(u[1]) / (v * level) + east * m.sin(x[2]),
        ]

    steep = (-89 * DEGREE, 89 * DEGREE)
    return Task(
        rates,
        start=(260000 / height, 0, 0, 25600 / speed, -DEGREE, 90 * DEGREE),
        end=(80000 / height, None, None, 2500 / speed, -5 * DEGREE, None),
        states=((0, INF), OPEN, steep, (1 / speed, INF), steep, OPEN),
        controls=((-90 * DEGREE, 90 * DEGREE), (-89 * DEGREE, DEGREE)),
        times=(100, 2000, 4000),
        optimum=-34.14118428 * DEGREE,
        prize=2,
        control_guess=control_guess,
    )


# fmt: off
NAIVE = {
    "brachistochrone": Task(
        bead, (0, 0, 0), (10, 5, None), (OPEN,) * 3, ((0, math.pi),), (0.1, 2, 10),
        1.801603122453, control_guess=(1,),
    ),
    "cart-pole": Task(
        cart, (0, 0, 0, 0), (1, math.pi, 0, 0), ((-2, 2), OPEN, OPEN, OPEN), ((-20, 20),),
        (2, 2, 2), 58.80766746, lambda x, u: u[0] ** 2,
    ),
    "Bryson–Denham": Task(
        lambda m, x, u: [x[1], u[0]], (0, 1), (0, -1), ((-INF, 1 / 9), OPEN), (OPEN,),
        (1, 1, 1), 4, lambda x, u: u[0] ** 2 / 2,
    ),
    "hypersensitive": Task(
        lambda m, x, u: [u[0] - x[0] ** 3], (1,), (1.5,), (OPEN,), (OPEN,),
        (1e4, 1e4, 1e4), 3.362056904943, lambda x, u: (x[0] ** 2 + u[0] ** 2) / 2,
    ),
    "shuttle": shuttle(1, 1, None),
    "robot arm": Task(
        arm, (4.5, 0, math.pi / 4, 0, 0, 0), (4.5, 2 * math.pi / 3, math.pi / 4, 0, 0, 0),
        ((0, 5), (-math.pi, math.pi), (0, math.pi), OPEN, OPEN, OPEN), ((-1, 1),) * 3,
        (0.1, 10, 50), 9.140911746,
    ),
}
# fmt: on
HELPED = NAIVE | {
    "hypersensitive": replace(NAIVE["hypersensitive"], graded=True, state_guess=(0,)),
    "shuttle": shuttle(1e5, 1e4, (17 * DEGREE, -45 * DEGREE)),
}
# YAPSS's quickest (intervals, degree) that meets 1e-6.
MESHES = dict(zip(NAIVE, [(2, 5), (7, 12), (59, 2), (9, 8), (4, 12), (160, 3)], strict=True))


def with_octl(name, fixed=False):
    import octl
    from octl import Collocation, Free, Model, Problem, Real

    task, (count, degree) = (HELPED if fixed else NAIVE)[name], MESHES[name]
    mesh = {"intervals": task.breaks(count), "degree": degree, "refine": False} if fixed else {}

    def work():
        states = {f"x{i}": Real(*ends) for i, ends in enumerate(task.states)}
        controls = {f"u{i}": Real(*ends) for i, ends in enumerate(task.controls)}
        least, usual, most = task.times
        problem = Problem(
            Model(lambda x, u: task.rates(np, x, u), states=states, controls=controls),
            running_cost=task.running or int(task.prize is None),
            terminal_cost=0 if task.prize is None else lambda x: -x[task.prize],
            horizon=usual if least == most else Free(least, most, guess=usual),
            initial=task.start,
            final={
                k: value for k, value in zip(states, task.end, strict=True) if value is not None
            },
        )
        guess = dict(zip(controls, task.control_guess or (), strict=False))
        guess |= zip(states, task.state_guess or (), strict=False)
        return octl.solve(problem, Collocation(guess=guess, **mesh)).cost

    return work, task.error


def with_yapss(name):
    import yapss
    import yapss.math

    task, (count, degree) = HELPED[name], MESHES[name]

    def along(arg):
        phase = arg.phase[0]
        phase.dynamics[:] = task.rates(yapss.math, phase.state, phase.control)
        if task.running:
            phase.integrand[0] = task.running(phase.state, phase.control)

    def cost(arg):
        phase = arg.phase[0]
        if task.running:
            arg.objective = phase.integral[0]
        else:
            arg.objective = (
                phase.final_time if task.prize is None else -phase.final_state[task.prize]
            )

    def work():
        sizes = {"nx": [len(task.states)], "nu": [len(task.controls)]}
        problem = yapss.Problem(name="race", nq=[int(bool(task.running))], **sizes)
        problem.functions.continuous, problem.functions.objective = along, cost
        limits, guess, mesh = (
            part.phase[0] for part in (problem.bounds, problem.guess, problem.mesh)
        )
        least, usual, most = map(float, task.times)
        limits.initial_time.lower = limits.initial_time.upper = 0.0
        limits.final_time.lower, limits.final_time.upper = least, most
        ends = [OPEN if value is None else (value, value) for value in task.end]
        for box, pairs in (
            (limits.state, task.states),
            (limits.control, task.controls),
            (limits.initial_state, [(value, value) for value in task.start]),
            (limits.final_state, ends),
        ):
            box.lower[:], box.upper[:] = np.array(pairs, float).T
        guess.time, guess.state = [0.0, usual], task.line().T
        guess.control = np.tile(task.held(), (2, 1)).T
        if least < most:
            problem.scale.phase[0].time = usual
        mesh.collocation_points, mesh.fraction = (
            (degree,) * count,
            tuple(np.diff(task.breaks(count))),
        )
        problem.spectral_method = "lgl" if name == "robot arm" else "lgr"
        problem.derivatives.method, problem.derivatives.order = "auto", "second"
        options = problem.ipopt_options
        options.print_level, options.sb, options.mu_strategy = 0, "yes", "adaptive"
        return float(problem.solve().objective)

    return work, task.error


def with_maptor(name):
    import casadi
    import maptor

    task, count, degree = HELPED[name], 10, 4

    def limits(ends):
        return None if ends == OPEN else tuple(end if math.isfinite(end) else None for end in ends)

    def work():
        problem = maptor.Problem("race")
        phase, (least, usual, most) = problem.set_phase(1), task.times
        t = phase.time(initial=0.0, final=usual if least == most else (least, most))
        x = [
            phase.state(f"x{i}", initial=task.start[i], final=task.end[i], boundary=limits(ends))
            for i, ends in enumerate(task.states)
        ]
        u = [phase.control(f"u{i}", boundary=limits(ends)) for i, ends in enumerate(task.controls)]
        phase.dynamics(dict(zip(x, task.rates(casadi, x, u), strict=True)))
        if task.running:
            problem.minimize(phase.add_integral(task.running(x, u)))
        else:
            problem.minimize(t.final if task.prize is None else -x[task.prize].final)
        breaks, (first, last) = task.breaks(count), task.line()
        phase.mesh([degree] * count, 2 * breaks - 1)
        nodes = np.linspace(breaks[:-1], breaks[1:], degree + 1).T
        phase.guess(
            states=[first[:, None] + np.outer(last - first, s) for s in nodes],
            controls=[np.tile(task.held()[:, None], degree)] * count,
            terminal_time=float(usual),
        )
        options = {"print_time": 0, "expand": True}
        options |= {"ipopt.print_level": 0, "ipopt.sb": "yes", "ipopt.mu_strategy": "adaptive"}
        settings = {"error_tolerance": 1e-6, "max_iterations": 30, "show_summary": False}
        return maptor.solve_adaptive(problem, nlp_options=options, **settings).status["objective"]

    return work, task.error


def whole_script(prepare):
    """A new interpreter that imports the library, then states and solves the cart-pole."""
    script = f"import race_collocation as r; print(r.{prepare}('cart-pole')[0]())"

    def work():
        return float(subprocess.check_output([sys.executable, "-c", script], cwd=HERE))

    return work, NAIVE["cart-pole"].error


def _races(group, target, ours, peer):
    return [
        Race(
            f"{name}, {group}",
            [Entry("octl", with_octl, (name, ours), repeats=1), replace(peer, arguments=(name,))],
            accuracy=1e-6,
            target=target,
            clocks=("first", "first"),
            group=f"Six trajectories, {group}",
        )
        for name in NAIVE
    ]


_yapss = Entry("YAPSS", with_yapss, requires=YAPSS, repeats=1)
RACES = [
    *_races("refined against a hand-picked mesh", 1, False, _yapss),
    *_races("on the same mesh", 2, True, _yapss),
    *_races("both refining", 10, False, Entry("MAPTOR", with_maptor, requires=MAPTOR, repeats=0)),
    Race(
        "Cart-pole, the whole script",
        [
            Entry("octl", whole_script, ("with_octl",), repeats=3),
            Entry("YAPSS", whole_script, ("with_yapss",), YAPSS, repeats=3),
        ],
        accuracy=1e-6,
        target=2,
    ),
]
