"""Anderson's acceleration of a fixed-point iteration."""

from collections import deque

import numpy as np


class Anderson:
    """Combines the last `depth` + 1 results into the one whose change would be least.

    Far from the answer the iteration is not linear, and that can do harm. Then it goes back to
    the result before, and waits ever longer before it tries again.
    """

    def __init__(self, depth: int) -> None:
        self._history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=depth)
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self._least, self._pause, self._waiting = np.inf, 2, 2

    def correction(self, result: np.ndarray, change: np.ndarray) -> np.ndarray | None:
        """What to add to `result`, which differs from its input by `change`; None while waiting."""
        if self._waiting:
            self._waiting -= 1
            return None
        size = dot(change, change)
        if self._last is not None and size > 4 * self._least:
            back, self._last, self._least = self._last[0] - result, None, np.inf
            self._history.clear()
            self._waiting = self._pause = 2 * self._pause
            return back
        self._least = min(size, self._least)
        if self._last is not None:
            self._history.append((result - self._last[0], change - self._last[1]))
        self._last = result.copy(), change.copy()
        if not self._history:
            return None
        results, changes = zip(*self._history, strict=True)
        gram = np.array([[dot(a, b) for b in changes] for a in changes])
        lengths = np.sqrt(np.diag(gram)) + 1e-100
        aims = np.array([dot(a, change) for a in changes]) / lengths
        floor = max(1e-13, 10 * float(np.finfo(change.dtype).eps))
        weights = np.linalg.lstsq(gram / np.outer(lengths, lengths), aims, rcond=floor)[0] / lengths
        terms = (w * step for w, step in zip(weights.tolist(), results, strict=True))
        return -sum(terms, np.zeros_like(result))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    # Not a BLAS product, whose rounding would depend on the number of threads.
    return float(np.einsum("i,i", a.ravel(), b.ravel()))
