"""Values at several times, in bounded memory."""

import math
from collections.abc import Sequence

import casadi as ca
import numpy as np
from numpy.typing import DTypeLike

_MOST, _FEWEST = 257, 3
MEMORY = 1.6e8


class Slices:
    """`data[k]` holds the values at `times[k]`, which run back from `horizon` to 0.

    The times crowd towards the horizon, where values change fastest. There are `wanted` of them
    if `memory` bytes allow, in single precision if that allows more, and at least three.
    """

    def __init__(
        self,
        shape: Sequence[int],
        horizon: float,
        wanted: int,
        dtype: DTypeLike,
        memory: float = MEMORY,
    ) -> None:
        size, wanted = math.prod(shape), min(wanted, _MOST)
        kind = np.dtype(dtype if wanted * size * np.dtype(dtype).itemsize <= memory else np.float32)
        count = max(_FEWEST, min(wanted, int(memory / size / kind.itemsize)))
        self.times = horizon * (1 - np.linspace(0, 1, count) ** 2)
        self.data = np.empty((count, *shape), kind)


def slices_bytes(size: int, memory: float = MEMORY) -> float:
    """The most memory that `Slices` of `size` nodes take."""
    return max(4 * _FEWEST * size, min(memory, 8 * _MOST * size))


def locate(t: ca.SX, horizon: float, count: int) -> tuple[ca.SX, ca.SX]:
    """The slice k and the share w for which time t is (1 − w)·times[k] + w·times[k + 1].

    Times beyond the ends count as the ends.
    """
    squared = ca.fmin(ca.fmax(1 - t / horizon, 0), 1) * (count - 1) ** 2
    k = ca.fmin(ca.floor(ca.sqrt(squared)), count - 2)
    return k, (squared - k**2) / (2 * k + 1)
