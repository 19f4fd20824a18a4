"""Marching to rest, in a false time that runs as fast as each node allows."""

from typing import NamedTuple

import numpy as np

from octl.core.progress import progress
from octl.hjb.anchor import Anchor
from octl.hjb.level import Level
from octl.hjb.resample import resample

# Changes are relative to the values. The march ends when what is still to come is this small in
# the mean, and, at the median node, this share of what the march has changed so far.
_MEAN, _SHARE = 1e-4, 1e-3
# Beside a kink the weighted schemes never come to rest. A flutter this small counts as rest.
_FLUTTER = 2e-3
# Where nothing moves, a step may be this many times longer than is typical.
_LONGEST = 8
_BLOCKS = 300


class Change(NamedTuple):
    """What one block of steps did, relative to the values."""

    mean: float
    median: float


class March:
    """Blocks of steps, with a leap ahead whenever successive blocks move the same way."""

    def __init__(self, level: Level) -> None:
        self.level, self.steps, self.changes = level, 0, list[Change]()
        equation, rules = level.equation, level.rules
        # With no discount and no end, the equation fixes the values only up to a constant. If no
        # cost is negative the least value is zero; otherwise only true time finds the constant.
        floating = not (level.rate or rules.exact_target or equation.edge or equation.doom)
        self.anchor = Anchor(level) if floating and equation.nonnegative else None
        timed = floating and not self.anchor
        # The update shortens a step that is too long for the control it finds.
        pace = level.motion(share=1 if timed else 1 / 4).pace + level.rate
        pace = np.maximum(pace, (pace.max() if timed else pace.mean() / _LONGEST) or 1)
        steps = (level.setting.cfl / pace).reshape(level.lattice.shape).astype(np.float32)
        level.tempo[...] = resample(steps, level.lattice, level.grid, smooth=False)
        self._block = max(10, max(level.grid.shape) // 4)
        self._sample = slice(None, None, level.grid.size // 5000 | 1)

    def settle(self, *, precise: bool) -> bool:
        """March until the values are at rest, and say whether they came to it."""
        level, values = self.level, self.level.values
        level.impose()
        first, before, earlier = values.flat[self._sample], values.copy(), None
        # Noise spreads as the root of time, so it needs more steps to cross the grid.
        blocks = _BLOCKS * (max(level.grid.shape) // 10 + 1 if level.rules.reflects else 1)
        with progress("HJB") as bar:
            for _ in range(blocks if precise else blocks // 6):
                self._advance()
                bar.update(self._block)
                moved = np.subtract(values, before, out=before)
                relative, travelled = self._measure(moved, first)
                ratio, cosine = _compare(relative, earlier)
                if self._at_rest(travelled, None if earlier is None else cosine, precise):
                    return True
                earlier = relative
                if cosine > 0.995 and ratio > 0.3 and not level.equation.doom:
                    moved *= ratio / max(1 - ratio, 0.02)
                    values += moved
                    level.impose()
                    earlier = None
                before[...] = values
        return False

    def _advance(self) -> None:
        for _ in range(self._block):
            self.level.stepper.step(0, 1)
        self.steps += self._block
        self.level.check()
        if self.anchor:
            self.anchor.drop(self._block)

    def _measure(self, moved: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, float]:
        """Record the change. Returns it node by node, and the median distance from `first`."""
        level, values = self.level, self.level.values
        now, recent = values.flat[self._sample], moved.flat[self._sample]
        counted = (now < level.setting.charge / 2) & (recent != 0)
        scale, median, travelled = level.wall, 0.0, 0.0
        if counted.any() and not level.equation.doom:
            scale = np.abs(now[counted]).mean() or scale
            median, travelled = np.median(np.abs([recent, now - first])[:, counted], axis=1) / scale
        relative = np.abs(values, dtype=np.float32)
        relative += scale
        np.divide(moved, relative, out=relative)
        self.changes.append(Change(float(np.abs(relative).mean()), median))
        return relative, travelled

    def _at_rest(self, travelled: float, cosine: float | None, precise: bool) -> bool:
        rounding = 30 * np.finfo(self.level.values.dtype).eps
        if self.changes[-1].mean <= rounding:
            return True
        if cosine is None:
            return False
        sizes = np.array(self.changes) + 1e-300
        # The sum of a geometric series with the last ratio.
        left = sizes[-1] / np.maximum(1 - sizes[-1] / sizes[-2], 0.02)
        stalled = np.zeros(2, bool)
        if len(sizes) > 8:
            stalled = (sizes[-4:].min(axis=0) > 0.8 * sizes[:-4].min(axis=0)) & (cosine < 0.9)
        slack = 1 if precise else 10
        mean = left[0] <= _MEAN * slack or (stalled[0] and sizes[-4:, 0].max() < _FLUTTER * slack)
        wanted = max(min(_SHARE * travelled, _MEAN) * slack, rounding)
        return bool(mean and (left[1] <= wanted or stalled[1]))


def _compare(now: np.ndarray, earlier: np.ndarray | None) -> tuple[float, float]:
    """The factor that best turns one change into the next, and the cosine between them."""
    if earlier is None:
        return 0, 0
    # Not a BLAS product, whose rounding would depend on the number of threads.
    pairs = (now, earlier), (now, now), (earlier, earlier)
    cross, new, old = (float(np.einsum("i,i", a.ravel(), b.ravel())) for a, b in pairs)
    return (cross / old, cross / np.sqrt(new * old)) if new and old else (0, 0)
