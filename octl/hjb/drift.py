"""The slowest error of a discounted march: a constant, which dies only at the discount rate."""

import numpy as np

from octl.hjb.level import Level

# An offset below this share of the values does not matter.
_NEGLIGIBLE = 3e-4
# The drift is steady if it varies by less than this share over so many blocks.
_STEADY, _BLOCKS = 0.3, 3


class Drift:
    """Follows the median change, which flutter beside a kink can neither hide nor fake.

    Values that are all too low by e rise by ρe in a unit of time, which gives e.
    """

    def __init__(self, level: Level) -> None:
        self.level, self._gain, self._last = level, 0.8, 0.0
        self._offsets: list[float] = []
        self._sample = slice(None, None, level.grid.size // 5000 | 1)

    def watch(self, moved: np.ndarray, steps: float) -> bool:
        """Record the change over `steps`, and say whether the values may still have far to go."""
        level, values = self.level, self.level.values.flat[self._sample]
        counted = values < level.setting.charge / 2
        share = level.rate * steps * float(level.tempo.flat[self._sample][values.argmin()])
        if share > 0.2 or not counted.any():
            self._offsets = []
            return False
        offset = float(np.median(moved.flat[self._sample][counted])) / share
        if abs(offset) < _NEGLIGIBLE * np.abs(values[counted]).mean():
            offset = 0.0
        self._offsets = [*self._offsets[1 - _BLOCKS :], offset]
        return min(self._offsets) * max(self._offsets) > 0

    def remove(self) -> bool:
        """If the drift is steady, shift the values to about where it would end."""
        level, offsets = self.level, self._offsets
        if len(offsets) < _BLOCKS or np.ptp(offsets) >= _STEADY * abs(offsets[-1]):
            return False
        # The clock that counts is where paths come to rest, which may be faster than was thought.
        self._gain *= 0.6 if offsets[-1] * self._last < 0 else 1
        self._last, self._offsets = offsets[-1], []
        level.values += self._gain * self._last
        level.impose()
        return True
