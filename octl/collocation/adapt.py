"""Solve, estimate the error, refine, and solve again."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from octl.collocation.diagnose import explain_failure, explain_stall
from octl.collocation.estimate import Estimate
from octl.collocation.guess import shaken
from octl.collocation.horizon import Tail
from octl.collocation.path import Path
from octl.collocation.refine import refined, split, thinned
from octl.collocation.scaling import next_scales
from octl.collocation.solution import Leg, Optimum
from octl.collocation.transcription import Setup, Transcription
from octl.core.checks import require_memory
from octl.core.errors import SolveError
from octl.core.phases import Phases
from octl.core.progress import progress
from octl.core.variables import Free
from octl.nlp import Outcome

if TYPE_CHECKING:
    from octl.collocation.method import Collocation

_ROUNDS = 40
_MONOTONE = {"mu_strategy": "monotone"}


class Iterate(NamedTuple):
    transcription: Transcription
    outcome: Outcome
    paths: list[Path]


class Search:
    """One run of `method` on `statement`. `informed` says that the guess obeys the dynamics."""

    def __init__(self, method: "Collocation", statement: Phases, informed: bool) -> None:
        self.method, self.statement, self.informed = method, statement, informed
        self.nlp_tol = min(max(method.tol / 100, 1e-12), 1e-7)
        self.rng = np.random.default_rng(0)
        self.iterations = 0

    def run(self, setups: list[Setup]) -> Optimum:
        """The optimum from the guesses and meshes in `setups`, or SolveError."""
        tol, tail = self.method.tol, Tail(setups[-1].problem, self.method.tol)
        inherited = isinstance(setups[0].guess, Path)
        record = math.inf, 0, 0  # The error, nodes and round when the error last halved.
        for count in progress("Collocation", range(1, _ROUNDS + 1), math.inf):
            found = self._solve(setups, first=count == 1)
            used = [phase.setup for phase in found.transcription.phases]
            setups = [
                s._replace(guess=path, mesh=path.mesh, scales=next_scales(s.stage, path, s.scales))
                for s, path in zip(setups, found.paths, strict=True)
            ]
            if any(a.problem is not b.problem for a, b in zip(used, setups, strict=True)):
                continue  # That solve had a stricter limit on its horizon.
            size = max(sum(s.scales.cost for s in setups), 1e-6 * _typical(setups)) or 1.0
            if longer := tail.lengthened(setups[-1], size):
                setups[-1] = longer
                continue
            judged = [
                Estimate(s.problem, s.stage, path, s.scales)
                for s, path in zip(setups, found.paths, strict=True)
                if not s.problem.model.dt
            ]
            error = sum(e.cost.sum() + e.gap.sum() for e in judged) + found.outcome.gap + tail.cost
            spent = max(error / size, sum(e.drift.sum() for e in judged))
            local = max((max(e.state.max(), e.violation.max()) for e in judged), default=0)
            if self.method.verbose:
                nodes = sum(len(s.mesh.nodes) for s in setups)
                print(
                    f"Round {count}: {nodes} nodes, {found.outcome.result.iterations} iterations, "
                    f"cost {found.outcome.result.cost:.10g} ± {error:.1e}, path error {local:.1e}"
                )
            scaled = found.outcome.gap <= tol * size / 2 and all(
                (old.scales.sizes <= 100 * new.scales.sizes).all()
                for old, new in zip(used, setups, strict=True)
            )
            if scaled and (max(spent, local) <= tol or not self.method.refines):
                return self._optimum(setups, judged, error, size, count)
            nodes, worst = sum(len(s.mesh.nodes) for s in setups), max(spent, local)
            if worst < record[0] / 2:
                record = worst, nodes, count
            if count > record[2] + 12 or count > record[2] + 3 and nodes > max(4 * record[1], 1000):
                break
            if self.method.refines:
                estimates = iter(judged)
                for k, setup in enumerate(setups):
                    if not setup.problem.model.dt:
                        mesh, guess = refined(next(estimates), tol, size, spent)
                        # Or a chain of solves, each from the last, would gather breaks for ever.
                        if inherited and count == 1 and len(mesh.nodes) > 200:
                            mesh = thinned(setup.mesh)
                        setups[k] = setup._replace(guess=guess, mesh=mesh)
            if sum(len(s.mesh.nodes) for s in setups) > self.method.max_nodes and judged:
                break
        self._raise(explain_stall(judged, error, size, self.method, count), found)

    def _solve(self, setups: list[Setup], first: bool) -> Iterate:
        failures = []
        for attempt, options in self._attempts(setups, first):
            width = max(s.stage.n + s.stage.m for s in attempt)
            nodes = sum(len(s.mesh.nodes) for s in attempt)
            require_memory(4e3 * width * nodes, f"A mesh of {nodes:,} nodes", "Use fewer steps.")
            cost = sum(s.scales.cost for s in attempt)
            transcription = Transcription(
                self.statement, attempt, max(cost, 1e-4 * _typical(attempt)) or 1.0
            )
            outcome = transcription.assembly.solve(
                warm=isinstance(attempt[0].guess, Path),
                tol=self.nlp_tol,
                verbose=self.method.verbose > 1,
                options=options,
            )
            self.iterations += outcome.result.iterations
            found = Iterate(transcription, outcome, [p.read(outcome) for p in transcription.phases])
            if outcome.result.ok:
                return found
            if self.method.verbose:
                print(f"On {nodes} nodes the optimiser {outcome.result.reason}.")
            failures.append(found)
        # The attempt that came nearest to meeting the constraints shows best what is wrong.
        nearest = min(
            failures, key=lambda f: np.nan_to_num(abs(f.outcome.excess).sum(), nan=np.inf)
        )
        self._raise(explain_failure(nearest.transcription, nearest.outcome, nearest.paths), nearest)

    def _attempts(self, setups: list[Setup], first: bool) -> Iterator[tuple[list[Setup], dict]]:
        """Ways to start IPOPT, from the quickest to the most thorough."""
        if isinstance(setups[0].guess, Path):
            moving = any(s.mesh.movable.any() for s in setups)
            yield setups, {"max_iter": 200} | ({"mu_init": 1e-4} if moving else {})
        elif self.informed:
            yield setups, _MONOTONE | {"mu_init": 1e-3, "bound_push": 1e-3, "max_iter": 300}
        else:
            yield self._varied(setups, 1e-3), {"max_iter": 300}
        yield self._varied(setups, 0.02), _MONOTONE | {"max_iter": 500}
        yield self._varied(setups, 0.1, parts=3, stretch=4 if first else 1), {"max_iter": 500}
        if first:
            yield self._varied(setups, 0.5, stretch=0.2), _MONOTONE

    def _varied(
        self, setups: list[Setup], amount: float, parts: int = 1, stretch: float = 1
    ) -> list[Setup]:
        varied = []
        for setup in setups:
            guess = shaken(setup.guess, setup.scales.sizes, amount, self.rng)
            mesh, horizon = setup.mesh, setup.problem.horizon
            if isinstance(horizon, Free) and stretch != 1:
                duration = float(np.clip(stretch * guess.duration, horizon.lo, horizon.hi))
                guess = guess.replace(duration=duration)
                if stretch > 1:
                    # Or the cost pulls the horizon straight back to where nothing is feasible.
                    longer = Free(min(duration, (horizon.lo + horizon.hi) / 2), horizon.hi)
                    setup = setup._replace(problem=setup.problem.replace(horizon=longer))
            if self.method.refines and not setup.problem.model.dt:
                mesh = split(mesh, parts if len(mesh.nodes) < 500 else 1)
            varied.append(setup._replace(guess=guess, mesh=mesh))
        return varied

    def _optimum(
        self, setups: list[Setup], judged: list[Estimate], error: float, size: float, rounds: int
    ) -> Optimum:
        legs, estimates = [], iter(judged)
        for problem, _, path, mesh, _ in setups:
            errors = np.zeros((len(mesh.degrees), 3))
            if not problem.model.dt:
                e = next(estimates)
                errors = np.column_stack(
                    [e.state, e.violation, (e.cost + e.gap.sum(axis=1)) / size]
                )
            assert isinstance(path, Path)
            legs.append(Leg(problem, path, errors))
        return Optimum(tuple(legs), float(error), self.method.tol, rounds, self.iterations)

    def _raise(self, message: str, found: Iterate) -> NoReturn:
        pairs = zip(found.transcription.phases, found.paths, strict=True)
        last = [
            Leg(phase.setup.problem, path, np.zeros((0, 3))).trajectory for phase, path in pairs
        ]
        raise SolveError(message, last[0] if len(last) == 1 else tuple(last))


def _typical(setups: Sequence[Setup]) -> float:
    return sum(setup.scales.typical for setup in setups)
