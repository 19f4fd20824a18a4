"""One run of `ModelBased`: when to refit, how much to explore, and what to answer."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from octl.core.errors import ModelError, SolveError
from octl.core.grid import Grid
from octl.core.progress import progress
from octl.core.space import Box
from octl.core.variables import Free
from octl.learn.history import Checkpoint
from octl.learn.interface import Appraisal, anywhere
from octl.learn.model_based.grid_planner import NODES, GridPlanner
from octl.learn.model_based.solution import ModelBasedSolution, Transitions
from octl.learn.model_based.statement import identified
from octl.learn.model_based.world import World
from octl.learn.source import Source, Transition

if TYPE_CHECKING:
    from octl.learn.model_based.method import ModelBased

# The share of the steps over which exploration fades, after which the plans refine themselves.
_EXPLORING = 0.75
# With no discount given, plans look this many episodes ahead.
_EPISODES_AHEAD = 3
_CHECKPOINTS = 1 / 16, 1 / 8, 1 / 4, 1 / 2


class Training:
    def __init__(self, settings: "ModelBased", statement: Any) -> None:
        self.settings, self.rng = settings, np.random.default_rng(settings.rng)
        self.grid = settings.grid if isinstance(settings.grid, Grid) else None
        self.source = Source(
            statement,
            self.rng,
            dt=settings.dt,
            angles=settings.angles,
            grid=self.grid,
            safety=settings.safety,
        )
        self.planner = self._planner()
        self.seen: list[Transition] = []

    def run(self) -> ModelBasedSolution:
        source, steps, regressor = self.source, self.settings.steps, self.settings.regressor
        world = policy = None
        checkpoints, times = [], self._refit_times()
        recorded = {min(times, key=lambda time: abs(time - s * steps)) for s in _CHECKPOINTS}
        # The matrices are small, and the result must not depend on the number of threads.
        with threadpool_limits(1, "blas"), progress("ModelBased", total=steps) as bar:
            for until in times:
                while source.samples < until:
                    self._act(policy)
                    bar.update()
                data = Transitions(*map(np.array, zip(*self.seen, strict=True)))
                world = World(source, data, self._box(data, world), regressor, world, self.rng)
                if until == steps:
                    break
                eagerness = self.settings.exploration * max(0, 1 - until / (_EXPLORING * steps))
                # What is unknown now will not stay so, which makes an explorer impatient.
                patience = min(self.discount, 1 - 1 / max(steps / 8, 30)) if eagerness else None
                policy = self.planner.explore(world, patience or self.discount, eagerness)
                if until in recorded:
                    best, _ = self.planner.exploit(world, self.discount, roughly=True)
                    checkpoints.append(Checkpoint(until, source.outward(best)))
            assert world
            return self._answer(world, checkpoints)

    @property
    def discount(self) -> float:
        """The factor for each step of a plan."""
        source = self.source
        if source.discount and (source.discount < 1 or source.horizon < math.inf):
            return source.discount
        ahead = _EPISODES_AHEAD * max(source.episode or self.settings.steps, 10)
        return self.settings.discount or 1 - 1 / ahead

    def _planner(self) -> Any:
        settings, source = self.settings, self.source
        return GridPlanner(source, settings.grid)

    def _refit_times(self) -> list[int]:
        """Counts of samples: close together at first, when the model changes most."""
        steps, first = (
            self.settings.steps,
            max(20, 5 * (self.source.states.size + self.source.controls.size)),
        )
        times = [first]
        while times[-1] < steps:
            times.append(times[-1] + max(first, min(times[-1] // 2, steps // 7)))
        return [time for time in times if time < steps - max(first / 2, steps / 20)] + [steps]

    def _act(self, policy: Any) -> None:
        source, (lo, hi) = self.source, self.source.box
        x = source.x
        # Samples far outside a declared range would only blur the model within it.
        if x is None or (source.task and (np.maximum(lo - x, x - hi) > (hi - lo) / 8).any()):
            x = source.reset()
            getattr(policy, "reset", lambda: None)()
        if policy is not None:
            u = anywhere(policy, x, source.t)
        elif source.choices is not None:
            u = self.rng.choice(source.choices)
        else:
            u = self.rng.uniform(*source.controls.span)
        self.seen.append(source.step(u))

    def _box(self, data: Transitions, world: World | None) -> Box:
        """The states' range. Where none is declared, it grows in leaps to hold those seen."""
        seen, source = np.vstack([data.x, data.next]), self.source
        lo, hi = seen.min(axis=0), seen.max(axis=0)
        margin = np.where(hi > lo, (hi - lo) / 4, 1)
        grown = source.states.clip(np.array([lo - margin, hi + margin]))
        if world:
            grown = np.where((world.box.lo <= lo) & (hi <= world.box.hi), world.box, grown)
        return Box(*np.where(np.isfinite(source.box), source.box, grown))

    def _answer(self, world: World, checkpoints: list[Checkpoint]) -> ModelBasedSolution:
        source = self.source
        if source.task and isinstance(source.task.horizon, Free) and not world.ended:
            raise SolveError(
                f"In {source.samples:,} steps the learner never reached the target, so it cannot "
                "know where that is. Give it more `steps`, or a `grid` to start episodes from.",
                source.history(checkpoints),
            )
        best, value = self.planner.exploit(world, self.discount)
        policy = source.outward(best)
        return ModelBasedSolution(
            policy,
            value if source.task or value is None else Appraisal(source.interface, value),
            identified(source, world, self.discount, self.settings.regressor, self.rng),
            source.dt,
            world.noise,
            world.data,
            history=source.history([*checkpoints, Checkpoint(source.samples, policy)]),
            samples=source.samples,
        )
