"""The linear system V = r + γ P V of one policy."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from octl.core.checks import require_memory
from octl.mdp import kernels
from octl.mdp.pairs import EPS, Pairs, spans, unsigned
from octl.mdp.reading import csr, sealed
from octl.native.threads import parallel

# The cost of the cheapest sparse factorisation, in sweeps.
FACTORING = 300


class Chain:
    """`closed` says that rows sum to 1 and γ < 1, so that a uniform residual is cured by a shift.

    Its methods take a first guess, and aim for a residual whose range is at most `target`.
    `width` is the range reached, `rate` its last ratio in one sweep, and `sweeps` their number.
    """

    def __init__(self, matrix: Any, rewards: np.ndarray, discount: float, closed: bool) -> None:
        self.matrix, self.rewards, self.discount, self.closed = matrix, rewards, discount, closed
        self.width, self.rate, self.sweeps = math.inf, 0.0, 0

    @classmethod
    def of(cls, pairs: Pairs, choice: np.ndarray) -> "Chain":
        """The chain of one chosen pair for each state that is not fixed."""
        states, indptr = pairs.states, pairs.matrix.indptr
        room = min(states * pairs.longest, pairs.matrix.nnz) + 1
        kind = f"u{indptr.itemsize}"
        parts = np.empty(states + 1, kind), np.empty(room, kind), np.empty(room)
        rewards = np.empty(states)
        kernels.gather(choice, *pairs.arrays[1:3], sealed(pairs.rest), parts, rewards)
        starts, columns, used = (
            parts[0].view(indptr.dtype),
            parts[1].view(indptr.dtype),
            parts[0][-1],
        )
        matrix = csr(parts[2][:used], columns[:used], starts, states)
        closed = pairs.closed and pairs.discount < 1 and choice.min() >= 0
        return cls(matrix, rewards, pairs.discount, closed)

    def relax(self, values: np.ndarray, sweeps: int, target: float) -> np.ndarray:
        """At most `sweeps` sweeps V ← r + γ P V."""
        states, widths = len(values), []
        system = unsigned(self.matrix), sealed(self.rewards), self.discount
        tasks, spare = spans(states, self.matrix.nnz + 2 * states), np.empty((2, states))
        for sweep in range(sweeps):
            # A half step now and then stills the ringing of a periodic chain.
            weight = 0.5 if sweep % 6 == 5 else 1.0
            arguments = (*system, values, spare[sweep % 2], weight)
            parts = parallel(lambda span, given=arguments: kernels.relax(span, *given), tasks)
            low, high = min(part[0] for part in parts), max(part[1] for part in parts)
            values = spare[sweep % 2]
            widths.append(high - low if self.closed else max(high, -low))
            if widths[-1] <= target:
                break
        self.width, self.sweeps = widths[-1], self.sweeps + len(widths)
        half = len(widths) // 2
        self.rate = (widths[-1] / widths[-1 - half]) ** (1 / half) if half else 0.0
        if self.closed and (low > 0 or high < 0):
            values += (low + high) / 2 * (1 / (1 - self.discount) - weight)
        return values

    def remaining(self, target: float) -> float:
        """The sweeps still needed, at the last rate."""
        if self.width <= target:
            return 0.0
        if not (0 < self.rate < 1 and target > 0):
            return math.inf
        return math.log(target / self.width) / math.log(self.rate)

    def solve(self, values: np.ndarray, target: float = 0.0) -> np.ndarray:
        """Reach `target` or the level of rounding, by sweeps, factors or Krylov steps."""
        if len(values) <= 150:
            system = np.eye(len(values)) - self.discount * self.matrix.toarray()
            return np.linalg.solve(system, self.rewards)
        sweeps, krylov = 24, True
        while True:
            floor = 4 * EPS * max(np.abs(values).max(), np.abs(self.rewards).max())
            values = self.relax(values, sweeps, goal := max(target, floor))
            remaining = self.remaining(goal := max(goal, 4 * EPS * np.abs(values).max()))
            if not remaining or (self.rate >= 1 and self.width <= 100 * goal):
                return values
            if remaining > FACTORING or self.sweeps > 2 * FACTORING:
                cost = FACTORING + self._front**3 / (self.matrix.nnz + len(values))
                if self.sweeps + min(remaining, 3 * FACTORING) >= cost:
                    return self._factorise()
                if krylov and remaining > 3 * FACTORING and self.sweeps > FACTORING / 2:
                    values, krylov = self._krylov(values, goal)
            sweeps = min(2 * sweeps, FACTORING)

    @cached_property
    def _system(self) -> Any:
        return (
            sparse.eye_array(len(self.rewards), format="csr") - self.discount * self.matrix.copy()
        )

    @cached_property
    def _front(self) -> float:
        """The widest level of a breadth-first search, near the size of LU's dense block."""
        from scipy.sparse import csgraph

        edges, states = abs(self._system), len(self.rewards)
        # The ordering puts hubs last, where they fill nothing in.
        hubs = (
            np.bincount(edges.indices, minlength=states) + np.diff(edges.indptr) > 10 * states**0.5
        )
        edges = edges[~hubs][:, ~hubs] if hubs.any() else edges
        if not edges.nnz:
            return states
        labels = csgraph.connected_components(edges, directed=False)[1]
        root = np.argmax(labels == np.bincount(labels).argmax())
        levels = csgraph.dijkstra(edges, directed=False, indices=root, unweighted=True)
        widest = np.bincount(levels[levels < np.inf].astype(int)).max()
        return float(min(widest, max(self.matrix.nnz - states, 0)) + hubs.sum())

    def _factorise(self) -> np.ndarray:
        from scipy.sparse.linalg import splu

        require_memory(12 * self._front**2, "Evaluating a policy exactly", "Use ValueIteration().")
        factors = splu(self._system.tocsc())
        values = factors.solve(self.rewards)
        return values + factors.solve(self.rewards - self._system @ values)

    def _krylov(self, values: np.ndarray, target: float) -> tuple[np.ndarray, bool]:
        """BiCGSTAB removes a few slow modes quickly. Also says whether it helped."""
        from scipy.sparse.linalg import bicgstab

        residual = self.rewards - self._system @ values
        size = np.abs(residual).max()
        with np.errstate(all="ignore"):
            step = bicgstab(
                self._system, residual / size, rtol=1e-10, atol=target / size, maxiter=FACTORING
            )[0]
            helped = np.abs(residual / size - self._system @ step).max() < 0.5
        return values + size * step if helped else values, bool(helped)
