"""The one simulator, and the one judge of cost."""

import math
from collections.abc import Mapping
from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np

from octl.core.checks import checked_call, numbers, positive
from octl.core.errors import ModelError, listing
from octl.core.model import Model
from octl.core.problem import Problem
from octl.core.reachability import Reachability
from octl.core.run import Runs
from octl.core.simulation.callables import sampler
from octl.core.simulation.march import March
from octl.core.simulation.stepper import CREDIT, Stepper
from octl.core.simulation.verdict import Verdict
from octl.core.space import Space
from octl.core.timescale import rates, rounded
from octl.core.variables import Free
from octl.native import Formula

# A run with no end in sight is given this many of the model's natural lengths of time.
_PATIENCE = 50


@checked_call
def simulate(
    problem: Problem | Reachability | Model,
    policy: Any = None,
    *,
    initial: Any = None,
    duration: float | None = None,
    dt: float | None = None,
    plant: Any = None,
    tolerance: Any = None,
    disturbance: Any = None,
    measurement_noise: Any = None,
    paths: bool = True,
    rng: Any = None,
) -> Any:
    """Run `policy` in closed loop from t = 0, and judge it by `problem`.

    `policy` is a `Policy`, a solution, any callable of `x`, `t` or both, a constant, or None for
    no control. Controls saturate at their bounds. The integrator is adaptive, to a relative
    1e-8 a step, and turns implicit if the plant is stiff.

    | Argument | |
    |---|---|
    | `initial` | a state, some of its names, or a batch (count, states) |
    | `duration` | replaces the horizon; with a `Free` one, it limits the wait for arrival |
    | `dt` | how long each control is held; 0 for continuous feedback from a `Policy` |
    | `plant` | the `Model` that really moves, or a dict of the parameters in which it differs |
    | `tolerance` | how far a state may miss a condition: a number, one each, or a dict |
    | `disturbance` | as `policy`, for the model's disturbances; by default the value nearest 0 |
    | `measurement_noise` | standard deviations on what the policy sees, given like `tolerance` |
    | `paths` | False keeps only each run's outcome, to save memory |

    `dt` defaults to the policy's `period`, else to a value chosen from the dynamics, which the
    run reports. `tolerance` defaults to the policy's, else to a thousandth of the largest size
    that each state has had. With no `duration`, an infinite horizon runs until the tail is
    negligible. A bare `Model` runs for `duration` at no cost, and a `Reachability` is `ok` if won.

    Returns a `Run`, or `Runs` for a batch. Raises ModelError for a wrong argument.
    """
    if isinstance(problem, Model):
        problem = Problem(problem, horizon=positive("duration", duration))
    if isinstance(problem, Reachability):
        problem = problem.problem
    if not isinstance(problem, Problem):
        hint = " Use octl.mdp.sample or octl.mdp.evaluate." * hasattr(problem, "transitions")
        raise ModelError(f"simulate takes a Problem or a Model first, not {problem!r}.{hint}")
    policy = getattr(policy, "policy", policy) if hasattr(policy, "seconds") else policy
    if dt and hasattr(policy, "held_for"):
        policy = policy.held_for(positive("dt", dt))
    problem = _with_chosen_params(problem, policy)
    varied = isinstance(plant, Mapping)
    plant, states = _plant(problem.model, plant), problem.model.states
    starts = _starts(problem, initial)
    acts = _Input("policy", policy, plant.controls, states)
    pushes = _Input("disturbance", disturbance, plant.disturbances, states)

    planned = getattr(policy, "horizon", None)
    end, length, open_ended = _length(problem, plant, duration, planned)
    default = _default_period(plant, length)
    period = _period(problem, plant, policy, dt, default, acts, pushes, measurement_noise)
    blur = _per_state(states, measurement_noise, "measurement_noise", 0)
    # Parameters are numbers given to the code, so a sweep over them builds one stepper.
    model = problem.model
    form = model if varied and plant.p_layout == model.p_layout else plant
    stepper = _stepper(
        get_ident(), problem, form, acts.formula, pushes.formula, getattr(policy, "domain", None),
        period == 0, bool(blur.any()), planned is not None and end == planned,
    )  # fmt: skip

    settings = np.zeros(stepper.settings.size)
    c = stepper.settings.of(settings)
    tolerance = getattr(policy, "tolerance", None) if tolerance is None else tolerance
    c.tolerance[:] = _per_state(states, tolerance, "tolerance", 1e-7 * stepper.floor)
    c.relative[0], c.blur[:], c.end[0] = 1e-3 * (tolerance is None), blur, end
    c.p[:], c.plant_p[:], c.period[0] = problem.model.p, plant.p, period
    c.tick[0] = plant.dt or problem.model.dt or (default if plant.noise else math.inf)
    c.longest[0], c.useful[0] = length / 100, min(length / 1e5, (period or math.inf) / 20)
    python = sampler(plant, acts.python, pushes.python) if acts.python or pushes.python else None
    rng = np.random.default_rng(rng)

    def judge(batch: np.ndarray) -> Verdict:
        runs = np.zeros((stepper.run.size, len(batch)))
        r = stepper.run.of(runs)
        r.x[:], r.reach[:], r.h[:], r.credit[:] = batch.T, np.abs(batch.T), length / 1e4, CREDIT
        r.u.T[:], r.d.T[:] = acts.constant, pushes.constant
        for source in (policy, disturbance):
            getattr(source, "reset", lambda: None)()
        march = March(stepper, runs, settings.copy(), rng, python, paths or starts.ndim == 1)
        march.run(length / 2 if open_ended and problem.horizon == math.inf else None)
        return Verdict(march, plant, batch, period)

    if starts.ndim == 1:
        return judge(starts[None])[0]
    # A Python policy may have state, so it sees one run at a time.
    size = 1 if python else max(1, 2**13 // max(*stepper.widths, 1))
    verdicts = [judge(starts[i : i + size]) for i in range(0, len(starts), size)]
    final, t, status, accrued, cut_short = (
        np.concatenate([getattr(verdict, name) for verdict in verdicts])
        for name in ("x", "t", "status", "accrued", "cut_short")
    )
    kept = _Joined(verdicts, size) if paths else None
    return Runs(starts, final, t[:, 0], status, accrued, cut_short, period, kept)  # type: ignore[arg-type]


class _Joined:
    def __init__(self, verdicts: list[Verdict], size: int) -> None:
        self.verdicts, self.size = verdicts, size

    def __len__(self) -> int:
        return sum(map(len, self.verdicts))

    def __getitem__(self, i: Any) -> Any:
        if isinstance(chosen := range(len(self))[i], range):
            return [self[k] for k in chosen]
        return self.verdicts[chosen // self.size][chosen % self.size]


class _Input:
    """A policy or a disturbance, as one of: a formula, a Python callable, a constant."""

    def __init__(self, role: str, given: Any, space: Space, states: Space) -> None:
        self.formula, self.python = None, None
        self.constant = space.clip(np.zeros(space.size))
        if isinstance(formula := getattr(given, "formula", None), Formula):
            self.formula = formula
            if (*formula.input_sizes, *formula.output_sizes) != (1, states.size, space.size):
                raise ModelError(
                    f"The {role}, {given!r}, must map {listing(states)} to {listing(space)}."
                )
        elif callable(given):
            self.python = given
        elif given is not None:
            self.constant = numbers(f"The {role}", space.array(given, role), finite=True)


@lru_cache(maxsize=4)
def _stepper(thread: int, *arguments: Any) -> Stepper:
    # Keyed by thread, since a stepper's tables of random numbers are written to.
    return Stepper(*arguments)


def _with_chosen_params(problem: Problem, policy: Any) -> Problem:
    free = [name for name, value in problem.model.params.items() if isinstance(value, Free)]
    chosen = {name: getattr(policy, "params", {}).get(name, Free()) for name in free}
    if unset := [name for name, value in chosen.items() if isinstance(value, Free)]:
        raise ModelError(
            f"{listing(unset)} is Free, and a simulation needs its value. "
            "Simulate problem.replace(params={...})."
        )
    return problem.replace(params=chosen) if free else problem


def _plant(model: Model, plant: Any) -> Model:
    if plant is None:
        return model
    plant = (
        model.replace(params=plant)
        if isinstance(plant, Mapping)
        else getattr(plant, "model", plant)
    )
    if not isinstance(plant, Model):
        raise ModelError(f"`plant` must be a Model or a dict of parameters, not {plant!r}.")
    for ours, theirs in ((model.states, plant.states), (model.controls, plant.controls)):
        if ours.labels != theirs.labels:
            raise ModelError(
                f"The plant's {ours.kind}s are {listing(theirs)}, but the problem's are "
                f"{listing(ours)}. They must be the same, in the same order."
            )
    if plant.dt and model.dt and not math.isclose(plant.dt, model.dt):
        raise ModelError(f"The plant steps by {plant.dt:g}, but the problem by {model.dt:g}.")
    return plant


def _starts(problem: Problem, initial: Any) -> np.ndarray:
    if initial is None:
        return problem.start
    states = problem.model.states
    if isinstance(initial, Mapping):
        fixed = zip(states.labels, *problem.initial_box, strict=True)
        initial = {**{name: lo for name, lo, hi in fixed if lo == hi}, **initial}
    starts = numbers("`initial`", states.array(initial, "initial"), finite=True)
    if starts.ndim > 2 or not starts.size:
        raise ModelError(f"`initial` must be (states,) or (count, states), not {starts.shape}.")
    return starts


def _per_state(states: Space, given: Any, name: str, default: Any) -> np.ndarray:
    values = np.zeros(states.size) + default
    if isinstance(given, Mapping):
        for key, value in given.items():
            values[states.index(key)] = numbers(f"`{name}`", value)
    elif given is not None:
        given = numbers(f"`{name}`", given)
        values[:] = states.array(given, name) if given.ndim else given
    if (values < 0).any():
        raise ModelError(f"`{name}` cannot be negative: {given!r}.")
    return values


def _length(
    problem: Problem, plant: Model, duration: float | None, planned: float | None
) -> tuple[float, float, bool]:
    """When to stop at the latest, a natural length of time, and whether the first is a guess."""
    horizon = problem.horizon
    if duration is not None:
        return (duration := positive("duration", duration)), duration, False
    if not isinstance(horizon, Free) and horizon < math.inf:
        return horizon, horizon, False
    if planned:
        return planned, planned, False
    if isinstance(horizon, Free) and not problem.target and not problem.final:
        raise ModelError(
            "The horizon is Free, but no `target` or `final` says when to stop. Pass `duration`."
        )
    slow, rate, step = rates(plant).slow, problem.discount_rate, plant.dt or problem.model.dt
    length = min(10 / slow if slow else math.inf, 2 / rate if rate else math.inf)
    length = max(10.0 if length == math.inf else length, 20 * (step or 0))
    if isinstance(horizon, Free) and horizon.hi < math.inf:
        return horizon.hi, min(length, horizon.hi), False
    return _PATIENCE * length, length, True


def _default_period(plant: Model, length: float) -> float:
    fast = rates(plant).fast
    return rounded(min(length / 1000, max(0.02 / fast if fast else math.inf, length / 1e5)))


def _period(
    problem: Problem, plant: Model, policy: Any, dt: float | None, default: float,
    acts: _Input, pushes: _Input, blur: Any,
) -> float:  # fmt: skip
    period = getattr(policy, "period", None) if dt is None else positive("dt", dt, zero=True)
    if step := plant.dt or problem.model.dt:
        if period and not math.isclose(period / step, round(period / step)):
            raise ModelError(f"`dt` = {period:g} must be a multiple of the model's step, {step:g}.")
        return period or step
    if acts.python or pushes.python or blur is not None:
        if dt == 0:
            raise ModelError(
                "Continuous feedback, dt=0, needs a traced policy and no measurement noise. "
                "Wrap the function as octl.Policy(model, function), or pass a small `dt`."
            )
        return period or default
    if period is None:
        return default if acts.formula or pushes.formula else 0.0
    return period
