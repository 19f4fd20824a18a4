"""What `HJB` returns for a Problem."""

from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from octl.core.errors import ModelError, unknown
from octl.core.grid import Grid
from octl.core.method import Solution
from octl.core.policy import Policy, Value
from octl.core.problem import Problem
from octl.hjb.accuracy import Accuracy, estimate
from octl.plot import fields

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class HJBSolution(Solution):
    """The optimal cost to go and policy, from every state of a grid.

    | | |
    |---|---|
    | `values` | at the nodes and t = 0; inf where the state is infeasible or cannot arrive |
    | `value(x, t=0)`, `policy(x, t=0)` | anywhere in the grid's box, for one state or a batch |
    | `error_map` | the estimated absolute error at each node, and NaN where the value is inf |
    | `edge_dependent` | the nodes whose values the grid's edge affects |
    | `error` | the mean of `error_map` |
    | `interior_error` | its mean over the nodes that are not `edge_dependent` |
    | `order` | the scheme's; 3 if the fifth-order one would not come to rest |
    | `charge`, `control_range` | the cost of leaving the grid, and the controls considered |

    The error is estimated on first use, at less than the cost of the solve. It is None on a grid
    too coarse to be halved twice.
    """

    problem: Problem
    method: Any
    values: np.ndarray = field(repr=False)
    value: Value
    policy: Policy
    order: int
    charge: float
    control_range: np.ndarray

    def __repr__(self) -> str:
        return f"HJBSolution({self.grid!r}, order={self.order}, seconds={self.seconds:.3g})"

    @property
    def grid(self) -> Grid:
        return self.method.grid

    @property
    def error(self) -> float | None:
        return self._mean_error(np.isfinite(self.values))

    @property
    def interior_error(self) -> float | None:
        return self._mean_error(np.isfinite(self.values) & ~self.edge_dependent)

    @property
    def error_map(self) -> np.ndarray | None:
        return self._accuracy.errors

    @property
    def edge_dependent(self) -> np.ndarray:
        return self._accuracy.edge_dependent

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        at: Any = None,
        t: float = 0,
        paths: Any = (),
        **style: Any,
    ) -> "Axes":
        """Draw the value at time t, with infinite ones grey and edge-dependent ones hatched.

        `at` maps states to the values at which to slice; any after the first two default to 0.
        `paths` are trajectories, such as runs from `simulate`, to draw over the map.
        """
        plane = self._plane(at)
        doubtful = plane.take(self.edge_dependent) if t == 0 else None
        values = self.value(plane.nodes, t)
        return fields.field(
            plane, values, "value", ax, paths=_states(paths), doubtful=doubtful, **style
        )

    def plot_policy(
        self,
        ax: "Axes | None" = None,
        *,
        control: str | None = None,
        at: Any = None,
        t: float = 0,
        paths: Any = (),
        **style: Any,
    ) -> "Axes":
        """Draw one `control`, by default the first, as `plot` draws the value."""
        plane, labels = self._plane(at), self.problem.model.controls.labels
        name = control or next(iter(labels), None)
        if name not in labels:
            raise ModelError(unknown(name, "control", labels))
        chosen = self.policy(plane.nodes, t)[..., labels.index(name)]
        chosen[np.isinf(self.value(plane.nodes, t))] = np.nan
        style = {"signed": bool((chosen < 0).any() and (chosen > 0).any())} | style
        return fields.field(plane, chosen, name, ax, paths=_states(paths), **style)

    def plot_error(
        self, ax: "Axes | None" = None, *, at: Any = None, paths: Any = (), **style: Any
    ) -> "Axes":
        """Draw the logarithm of `error_map`, as `plot` draws the value."""
        if self.error_map is None:
            raise ModelError(f"{self.grid!r} is too coarse for an error estimate. Add nodes.")
        plane = self._plane(at)
        floor = 1e-6 * (self.interior_error or self.error or 1)
        digits = np.log10(np.maximum(plane.take(self.error_map), floor))
        style = {"cmap": "magma"} | style if digits.ndim == 2 else style
        return fields.field(plane, digits, "log₁₀ error", ax, paths=_states(paths), **style)

    @cached_property
    def _accuracy(self) -> Accuracy:
        solver, setting, baseline = self.method.prepare(self.problem, self.order)
        setting.controls.lo, setting.controls.hi = self.control_range
        setting = setting._replace(charge=self.charge)
        return estimate(solver, setting, self.values - baseline, self.order)

    def _plane(self, at: Any) -> fields.Plane:
        try:
            return fields.Plane.of(self.grid, at)
        except ValueError as error:
            raise ModelError(f"In `at`: {error}") from None

    def _mean_error(self, counted: np.ndarray) -> float | None:
        errors = self.error_map
        return float(errors[counted].mean()) if errors is not None and counted.any() else None


def _states(paths: Any) -> list[np.ndarray]:
    """From a trajectory, or from several."""
    return [getattr(path, "x", path) for path in ([paths] if hasattr(paths, "x") else paths)]
