"""The forward and backward passes of iLQR, compiled once for every problem.

They reach a problem only through the small formulas of `expansion`, and apply the chain rule
across Runge–Kutta stages themselves. Differentiating a whole step symbolically would take seconds
to compile for a dozen states, and again for each number of substeps. Throughout, z = (x, u), and
a formula's input is (z, t, the shared numbers, then whatever else it needs).
"""

import math
from typing import NamedTuple

import numpy as np

from octl.feedback.quadratic import minimise, pull_back
from octl.native.jit import evaluate, inlined, jit

# Rows of `Stepping.code`. A formula that is not needed has the address 0.
VALUE, SLOPE, CURVATURE, PATH_VALUE, PATH_SLOPE, END_VALUE, END_SLOPE, SHORTCUT = range(8)


class Stepping(NamedTuple):
    """How to take steps. Each stage of the scheme leans on the one before alone, as in RK4."""

    code: np.ndarray
    shared: np.ndarray
    leads: np.ndarray  # Each stage's time, as a fraction of a substep.
    weights: np.ndarray
    lo: np.ndarray
    hi: np.ndarray
    reach: np.ndarray  # A typical size of each control.
    periodic: np.ndarray
    t: float
    dt: float
    continuous: bool
    substeps: int
    checks: int  # Points in each step at which path constraints apply: 1, or `substeps`.
    rows: int  # Path constraints at each of them.


@jit
def forward(
    s: Stepping,
    terms: np.ndarray,
    start: np.ndarray,
    old_x: np.ndarray,
    old_u: np.ndarray,
    step: np.ndarray,
    gains: np.ndarray,
    length: float,
    restart: bool,
    x: np.ndarray,
    u: np.ndarray,
    excess: np.ndarray,
    path: np.ndarray,
) -> tuple[float, float, float]:
    """Roll out u = old_u + length·step − gains (x − old_x) from `start`, within the bounds.

    With `restart`, each step begins at `old_x` instead. Fills `x`, `u`, each constraint's
    `excess`, and `path`, the state at every substep. Returns the cost, the constraints' penalty
    and the sum of the sizes of the cost's terms. `terms` has a row for each constraint.
    """
    count, m, n = gains.shape
    w, h = n + m, s.dt / s.substeps
    extra, span = w + 1 + len(s.shared), h if s.continuous else 1.0
    ends = len(terms) - count * s.checks * s.rows
    at, out = _inputs(s, w, n + 4 * (s.rows + ends)), np.zeros(n + 2 + s.rows + ends)
    here, rate = np.empty(n), np.empty(n)
    cost = penalty = size = 0.0
    for i in range(n):
        here[i] = x[0, i] = start[i]
    for k in range(count):
        for i in range(n):
            here[i] = old_x[k, i] if restart else here[i]
            rate[i] = _gap(here[i], old_x[k, i], s.periodic[i])
        for j in range(m):
            value = old_u[k, j] + length * step[k, j]
            for i in range(n):
                value -= gains[k, j, i] * rate[i]
            u[k, j] = at[n + j] = min(max(value, s.lo[j]), s.hi[j])
        for sub in range(s.substeps):
            for i in range(n):
                at[i] = path[k * s.substeps + sub, i] = here[i]
                rate[i] = 0.0
            at[w] = t = s.t + k * s.dt + sub * h
            if s.rows and sub < s.checks:
                first = (k * s.checks + sub) * s.rows
                _load(at, extra, terms, first, s.rows)
                evaluate((s.code[PATH_VALUE, 0], s.code[PATH_VALUE, 1]), at, out)
                penalty += out[1]
                for j in range(s.rows):
                    excess[first + j] = out[2 + j]
            for stage in range(len(s.leads)):
                if stage:
                    for i in range(n):
                        at[i] = here[i] + h * s.leads[stage] * out[i]
                    at[w] = t + h * s.leads[stage]
                evaluate((s.code[VALUE, 0], s.code[VALUE, 1]), at, out)
                for i in range(n):
                    rate[i] += s.weights[stage] * out[i]
                cost += span * s.weights[stage] * out[n]
                size += span * s.weights[stage] * abs(out[n])
            for i in range(n):
                here[i] = here[i] + h * rate[i] if s.continuous else rate[i]
        for i in range(n):
            x[k + 1, i] = here[i]
            if not abs(here[i]) < 1e100:
                return math.inf, 0.0, math.inf
    for i in range(n):
        at[i] = path[count * s.substeps, i] = here[i]
    at[w] = s.t + count * s.dt
    _load(at, extra, terms, len(terms) - ends, ends)
    evaluate((s.code[END_VALUE, 0], s.code[END_VALUE, 1]), at, out)
    for j in range(ends):
        excess[len(terms) - ends + j] = out[2 + j]
    return cost + out[0], penalty + out[1], size + abs(out[0])


