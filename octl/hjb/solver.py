"""From a problem and a grid to arrays of values."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from octl.core.errors import SolveError
from octl.core.grid import Grid
from octl.hjb.equation import Equation
from octl.hjb.evolving import evolve
from octl.hjb.level import Level, Patch, Setting
from octl.hjb.march import March
from octl.hjb.stationary import UnsettledError, climb
from octl.hjb.zoom import zoom

_ATTEMPTS = 5


class Answer(NamedTuple):
    """`values` are at t = 0, and finite: a state that has no value holds a charge, and is `lost`.

    `layers` are extended values, (times, *shape), and `doom` is of the same form and above a
    half where states are lost. `level` has given up its arrays.
    """

    level: Level
    values: np.ndarray
    lost: np.ndarray
    layers: np.ndarray
    doom: np.ndarray | None
    patches: list[Patch]


class Solver:
    """Solves one equation on any grid. Slices in time take about `memory` bytes."""

    def __init__(self, equation: Equation, memory: float) -> None:
        self.equation, self.rules, self.memory = equation, equation.rules, memory
        self.stationary = self.rules.probe.horizon == math.inf

    def solve(self, grid: Grid, setting: Setting) -> Answer:
        """Raises SolveError if the values do not settle."""
        rules = self.rules
        walled = rules.compulsory or rules.feasible or rules.controls.varying
        for _ in range(_ATTEMPTS):
            patches, memory = zoom(self.equation, grid, setting), self.memory / (1 + bool(walled))
            level, layers = self.values(grid, setting, patches, memory=memory, strict=True)
            values = level.release()
            layers = level.extended(values)[None] if layers is None else layers
            lost, doom = values > 0.9 * level.wall, None
            if walled:
                fate, doom = self._doom(grid, setting, lost if rules.compulsory else None)
                # Some state that can arrive would rather pay the charge, so that is too low.
                if rules.compulsory and (values[fate < 0.01] > 0.6 * level.wall).any():
                    setting = setting._replace(charge=4 * setting.charge)
                    continue
                lost |= fate > 0.5
            return Answer(level, values, lost, layers, doom, patches)
        raise SolveError(
            "The cost of arriving kept growing, so it may be infinite. Refine the grid, widen the "
            "target, or make arrival optional with horizon=np.inf and a `discount_rate`.",
            values,
        )

    def values(
        self,
        grid: Grid,
        setting: Setting,
        patches: Sequence[Patch] = (),
        *,
        memory: float = 0,
        strict: bool = False,
    ) -> tuple[Level, np.ndarray | None]:
        """The level at t = 0, and its slices if the horizon is finite. See `climb`."""
        if not self.stationary:
            level = Level(self.equation, grid, setting)
            return level, evolve(level, memory)
        try:
            return climb(self.equation, grid, setting, patches, strict=strict), None
        except UnsettledError:
            if self.equation.sturdy is self.equation:
                raise
        return climb(self.equation.sturdy, grid, setting, patches), None

    @cached_property
    def _doomed(self) -> Equation:
        return Equation(self.rules, 3, self.equation.edge, doom=True)

    def _doom(
        self, grid: Grid, setting: Setting, start: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """1 where a constraint must break or the target be missed, at t = 0 and as slices."""
        controls = setting.controls.widened(
            setting.controls.open, 1 if self.rules.compulsory else 30
        )
        level = Level(self._doomed, grid, setting._replace(controls=controls, dtype=np.float32))
        if not self.stationary:
            level.setting = setting
            layers = evolve(level, self.memory / 2)
            return level.release(), layers
        level.values[...] = 0 if start is None else start
        March(level).settle(precise=False)
        return level.values, level.extended(level.values)[None]
