"""Getting IPOPT to converge on one mesh, by one start after another."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from octl.collocation.diagnose import explain_failure
from octl.collocation.explore import idles, rollouts
from octl.collocation.guess import shaken
from octl.collocation.path import Path
from octl.collocation.refine import split
from octl.collocation.solution import Leg
from octl.collocation.transcription import Setup, Transcription
from octl.core.checks import require_memory
from octl.core.errors import SolveError
from octl.core.phases import Phases
from octl.core.variables import Free
from octl.nlp import Outcome, warm_options

if TYPE_CHECKING:
    from octl.collocation.method import Collocation

Attempt = tuple[list[Setup], dict]
_QUICK = {"max_iter": 300}
_STEADY = {"max_iter": 500, "mu_strategy": "monotone"}
# A large barrier would push a good guess into another valley.
_CLOSE = _STEADY | {"mu_init": 1e-3, "bound_push": 1e-3}


class Iterate(NamedTuple):
    setups: list[Setup]
    transcription: Transcription
    outcome: Outcome
    paths: list[Path]

    def fail(self, message: str) -> NoReturn:
        pairs = zip(self.setups, self.paths, strict=True)
        last = [Leg(setup.problem, path, np.zeros((0, 3))).trajectory for setup, path in pairs]
        raise SolveError(message, last[0] if len(last) == 1 else tuple(last))


class Attempts:
    """Solves the programs of `statement`, and counts IPOPT's `iterations`."""

    def __init__(self, method: "Collocation", statement: Phases) -> None:
        self.method, self.statement, self.iterations = method, statement, 0
        self._rng, self._error = np.random.default_rng(0), np.inf
        self._sharp: dict = {}

    def first(self, setups: list[Setup], informed: bool) -> Iterate:
        """From the guess, which is `informed` if the system can follow it. Raises SolveError."""
        found = self._any(self._cold(setups, informed))
        if self.method.guess is None and len(setups) == 1 and idles(setups[0], found.paths[0]):
            for attempt in self._explored(setups):
                other = self._try(*attempt)
                cost, least = other.outcome.result.cost, found.outcome.result.cost
                found = (
                    other if other.outcome.result.ok and cost < least - 1e-3 * abs(least) else found
                )
        return found

    def next(self, setups: list[Setup], error: float) -> Iterate:
        """From the solution on an earlier mesh, of relative `error`. Raises SolveError."""
        # In a narrow interval the barrier outweighs the cost, and refining only adds to that.
        if self._error / 5 < error < 1e3 * self.method.tol:
            self._sharp = {"compl_inf_tol": 1e-13}
        self._error = error
        return self._any(self._warm(setups, error))

    def _cold(self, setups: list[Setup], informed: bool) -> Iterator[Attempt]:
        if isinstance(setups[0].guess, Path):
            yield next(self._warm(setups, 1e-3))
        yield (
            (self._varied(setups, 0), _CLOSE) if informed else (self._varied(setups, 1e-3), _QUICK)
        )
        yield self._varied(setups, 0.02, stretch=4), _STEADY
        yield from self._explored(setups)
        yield self._varied(setups, 0.1, parts=3), _QUICK
        yield self._varied(setups, 0.5, stretch=0.2), _STEADY | {"max_iter": 1000}

    def _warm(self, setups: list[Setup], error: float) -> Iterator[Attempt]:
        # The further there is to go, the wider the berth that the limits need at first.
        moving = any(setup.mesh.movable.any() for setup in setups)
        barrier = 1e-3 if error > 1e-2 else 1e-4 if moving else 1e-6
        yield setups, {"max_iter": 200} | warm_options(barrier) | self._sharp
        yield self._varied(setups, 1e-3), _CLOSE
        yield self._varied(setups, 0.03), _QUICK
        yield self._varied(setups, 0.1, parts=2), _STEADY

    def _explored(self, setups: list[Setup]) -> Iterator[Attempt]:
        if len(setups) == 1:
            setup = self._varied(setups, 0)[0]
            duration, horizon = setup.guess.duration, setup.problem.horizon
            duration = min(6 * duration, horizon.hi) if isinstance(horizon, Free) else duration
            for guess in rollouts(setup, duration, self._rng):
                yield [setup._replace(guess=guess)], _QUICK

    def _varied(
        self, setups: list[Setup], amount: float, parts: int = 1, stretch: float = 1
    ) -> list[Setup]:
        varied = []
        for setup in setups:
            guess = shaken(setup.guess, setup.scales.sizes, amount, self._rng)
            problem, mesh, horizon = setup.problem, setup.mesh, setup.problem.horizon
            if isinstance(horizon, Free) and stretch != 1:
                duration = float(np.clip(stretch * guess.duration, horizon.lo, horizon.hi))
                guess = guess.replace(duration=duration)
                if stretch > 1:
                    # Or the cost pulls the horizon straight back to where nothing is feasible.
                    least = min(duration, (horizon.lo + horizon.hi) / 2)
                    problem = problem.replace(horizon=Free(least, horizon.hi))
            if self.method.refines and not problem.model.dt:
                mesh = split(mesh, parts if len(mesh.nodes) < 500 else 1)
            varied.append(setup._replace(problem=problem, guess=guess, mesh=mesh))
        return varied

    def _any(self, attempts: Iterator[Attempt]) -> Iterate:
        failures = []
        for attempt in attempts:
            if (found := self._try(*attempt)).outcome.result.ok:
                return found
            failures.append(found)
        # The attempt that came nearest to meeting the constraints shows best what is wrong.
        last = min(failures, key=lambda f: np.nan_to_num(abs(f.outcome.excess).sum(), nan=np.inf))
        last.fail(explain_failure(last.transcription, last.outcome, last.paths))

    def _try(self, setups: list[Setup], options: dict) -> Iterate:
        width, nodes = max(s.stage.n + s.stage.m for s in setups), count_nodes(setups)
        require_memory(4e3 * width * nodes, f"A mesh of {nodes:,} nodes", "Use a coarser one.")
        transcription = Transcription(self.statement, setups, cost_size(setups, 1e-4))
        outcome = transcription.assembly.solve(
            warm=isinstance(setups[0].guess, Path),
            tol=min(max(self.method.tol / 100, 1e-12), 1e-7),
            verbose=self.method.verbose > 1,
            # Or IPOPT may chase a cost that falls without limit where the dynamics are broken.
            options=options | {"theta_max_fact": 10},
        )
        self.iterations += outcome.result.iterations
        if self.method.verbose and not outcome.result.ok:
            print(f"On {nodes} nodes the optimiser {outcome.result.reason}.")
        paths = [phase.read(outcome) for phase in transcription.phases]
        return Iterate(setups, transcription, outcome, paths)


def count_nodes(setups: Sequence[Setup]) -> int:
    return sum(len(setup.mesh.nodes) for setup in setups)


def cost_size(setups: Sequence[Setup], floor: float) -> float:
    """The cost's size; near zero, the fraction `floor` of its typical change."""
    cost, typical = np.sum([(s.scales.cost, s.scales.typical) for s in setups], axis=0)
    return float(max(cost, floor * typical)) or 1.0
