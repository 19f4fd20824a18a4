"""Small quadratic models in z = (x, u), for iLQR's backward pass.

A model is an array (w + 1, w), where w is the size of z: the Hessian, then the gradient.
"""

import math

import numpy as np

from octl.native.jit import jit


@jit
def pull_back(q: np.ndarray, local: np.ndarray, chain: np.ndarray, e: int, row: np.ndarray) -> None:
    """Add to `q` the model `local`, whose variables have the derivative `chain[e]` by q's."""
    w = len(row)
    for a in range(w):
        used = False
        for j in range(w):
            q[w, j] += local[w, a] * chain[e, a, j]
            row[j] = 0.0
        for b in range(w):
            entry = local[a, b]
            if entry != 0:
                used = True
                for j in range(w):
                    row[j] += entry * chain[e, b, j]
        if used:
            for i in range(w):
                entry = chain[e, a, i]
                if entry != 0:
                    for j in range(w):
                        q[i, j] += entry * row[j]


@jit
def minimise(
    q: np.ndarray,
    room: np.ndarray,
    k: int,
    step: np.ndarray,
    gains: np.ndarray,
    value: np.ndarray,
    work: np.ndarray,
) -> float:
    """Minimise `q` over a change of control between the two rows of `room`, by active sets.

    Fills row k of `step` and `gains`, and `value`, the model that is left in x. Returns the fall,
    or NaN if there is no minimum. `work` is (m + 2, m): a Cholesky factor with its diagonal
    inverted, a right-hand side, and which controls are free.
    """
    _, m, n = gains.shape
    w, side, free = n + m, m, m + 1
    for j in range(m):
        held = (room[0, j] >= 0 and q[w, n + j] >= 0) or (room[1, j] <= 0 and q[w, n + j] <= 0)
        step[k, j], work[free, j] = 0.0, 0.0 if held else 1.0
    for _ in range(4 * m + 4):
        for j in range(m):
            slope = q[w, n + j]
            for a in range(m):
                slope += q[n + j, n + a] * step[k, a]
            work[side, j] = -slope * work[free, j]
            for a in range(j + 1):
                entry = q[n + j, n + a] if work[free, j] * work[free, a] else 1.0 * (a == j)
                for b in range(a):
                    entry -= work[j, b] * work[a, b]
                if a == j and not entry > 0:
                    return math.nan
                work[j, a] = 1 / math.sqrt(entry) if a == j else entry * work[a, a]
        _substitute(work)
        length, changed, most = 1.0, -1, 0.0
        for j in range(m):
            left = (room[1, j] if work[side, j] > 0 else room[0, j]) - step[k, j]
            if abs(left) < length * abs(work[side, j]):
                length, changed = abs(left / work[side, j]), j
        for j in range(m):
            step[k, j] += length * work[side, j]
        for j in range(m if changed < 0 else 0):
            if not work[free, j] and room[0, j] < room[1, j]:
                slope = q[w, n + j]
                for a in range(m):
                    slope += q[n + j, n + a] * step[k, a]
                inwards = slope if 2 * step[k, j] > room[0, j] + room[1, j] else -slope
                if inwards > most:
                    most, changed = inwards, j
        if changed < 0:
            break
        work[free, changed] = 1 - work[free, changed]

    fall = 0.0
    for j in range(m):
        slope = q[w, n + j]
        for a in range(m):
            slope += q[n + j, n + a] * step[k, a] / 2
        fall -= slope * step[k, j]
    for i in range(n):
        value[w, i] = q[w, i]
        for j in range(m):
            work[side, j] = work[free, j] * q[n + j, i]
            value[w, i] += q[n + j, i] * step[k, j]
        _substitute(work)
        for j in range(m):
            gains[k, j, i] = work[side, j]
        for a in range(i + 1):
            entry = q[i, a]
            for j in range(m):
                entry -= q[n + j, a] * work[side, j]
            value[i, a] = value[a, i] = entry
    return fall


@jit
def _substitute(work: np.ndarray) -> None:
    m = work.shape[1]
    for j in range(m):
        for a in range(j):
            work[m, j] -= work[j, a] * work[m, a]
        work[m, j] *= work[j, j]
    for j in range(m - 1, -1, -1):
        for a in range(j + 1, m):
            work[m, j] -= work[a, j] * work[m, a]
        work[m, j] *= work[j, j]
