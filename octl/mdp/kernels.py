"""Compiled loops over sparse rows.

`rows` is (indptr, indices, data), with unsigned integers so that indexing needs no sign test.
State s owns the rows from first[s] to first[s + 1]. A reward of −inf marks a row as unusable.
"""

from typing import Any

import numpy as np

from octl.native.jit import jit

Array = np.ndarray
Rows = tuple[Array, Array, Array]

FIXED, UNSEEN = -1, -2


@jit
def look_ahead(chosen: Array, rows: Rows, rewards: Array, discount: float, v: Array) -> Array:
    """r + γ P v on the chosen rows. An impossible move to a value of −inf counts for nothing."""
    indptr, indices, data = rows
    q = np.empty(len(chosen))
    for i in range(len(chosen)):
        j, total = chosen[i], 0.0
        if rewards[j] > -np.inf and discount > 0:
            for e in range(indptr[j], indptr[j + 1]):
                if data[e] > 0:
                    total += data[e] * v[indices[e]]
        q[i] = rewards[j] + discount * total
    return q


@jit
def backup(
    span: tuple[int, int],
    first: Array,
    rows: Rows,
    rewards: Array,
    discount: float,
    v: Array,
    out: Array,
    memory: tuple[Array, Array, Array],
    lift: float,
) -> tuple[float, float, float, int, int]:
    """out = Tv on a span of states, passing over the rows that provably cannot be best.

    `memory` holds each state's best row, a `ceiling` for each row with Q ≤ ceiling + lift, and
    each state's highest ceiling but for its best row. Returns the least and greatest change,
    the greatest finite |out|, and the numbers of changed choices and of rows evaluated.
    """
    indptr, indices, data = rows
    choice, ceiling, rival = memory

    def q(j: Any) -> float:
        total = 0.0
        for e in range(indptr[j], indptr[j + np.uint64(1)]):
            total += data[e] * v[indices[e]]
        if total != total:  # 0 × −inf
            total = 0.0
            for e in range(indptr[j], indptr[j + np.uint64(1)]):
                if data[e] * discount > 0:
                    total += data[e] * v[indices[e]]
        return rewards[j] + discount * total

    least, most, size, changes, work = np.inf, -np.inf, 0.0, 0, 0
    for s in range(np.uint64(span[0]), np.uint64(span[1])):
        held = choice[s]
        if held == UNSEEN:
            held, top, other = FIXED, -np.inf, -np.inf
            for j in range(first[s], first[s + np.uint64(1)]):
                ceiling[j] = rewards[j]
                other = max(other, min(top, rewards[j]))
                if rewards[j] > top:
                    held, top = np.int64(j), rewards[j]
            choice[s], rival[s] = held, other
        if held == FIXED:
            best = v[s]
        else:
            old = k = np.uint64(held)
            best = q(k)
            work += 1
            if rival[s] + lift > best:
                ceiling[k], other = best - lift, -np.inf
                for j in range(first[s], first[s + np.uint64(1)]):
                    if j == old:
                        continue
                    bound = ceiling[j]
                    if bound + lift > best:
                        found = q(j)
                        work += 1
                        bound = ceiling[j] = found - lift
                        if found > best:
                            bound, best, k = best - lift, found, j
                    other = max(other, bound)
                choice[s], rival[s] = k, other
                changes += k != old
            change = best - v[s]
            least = change if change < least else least
            most = change if change > most else most
        out[s] = best
        size = abs(best) if size < abs(best) < np.inf else size
    return least, most, size, changes, work


@jit
def gauss_seidel(
    span: tuple[int, int], first: Array, rows: Rows, rewards: Array, discount: float, v: Array
) -> None:
    """Back up a span of states in order and in place."""
    indptr, indices, data = rows
    for s in range(span[0], span[1]):
        best = -np.inf
        for j in range(first[s], first[s + 1]):
            if rewards[j] > -np.inf:
                total = 0.0
                for e in range(indptr[j], indptr[j + np.uint64(1)]):
                    total += data[e] * v[indices[e]]
                best = max(best, rewards[j] + discount * total)
        if best > -np.inf:
            v[s] = best