@jit
def backward(
    s: Stepping,
    terms: np.ndarray,
    x: np.ndarray,
    u: np.ndarray,
    exactness: float,
    damping: float,
    caution: float,
    step: np.ndarray,
    gains: np.ndarray,
) -> tuple[float, float]:
    """Fill `step` and `gains` from a quadratic model about (x, u), which need not be a rollout.

    The model's Hessian is Gauss and Newton's, made convex, at `exactness` 0, and Newton's at 1.
    `damping` shortens the step, and `caution` is about what a step onto a constraint should cost.
    Returns the fall in cost that it predicts, or NaN if it has no minimum, and the size of the
    rounding errors in the cost.
    """
    count, m, n = gains.shape
    w, h, stages = n + m, s.dt / s.substeps, len(s.leads)
    extra, span = w + 1 + len(s.shared), h if s.continuous else 1.0
    ends = len(terms) - count * s.checks * s.rows
    at = _inputs(s, w, n + 4 * (s.rows + ends))
    last = stages * s.substeps
    # For each stage: the cost's model, what makes that convex, f, and the Jacobian of f.
    slopes, lift, rate, jacobian = np.empty((last, w + 3 + n, w)), w + 1, w + 2, w + 3
    # Each stage's z, at `last` the next state, and their derivatives by the step's own z.
    points, chain = np.empty((last + 1, n)), np.zeros((last + 1, w, w))
    # The model of the cost to go ends the shortcut's input, and opens its output.
    area = (w + 1) * w
    given, found = _inputs(s, w, n + 2 * m + area), np.zeros(area + m + m * n + 2)
    value, q, local = given[-area:].reshape((w + 1, w)), np.zeros((w + 1, w)), np.zeros((w + 1, w))
    given[extra], given[extra + 1], added = exactness, damping, extra + 2 + n
    bend, work, room = np.zeros((w, w)), np.zeros((m + 2, m)), np.zeros((2, m))
    row, costate, pull, total = np.zeros(w), np.zeros(n), np.zeros(n), np.zeros(n)
    for i in range(w):
        for e in range(last if i >= n else 1):
            chain[e, i, i] = 1.0
    curved = exactness > 0 and s.code[CURVATURE, 0] != 0

    for i in range(n):
        at[i] = x[count, i]
    at[w], at[extra], at[extra + 1] = s.t + count * s.dt, exactness, caution
    _load(at, extra, terms, len(terms) - ends, ends)
    evaluate((s.code[END_SLOPE, 0], s.code[END_SLOPE, 1]), at, value)
    fall = rounding = 0.0
    for k in range(count - 1, -1, -1):
        for j in range(m):
            room[0, j], room[1, j] = s.lo[j] - u[k, j], s.hi[j] - u[k, j]
            # Each control's own curvature gains a barrier's, and the damping times its slope.
            given[added + j] = caution / (min(-room[0, j], room[1, j]) + 0.1 * s.reach[j]) ** 2
            given[added + m + j] = (damping + 1e-14) / s.reach[j]
        if s.code[SHORTCUT, 0]:
            for i in range(n):
                given[i], given[extra + 2 + i] = x[k, i], x[k + 1, i]
            for j in range(m):
                given[n + j] = u[k, j]
            given[w] = s.t + k * s.dt
            evaluate((s.code[SHORTCUT, 0], s.code[SHORTCUT, 1]), given, found)
            served = abs(found[-2]) < math.inf
            for j in range(m):
                step[k, j] = found[area + j]
                served &= room[0, j] <= step[k, j] <= room[1, j]
                for i in range(n):
                    gains[k, j, i] = found[area + m + j * n + i]
            if served:
                for i in range(w + 1):
                    for j in range(n):
                        value[i, j] = found[i * w + j]
                fall, rounding = fall + found[-2], rounding + found[-1]
                continue
        for j in range(m):
            at[n + j] = u[k, j]
        for i in range(n):
            points[0, i] = x[k, i]
        for e in range(last):
            sub, stage = e // stages, e % stages
            base, weight = e - stage, span * s.weights[stage]
            after = base + stages
            for i in range(n):
                at[i] = points[e, i]
            at[w] = s.t + k * s.dt + (sub + s.leads[stage]) * h
            evaluate((s.code[SLOPE, 0], s.code[SLOPE, 1]), at, slopes[e])
            if k == 0 and e == 0:
                # The start is fixed, so it may sit on a singular point, as of √x.
                for i in range(jacobian + n):
                    for j in range(w):
                        slopes[0, i, j] = slopes[0, i, j] if abs(slopes[0, i, j]) < 1e300 else 0.0
            for i in range(n):
                for j in range(w):
                    row[j] = slopes[e, jacobian + i, j] if e == 0 else 0.0
                for a in range(w if e else 0):
                    entry = slopes[e, jacobian + i, a]
                    if entry != 0:
                        for j in range(w):
                            row[j] += entry * chain[e, a, j]
                source, kept = after if stage else base, 1.0 * s.continuous
                points[after, i] = kept * points[source, i] + weight * slopes[e, rate, i]
                for j in range(w):
                    chain[after, i, j] = kept * chain[source, i, j] + weight * row[j]
                if stage + 1 < stages:
                    lead = h * s.leads[stage + 1]
                    points[e + 1, i] = points[base, i] + lead * slopes[e, rate, i]
                    for j in range(w):
                        chain[e + 1, i, j] = chain[base, i, j] + lead * row[j]

        for a in range(n):
            gap = _gap(points[last, a], x[k + 1, a], s.periodic[a])
            for i in range(n):
                value[w, i] += value[a, i] * gap
        for i in range(n):
            costate[i] = value[w, i]
        for i in range(w + 1):
            for j in range(w):
                q[i, j] = 0.0
        pull_back(q, value, chain, last, row)
        for e in range(last - 1, -1, -1):
            sub, stage = e // stages, e % stages
            weight = span * s.weights[stage]
            for i in range(w + 1):
                for j in range(w):
                    local[i, j] = weight * slopes[e, i, j]
            for i in range(n):
                at[i] = points[e, i]
            at[w] = s.t + k * s.dt + (sub + s.leads[stage]) * h
            for i in range(w):
                rounding += abs(local[i, i]) * max(at[i] * at[i], 1.0)
                local[i, i] += (1 - exactness) * weight * slopes[e, lift, i]
            if curved:
                lead = h * s.leads[stage + 1] if stage + 1 < stages else 0.0
                for i in range(n):
                    at[extra + i] = weight * costate[i] + lead * pull[i]
                evaluate((s.code[CURVATURE, 0], s.code[CURVATURE, 1]), at, bend)
                for i in range(w):
                    for j in range(w):
                        local[i, j] += exactness * bend[i, j] if abs(bend[i, j]) < 1e300 else 0.0
                for i in range(n):
                    pull[i] = local[w, i]
                    for a in range(n):
                        pull[i] += at[extra + a] * slopes[e, jacobian + a, i]
                    total[i] += pull[i]
            if stage == 0 and s.rows and sub < s.checks:
                pull_back(q, local, chain, e, row)
                at[extra], at[extra + 1] = exactness, caution
                _load(at, extra, terms, (k * s.checks + sub) * s.rows, s.rows)
                evaluate((s.code[PATH_SLOPE, 0], s.code[PATH_SLOPE, 1]), at, local)
                for i in range(n):
                    total[i] += local[w, i]
            if e:
                pull_back(q, local, chain, e, row)
            for i in range(n if stage == 0 else 0):
                costate[i] += total[i]
                total[i] = 0.0
        for i in range(w + 1):  # The first stage's z is the step's own.
            for j in range(w):
                q[i, j] += local[i, j]

        for j in range(m):
            q[n + j, n + j] += (damping + 1e-14) * abs(q[n + j, n + j]) + given[added + j]
            q[n + j, n + j] += given[added + m + j] * abs(q[w, n + j]) + 1e-200
        fall += minimise(q, room, k, step, gains, value, work)
        if not abs(fall) < math.inf:
            return math.nan, 0.0
    return fall, 1e-16 * rounding


@jit
def _inputs(s: Stepping, w: int, more: int) -> np.ndarray:
    at = np.zeros(w + 3 + len(s.shared) + more)
    for i in range(len(s.shared)):
        at[w + 1 + i] = s.shared[i]
    return at


@inlined
def _gap(a: float, b: float, periodic: bool) -> float:
    return a - b - 2 * math.pi * np.rint((a - b) / (2 * math.pi)) if periodic else a - b


@inlined
def _load(at: np.ndarray, extra: int, terms: np.ndarray, first: int, rows: int) -> None:
    for j in range(rows):
        for i in range(4):
            at[extra + 2 + 4 * j + i] = terms[first + j, i]
