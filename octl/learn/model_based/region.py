"""Sets of states that are known only by examples."""

from functools import reduce
from typing import Any

import casadi as ca
import numpy as np
from scipy.spatial import KDTree

from octl.learn.model_based.regressors import spread_out

_INSIDE, _OUTSIDE = 64, 192
# Above 1, a region is a bounded neighbourhood of its examples, reaching 1/(_LEAN − 1) times as far
# beyond each as the nearest example outside lies before it.
_LEAN = 1.25


class Region:
    """The encoded states nearer to an example `inside` than to any `outside`.

    Where the examples leave doubt, a `welcome` region is taken to be small and any other to be
    large, unless the planner is `hopeful`. Only the examples that shape the boundary are kept,
    by Hart's condensing.
    """

    def __init__(self, inside: np.ndarray, outside: np.ndarray, welcome: bool) -> None:
        self.inside, self.welcome = inside[spread_out(inside, _INSIDE)], welcome
        kept = {*KDTree(outside).query(self.inside)[1], *spread_out(outside, _OUTSIDE // 4)}
        to_inside, to_kept = (distances(outside, to) for to in (self.inside, outside[sorted(kept)]))
        while len(kept) < _OUTSIDE and (wrong := to_kept > to_inside).any():
            kept.add(nearest := np.where(wrong, to_inside, np.inf).argmin())
            to_kept = np.minimum(to_kept, np.linalg.norm(outside - outside[nearest], axis=1))
        self.outside = outside[sorted(kept)]

    def margin(self, e: np.ndarray, hopeful: bool = False) -> np.ndarray:
        """About the distance to the boundary, positive inside."""
        return distances(e, self.outside) - self._lean(hopeful) * distances(e, self.inside)

    def weights(self, padded: bool = False, hopeful: bool = False) -> np.ndarray:
        """Every number that `expression` needs. If `padded`, as many whatever the data."""
        outside, inside = (
            np.resize(side, (self._count(side, padded), side.shape[1]))
            for side in (self.outside, self.inside)
        )
        return np.r_[self._lean(hopeful), inside.ravel(), outside.ravel()]

    def expression(self, e: ca.SX, weights: Any, padded: bool = False) -> ca.SX:
        """`margin` at one symbolic point."""
        examples = ca.reshape(weights[1:], e.numel(), -1)
        squares = ca.horzsplit(ca.sum1((examples - ca.repmat(e, 1, examples.shape[1])) ** 2))
        count = self._count(self.inside, padded)
        inside, outside = (
            ca.sqrt(reduce(ca.fmin, side) + 1e-18) for side in (squares[:count], squares[count:])
        )
        return outside - weights[0] * inside

    def _count(self, side: np.ndarray, padded: bool) -> int:
        return len(side) if not padded else _INSIDE if side is self.inside else _OUTSIDE

    def _lean(self, hopeful: bool) -> float:
        if self.welcome:
            return 1.0 if hopeful else _LEAN
        return _LEAN if hopeful else 1 / _LEAN


def distances(points: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """From each of `points` to the nearest of `examples`."""
    return KDTree(examples).query(points)[0]