@jit
def gather(choice: Array, rows: Rows, rewards: Array, v: Array, into: Rows, earned: Array) -> None:
    """Copy each state's chosen row. A fixed state gets an empty row that earns its value."""
    indptr, indices, data = rows
    starts, columns, chances = into
    end = starts[0] = np.uint64(0)
    for s in range(len(choice)):
        j = choice[s]
        earned[s] = v[s] if j < 0 else rewards[j]
        if j >= 0:
            for e in range(indptr[j], indptr[j + 1]):
                columns[end], chances[end] = indices[e], data[e]
                end += np.uint64(data[e] > 0)
        starts[s + 1] = end


@jit
def relax(
    span: tuple[int, int],
    rows: Rows,
    rewards: Array,
    discount: float,
    v: Array,
    out: Array,
    weight: float,
) -> tuple[float, float]:
    """out = v + weight × d, where d = r + γ P v − v. Returns the least and greatest d."""
    indptr, indices, data = rows
    least, most = np.inf, -np.inf
    for s in range(np.uint64(span[0]), np.uint64(span[1])):
        total = 0.0
        for e in range(indptr[s], indptr[s + np.uint64(1)]):
            total += data[e] * v[indices[e]]
        change = rewards[s] + discount * total - v[s]
        out[s] = v[s] + weight * change
        least = change if change < least else least
        most = change if change > most else most
    return least, most


@jit
def advantages(first: Array, rows: Rows, rewards: Array, discount: float, v: Array) -> Array:
    """r + γ P v − v for each row, in twice the working precision (Dekker's exact operations)."""
    indptr, indices, data = rows

    def add(a: float, b: float) -> tuple[float, float]:
        total = a + b
        part = total - a
        return total, (a - (total - part)) + (b - part)

    def multiply(a: float, b: float) -> tuple[float, float]:
        a1, b1 = 134217729.0 * a, 134217729.0 * b
        a1, b1 = a1 - (a1 - a), b1 - (b1 - b)
        a2, b2 = a - a1, b - b1
        return a * b, a2 * b2 - (((a * b - a1 * b1) - a2 * b1) - a1 * b2)

    result = np.empty(len(rewards))
    for s in range(len(v)):
        for j in range(first[s], first[s + 1]):
            result[j] = -np.inf
            if rewards[j] > -np.inf:
                total = lost = 0.0
                for e in range(indptr[j], indptr[j + np.uint64(1)]):
                    term, small = multiply(data[e], v[indices[e]])
                    total, carry = add(total, term)
                    lost += small + carry
                total, small = multiply(discount, total)
                total, carry = add(total, -v[s])
                total, last = add(total, rewards[j])
                result[j] = total + (discount * lost + small + carry + last)
    return result


@jit
def predecessors(rows: Rows, usable: Array, starts: Array, found: Array) -> None:
    """List the usable rows that can lead to each state, by a counting sort into `found`.

    `starts` comes as S + 2 zeros, and leaves with state s's list from starts[s] to starts[s + 1].
    """
    indptr, indices, data = rows
    for j in range(len(usable)):
        if usable[j]:
            for e in range(indptr[j], indptr[j + 1]):
                starts[indices[e] + 2] += data[e] > 0
    for s in range(2, len(starts)):
        starts[s] += starts[s - 1]
    for j in range(len(usable)):
        if usable[j]:
            for e in range(indptr[j], indptr[j + 1]):
                if data[e] > 0:
                    found[starts[indices[e] + 1]] = j
                    starts[indices[e] + 1] += 1


@jit
def spread(starts: Array, found: Array, owner: Array, usable: Array, needed: Array) -> Array:
    """Search backwards from the states that need 0, spending each usable row that is met.

    A state is reached once `needed` of its rows are spent. Returns depths, −1 where unreached.
    """
    depth, queue, end = np.empty(len(needed), np.int64), np.empty(len(needed), np.int64), 0
    for s in range(len(needed)):
        depth[s] = 0 if needed[s] == 0 else -1
        if needed[s] == 0:
            queue[end] = s
            end += 1
    for head in range(len(needed)):
        if head == end:
            break
        for e in range(starts[queue[head]], starts[queue[head] + 1]):
            if usable[found[e]]:
                usable[found[e]], s = False, owner[found[e]]
                needed[s] -= 1
                if needed[s] == 0:
                    depth[s], queue[end] = depth[queue[head]] + 1, s
                    end += 1
    return depth
