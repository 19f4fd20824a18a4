"""All that a learner believes of the system, fitted to the transitions that it has seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octl.core.space import Box
from octl.learn.model_based.encoding import Encoding
from octl.learn.model_based.region import Region, distances
from octl.learn.model_based.regressors import Fit, Regressor, spread
from octl.learn.model_based.solution import Transitions
from octl.learn.source import Source

# A state within this share of its range from a bound has run into it.
_TOUCHING = 0.005


class World:
    """Fits of each state's change and of the cost over one step, and of how episodes end.

    `ended` and `forbidden` are the `Region`s where episodes were seen to end, by right or by a
    violation, or None. `payoff` fits the cost of ending by right, and `charge` is that of a
    violation. `box` is the range of the states, to which inputs are scaled.
    """

    def __init__(
        self,
        source: Source,
        data: Transitions,
        box: Box,
        regressor: Regressor,
        previous: "World | None",
        rng: np.random.Generator,
    ) -> None:
        states, controls = source.states, source.controls
        self.data, self.box = data, box
        self.encoding = Encoding.of(
            np.r_[box.lo, controls.span.lo],
            np.r_[box.hi, controls.span.hi],
            np.r_[states.periodic, controls.periodic],
        )
        e = self.encoding(data.x, data.u)
        self.going = _unless_too_few(~data.terminated)
        self.smooth = self.going.copy()
        # A stop at a bound is no smooth function of the state, and would spoil the fit elsewhere.
        gaps = np.minimum(data.next - states.lo, states.hi - data.next) / (box.hi - box.lo)
        for gap in gaps.T:
            self.smooth &= _unless_too_few(gap > _TOUCHING)
        self.smooth = _unless_too_few(self.smooth)

        changes = np.where(self.smooth[:, None], states.difference(data.next, data.x), np.nan)
        before: Sequence[Any] = previous.fits if previous else [None] * (states.size + 1)
        self.changes = [
            regressor.fit(e, y, old, rng) for y, old in zip(changes.T, before, strict=False)
        ]
        misses = changes - np.column_stack([fit(e) for fit in self.changes])
        self.noise = np.sqrt(np.nanmean(misses**2, axis=0))
        costs = np.where(self.going, -data.reward, np.nan)
        self.cost = regressor.for_costs().fit(e, costs, before[-1], rng)
        self.least_cost, self.cost_scale = float(np.nanmin(costs)), spread(costs)

        self._visited = self.encoding(data.next)
        extra = (-data.reward - self.cost(e)) / (source.discount or 1)
        self._learn_ends(source, extra, regressor.for_costs(), rng)

    @property
    def fits(self) -> list[Fit]:
        """Each state's change, then the cost."""
        return [*self.changes, self.cost]

    def information(self, e: np.ndarray) -> np.ndarray:
        """What one more sample at each input would teach, in nats, summed over the fits."""
        return sum(np.log1p(fit.doubt(e)) for fit in self.fits) / 2

    def remoteness(self, e: np.ndarray) -> np.ndarray:
        """How far each encoded state is from those seen, and so how unsure its ending is."""
        return distances(e, self._visited)

    def _learn_ends(
        self, source: Source, extra: np.ndarray, regressor: Regressor, rng: np.random.Generator
    ) -> None:
        """`extra` is what each step cost beyond the running cost."""
        data, after = self.data, self._visited
        paid, failed = data.terminated & ~data.violated, data.terminated & data.violated
        early = paid & (data.t + 1.5 * source.dt < source.horizon)
        alive = np.vstack([self.encoding(data.x[data.t == 0]), after[~data.terminated]])
        self.payoff = regressor.fit(after[paid], extra[paid], None, rng) if paid.any() else None
        self.ended: Region | None = None
        self.forbidden: Region | None = None
        self.charge = 0.0
        if early.any():
            going_on = self.cost.offset * (source.episode or source.samples)
            others = np.vstack([alive, after[failed]])
            self.ended = Region(after[early], others, welcome=extra[early].mean() < going_on)
        if failed.any():
            self.forbidden = Region(after[failed], np.vstack([alive, after[paid]]), welcome=False)
            self.charge = float(extra[failed].mean())


def _unless_too_few(kept: np.ndarray) -> np.ndarray:
    return kept if kept.mean() > 0.3 else np.ones_like(kept)
