"""The Bellman operator, which remembers enough to pass over actions that cannot be best."""

import math

import numpy as np

from octl.mdp import kernels
from octl.mdp.pairs import EPS, Pairs, spans
from octl.native.threads import parallel


class Bellman:
    """Calling it on V gives TV, exactly as if every action had been tried.

    No Q(s, a) rises between calls by more than γ max(V_new − V_old). So an action is looked at
    again only once those rises, summed in `lift`, could have taken it past its state's best.

    After a call, `choice` holds each state's best pair (−1 if it is fixed), `changes` how many
    of those are new, and `low` and `high` the range of TV − V, with 0 if episodes can end.
    Arrays passed in or returned must not be changed afterwards.
    """

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.choice = np.full(pairs.states, kernels.UNSEEN)
        self.low = self.high = self.size = self.noise = self._lift = 0.0
        self.changes = 0
        self._ceiling, self._rival = np.empty(len(pairs.rewards)), np.empty(pairs.states)
        self._given = self._result = np.zeros(pairs.states)
        self._work = float(pairs.matrix.nnz)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        pairs, out = self.pairs, np.empty(self.pairs.states)
        size = self._account_for(values)
        memory = self.choice, self._ceiling, self._rival
        arguments = (*pairs.arrays, values, out, memory, self._lift)
        tasks = spans(pairs.states, self._work)
        parts = parallel(lambda span: kernels.backup(span, *arguments), tasks)
        low, high, sizes, changes, work = zip(*parts, strict=True)
        self.low, self.high = min(low), max(high)
        if not pairs.closed or self.low > self.high:
            self.low, self.high = min(self.low, 0.0), max(self.high, 0.0)
        self.size, self.changes = max(sizes), sum(changes)
        self.noise = pairs.rounding(max(size, self.size))
        self._work = sum(work) * (4 + pairs.matrix.nnz / len(pairs.rewards))
        self._given, self._result = values, out
        return out

    @property
    def residual(self) -> float:
        return max(-self.low, self.high)

    @property
    def width(self) -> float:
        """The part of the residual that shifting all values alike cannot remove."""
        shifts = self.pairs.closed and self.pairs.discount < 1
        return self.high - self.low if shifts else self.residual

    def contested(self, window: float) -> np.ndarray:
        """A mask of the states where a second action may be within `window` of the best."""
        return (self._rival + (self._lift + window) >= self._result) & (self._rival > -np.inf)

    def adopt(self, choice: np.ndarray) -> None:
        """Make these pairs the ones to beat."""
        moved = np.flatnonzero(choice != self.choice)
        self._ceiling[self.choice[moved]] = self._rival[moved] = np.inf
        self.choice[moved] = choice[moved]

    def _account_for(self, values: np.ndarray) -> float:
        """Raise `lift` to cover the move to `values`, and return their greatest finite size."""
        if values is self._result:
            rise, size = self.high, self.size
        else:
            with np.errstate(invalid="ignore"):
                rise = float(np.fmax.reduce(values - self._given))
            size = max(values.max(), -values.min())
            if not math.isfinite(size):
                size = np.abs(values).max(where=values > -np.inf, initial=0)
        if math.isfinite(rise):
            rise = rise if self.pairs.closed else max(rise, 0.0)
            slack = self.noise + self.pairs.rounding(2 * size) + 4 * EPS * abs(self._lift)
            self._lift += self.pairs.discount * rise + abs(rise) * self.pairs.excess + slack
        else:
            # A value has come back from −inf, so that nothing known about Q holds.
            self.choice[:] = kernels.UNSEEN
            self._lift = size + 2 * size * self.pairs.excess
        return float(size)
