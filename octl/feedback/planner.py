"""iLQR, built once for a problem and then run from any start."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from octl.core.checks import numbers, require_memory
from octl.core.model import Model
from octl.core.problem import Problem
from octl.core.runge_kutta import EULER, RK4
from octl.feedback.conditions import final_limits
from octl.feedback.descent import LEAST, MOST, MULTIPLIER, PENALTY, Descent
from octl.feedback.expansion import Expansion
from octl.feedback.guess import excitation, read_guess
from octl.feedback.passes import SLOPE, Stepping
from octl.feedback.plan import Plan

_MOST_SUBSTEPS = 1024
# A further start gets this many iterations to beat the best so far.
_TRIAL_ITERATIONS = 100
# Relative to how far each state travels: the integration error summed over a plan's steps, and
# how far the motion between two checks of a constraint may break it.
ACCURACY, _OVERSHOOT = 1e-4, 2e-4


class Planner:
    """Solves a fixed-horizon problem again and again, compiling nothing after it is made.

    `substeps` of None takes as many RK4 steps within each `dt` as `accuracy` needs. With
    `between`, constraints are kept between the steps too. `soft` is the price of a unit of
    violation at one step, of any constraint that involves a state.
    """

    def __init__(
        self,
        problem: Problem,
        dt: float,
        *,
        tol: float = 1e-6,
        iterations: int = 2000,
        starts: int = 1,
        substeps: int | None = None,
        accuracy: float = ACCURACY,
        between: bool = True,
        soft: float | None = None,
    ) -> None:
        self.problem, self.dt, self.tol, self.iterations = problem, dt, tol, iterations
        self.continuous = problem.model.dt is None
        self.substeps = substeps if self.continuous else 1
        self.accuracy, self.between, self.starts = accuracy, between, starts
        self.expansion = e = Expansion.of(problem)
        self.rows = e.path + e.end
        self._limits = np.zeros((len(self.rows), 4))
        for limits, row in zip(self._limits, self.rows, strict=True):
            most = soft if soft and row.on_state else math.inf
            limits[LEAST], limits[MOST] = -most if row.equality else 0, most
        self._given = np.flatnonzero([not row.on_control for row in e.path])
        own = len(problem.boundary.labels) if problem.boundary else 0
        self._final = slice(len(e.path) + e.carried, len(self.rows) - own)
        scheme = RK4 if self.continuous else EULER
        self._scheme = np.array([sum(row) for row in scheme.a], float), np.array(scheme.b, float)

    def plan(
        self,
        start: Any = None,
        guess: Any = None,
        *,
        t: float = 0.0,
        steps: int | None = None,
        params: Mapping[str, Any] | None = None,
        final: bool = True,
    ) -> Plan:
        """The best plan found from `start` at time `t`. It does not raise: see its `failure`.

        `guess` is anything that `ILQR` takes, or an earlier `Plan`, which is moved on to `t`.
        `params` changes some parameters for this plan, and `final=False` waives `final`.
        """
        problem, model = self.problem, self.problem.model
        model = model.replace(params=params) if params else model
        start = problem.start if start is None else model.states.array(start, "start")
        start = numbers("The state", start, finite=True).copy()
        steps = steps or round(problem.horizon / self.dt)  # type: ignore[operator]
        n, m = model.states.size, model.controls.size
        require_memory(8 * steps * n * (m + 8), f"A plan of {steps:,} steps", "Use a larger `dt`.")
        times = t + self.dt * np.arange(steps + 1)
        if isinstance(guess, Plan):
            return self._finished(
                self._warm(model, start, times, guess, final), model, times, final
            )
        best = self._finished(self._cold(model, start, times, guess, final), model, times, final)
        for k in range(1, 1 if guess is not None or self.expansion.convex else self.starts):
            rival = self._cold(model, start, times, None, final, k)
            if not best.failure and math.isfinite(rival.merit):
                rival.solve(1e3 * self.tol, min(self.iterations, _TRIAL_ITERATIONS), False)
                if not rival.merit < best.cost - 1e-3 * abs(best.cost):
                    continue
            plan = self._finished(rival, model, times, final)
            if not plan.failure and (best.failure or plan.cost < best.cost):
                best = plan
        return best

    def _finished(self, descent: Descent, model: Model, times: np.ndarray, final: bool) -> Plan:
        failure = "the model or the cost is not finite along the guess"
        first = descent.stepping.substeps
        while math.isfinite(descent.merit):
            failure = descent.solve(self.tol, self.iterations, self.expansion.convex)
            finer = None if self.substeps else self._finer(descent, bool(failure))
            if finer is None or (failure and finer[0] > 8 * first):
                break
            if finer[0] > _MOST_SUBSTEPS or len(descent.history) >= self.iterations:
                failure = failure or f"steps of dt = {self.dt:g} cannot be integrated accurately"
                break
            descent = self._refined(descent, *finer, final)
        if failure and descent.history:
            failure += self._worst(descent)
        descent.finish()
        found = descent.x, descent.u, descent.gains, descent.cost, np.array(descent.history)
        kept = descent.path, descent.terms, descent.stepping.reach
        return Plan(model, times, *found, failure, *kept)

    def _cold(
        self,
        model: Model,
        start: np.ndarray,
        times: np.ndarray,
        guess: Any,
        final: bool,
        k: int = 0,
    ) -> Descent:
        """A beginning from `guess`, or without one the k-th of a varied series."""
        controls, n, steps = model.controls, len(start), len(times) - 1
        stepping = self._stepping(model, start, times[0], None)
        rest, w = controls.clip(np.zeros(controls.size)), n + controls.size
        at = [*start, *rest, times[0], *stepping.shared]
        local = np.nan_to_num(self.expansion.formulas[SLOPE].point(at), posinf=0, neginf=0)
        local = local.reshape(-1, w)
        drift, slope = local[w + 2, :n] - (not self.continuous) * start, local[w + 3 :]
        if drift.any():  # A quadrotor should begin by hovering.
            rest = controls.clip(rest - np.linalg.lstsq(slope[:, n:], drift, 1e-6)[0])
        lo, hi = controls.span
        reach = np.where(np.isfinite(hi - lo), (hi - lo) / 2, np.abs(rest))
        reach[reach == 0] = 1
        # On a bound, a control may have no effect, or no derivative.
        margin = np.minimum(0.05 * reach, (controls.hi - controls.lo) / 2)
        rest = np.clip(rest, controls.lo + margin, controls.hi - margin)
        x, u, track = read_guess(self.problem, guess, times, start, rest)
        if guess is not None:
            stepping = self._stepping(model, start, times[0], x[-1])
        modes = np.linalg.eigvals(slope[:, :n]) if k or not self.substeps else np.zeros(1)
        fastest = min(math.ceil(np.abs(modes).max() * self.dt / 2), _MOST_SUBSTEPS)
        substeps = self.substeps or max(fastest, 1)
        stepping = stepping._replace(reach=reach, substeps=substeps)
        descent = Descent(stepping, *self._terms(steps, 1, final), start, x, u)
        if self.rows:
            # A constraint missed by its usual size should cost more than the whole plan.
            size = descent.roll(0.0, restart=True)[2]
            effort = np.abs(local.diagonal()[n:]) @ stepping.reach**2
            size += 0.1 * effort * (times[-1] - times[0] if self.continuous else steps)
            usual = np.nan_to_num(descent.largest(descent.trial[2]))
            usual = np.clip(usual, np.abs(x).max() or min(usual.max(), 1) or 1, 1e9)
            penalties = 10 * (size if 0 < size < math.inf else 1.0) / usual**2
            penalties[: len(self.expansion.path)] /= steps
            descent.terms[:, PENALTY] = penalties[descent.kinds]
        descent.settle(track)
        while not self.substeps and math.isinf(descent.merit) and substeps < 64:
            substeps *= 4
            descent = self._refined(descent, substeps, 1, final)
        if not self.expansion.convex and math.isfinite(descent.merit):
            turns = np.abs(np.imag(modes) * self.dt if self.continuous else np.angle(modes))
            descent.shake(*excitation(k, u.shape, turns))
        return descent

    def _warm(
        self, model: Model, start: np.ndarray, times: np.ndarray, old: Plan, final: bool
    ) -> Descent:
        steps, count, rows = len(times) - 1, len(old.u), len(self.expansion.path)
        later = np.arange(steps + 1) + max(round((times[0] - old.t[0]) / self.dt), 0)
        held = np.minimum(later[:-1], count - 1)
        x, u = old.x[np.minimum(later, count)], old.u[held]
        stepping = self._stepping(model, start, times[0], x[-1])
        stepping = stepping._replace(reach=old.reach, substeps=self.substeps or old.substeps)
        descent = Descent(stepping, *self._terms(steps, 1, final), start, x, u)
        if self.rows:
            ends = len(self.expansion.end)
            path = old.terms[: len(old.terms) - ends].reshape(count, -1 if rows else 0, rows, 4)
            kept = old.terms[len(old.terms) - ends :, :2]
            if rows:
                moved = path[held, 0, :, :2]
                moved[..., MULTIPLIER] = path[held, :, :, MULTIPLIER].sum(axis=1)
                kept = np.vstack([moved.reshape(-1, 2), kept])
            descent.resume(kept[:, MULTIPLIER], kept[:, PENALTY])
        descent.gains[:] = old.gains[held]
        descent.accept(descent.roll(0.0))
        if math.isfinite(descent.merit):
            return descent
        return self._cold(model, start, times, None, final)

    def _stepping(self, model: Model, start: np.ndarray, t: float, end: Any) -> Stepping:
        """For one step of RK4. Final angles are taken on the turn nearest `end`, if given."""
        periodic, controls, e = model.states.periodic, model.controls, self.expansion
        final = final_limits(self.problem, end)
        shared = np.concatenate([[t, self.problem.discount_rate], model.p, start, final])
        limits = controls.lo.copy(), controls.hi.copy(), np.ones(controls.size), periodic
        timing = float(t), self.dt, self.continuous, 1, 1, len(e.path)
        return Stepping(e.code, shared, *self._scheme, *limits, *timing)

    def _terms(self, steps: int, checks: int, final: bool) -> tuple[np.ndarray, np.ndarray]:
        """Fresh terms for each constraint at each check and at the end, and the row of each."""
        rows, limits = len(self.expansion.path), self._limits.copy()
        limits[:, PENALTY] = 1
        if not final:
            limits[self._final, LEAST:] = 0
        along = np.arange(steps * checks * rows) % max(rows, 1)
        kinds = np.concatenate([along, np.arange(rows, len(self.rows))])
        terms = limits[kinds]
        terms[self._given, LEAST:] = 0  # Nothing can be done about the start.
        return terms, kinds

    def _probe(self, descent: Descent, substeps: int, checks: int, final: bool) -> Descent:
        """The same plan and gains, not yet rolled out, with other substeps and checks."""
        stepping = descent.stepping._replace(substeps=substeps, checks=checks)
        terms = self._terms(len(descent.u), checks, final)
        other = Descent(stepping, *terms, descent.start, descent.x, descent.u)
        other.history, other.gains = descent.history, descent.gains.copy()
        return other

    def _refined(self, descent: Descent, substeps: int, checks: int, final: bool) -> Descent:
        other = self._probe(descent, substeps, checks, final)
        if self.rows:
            penalties, before = np.ones(len(self.rows)), descent.stepping.checks
            penalties[descent.kinds] = descent.terms[:, PENALTY]
            rows, ends = len(self.expansion.path), len(self.expansion.end)
            path, end = np.split(descent.terms[:, MULTIPLIER], [len(descent.terms) - ends])
            spread = np.zeros((len(descent.u), checks, rows))
            spread[:, :: checks // before] = path.reshape(len(descent.u), before, rows)
            other.resume(np.concatenate([spread.ravel(), end]), penalties[other.kinds])
        other.accept(other.roll(0.0))
        return other

    def _finer(self, descent: Descent, failed: bool) -> tuple[int, int] | None:
        """More (substeps, checks) if integrating twice as finely changes the plan, else None."""
        substeps, checks = descent.stepping.substeps, descent.stepping.checks
        probe = self._probe(descent, 2 * substeps, 1, True)
        cost, x = probe.roll(0.0, restart=True)[1], descent.x
        travel = np.ptp(x, axis=0)
        travel += 1e-4 * travel.max() + 1e-8 * np.abs(x).max() + 1e-300
        error = max(
            (np.abs(probe.trial[0] - x).sum(axis=0) / travel).max(),
            abs(cost - descent.cost) / (descent.size + descent.rounding * 1e8 + 1e-300),
        )
        if not error <= (100 if failed else 1) * self.accuracy:
            substeps *= 4 if error > 16 * self.accuracy else 2
            return substeps, substeps if checks > 1 else 1
        if failed or not self.between or not self.expansion.path:
            return None
        fine = math.lcm(substeps, 8 * checks)
        probe = self._probe(descent, fine, fine, True)
        probe.roll(0.0, restart=True)
        rows = len(self.expansion.path)
        excess = probe.trial[2][: len(descent.u) * fine * rows].reshape(-1, rows)
        # An equality cannot hold all through a step, and a soft constraint need not.
        hard = (self._limits[:rows, LEAST] == 0) & np.isinf(self._limits[:rows, MOST])
        allowed = self._slack(probe, excess.argmax(axis=0), _OVERSHOOT * np.abs(x).max(axis=0))
        if (excess <= allowed)[1:, hard].all():
            return None
        substeps *= 2 if checks == substeps else 1
        return substeps, substeps

    def _slack(self, probe: Descent, at: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """How much each path constraint changes, at its check in `at`, if states `shift`."""
        s = probe.stepping
        z = np.hstack([probe.path[at], probe.u[at // s.checks]])
        slopes = self.expansion.normals.map(len(at))(z.T, s.t + at * s.dt / s.checks, s.shared)
        own = np.einsum("iij->ij", slopes.full().reshape(len(at), len(at), -1))
        return np.abs(np.nan_to_num(own)) @ shift + 2 * self.tol

    def _worst(self, descent: Descent) -> str:
        residuals = descent.residuals()[1]
        if not residuals.size or not residuals[i := int(residuals.argmax())] > self.tol:
            return ""
        s = descent.stepping
        check = min(i // s.rows if s.rows else math.inf, len(descent.u) * s.checks)
        label, time = self.rows[descent.kinds[i]].label, s.t + check * s.dt / s.checks
        return f": `{label}` is off by {residuals[i]:.3g} at t = {time:.4g}"
