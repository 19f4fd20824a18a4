"""What `Bridge` returns."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from octl.bridge.accuracy import Accuracy, estimate
from octl.core.checks import one_of
from octl.core.errors import SolveError
from octl.core.grid import Grid
from octl.core.method import Solution
from octl.core.policy import Policy, Value
from octl.core.problem import Problem

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from octl.bridge.method import Bridge


class BridgeSolution(Solution):
    """An MDP method's answer in the problem's own terms.

    `values` is the cost to go from each node at t = 0, and `value(x, t)` interpolates it. Both are
    infinite where a constraint cannot be kept or a compulsory target cannot be reached.
    `controls` (*shape, controls) has each node's choice among `actions` (count, controls), which
    is None if they were adapted to each node. The MDP's step is `dt`, and leaving the grid costs
    `charge`. A planner has `iterations`; a learner has `samples` and `history`, whose checkpoints'
    policies take states.
    """

    problem: Problem
    method: "Bridge"
    dt: float
    charge: float
    actions: np.ndarray | None
    values: np.ndarray
    controls: np.ndarray
    value: Value
    policy: Policy
    iterations: int | None = None
    samples: int | None = None
    history: Any = None

    @property
    def grid(self) -> Grid:
        return self.method.grid

    @property
    def error(self) -> float | None:
        """An estimate of the absolute error of the values against the continuous problem.

        It is the mean over the nodes, or the error at the problem's start if that is larger. It is
        found on first use, from coarser and wider grids and a run of the policy. The mean leaves
        out infinite values, and `edge_dependent` nodes in the outer half of the box. None if the
        grid is too coarse to tell.
        """
        return self._accuracy.overall if self._accuracy else None

    @property
    def errors(self) -> np.ndarray | None:
        """The estimated error at each node, the edge's part included; NaN at infinite values."""
        return self._accuracy.errors if self._accuracy else None

    @property
    def edge_dependent(self) -> np.ndarray | None:
        """The nodes whose values a wider grid would change noticeably."""
        return self._accuracy.edge_dependent if self._accuracy else None

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        what: str = "value",
        at: Mapping[str, float] | None = None,
        t: float = 0.0,
        paths: Iterable[Any] = (),
    ) -> "Axes":
        """Draw the "value", the "error", the "policy" or a control by name, with runs over it.

        Above two dimensions, `at` fixes some states. `edge_dependent` nodes are hatched.
        """
        from octl.plot.fields import Plane, field

        plane, controls = Plane.of(self.grid, at=at), self.problem.model.controls.labels
        one_of("quantity", what, ("value", "error", "policy", *controls))
        label, doubtful = what, None
        if what == "value":
            label, values = "cost to go", self.value(plane.nodes, t)
        elif what != "error":
            j = controls.index(what) if what in controls else 0
            label, values = controls[j], self.policy(plane.nodes, t)[..., j]
        elif self.errors is None:
            raise SolveError("The grid is too coarse for its error to be estimated.")
        else:
            values = plane.take(self.errors)
        signed = what not in ("value", "error")
        if not signed and self.edge_dependent is not None:
            doubtful = plane.take(self.edge_dependent)
        drawn = [getattr(path, "x", path) for path in paths]
        return field(plane, values, label, ax, paths=drawn, doubtful=doubtful, signed=signed)

    def __repr__(self) -> str:
        count = "adapted" if self.actions is None else len(self.actions)
        work = (
            f"{self.samples:,} samples" if self.samples else f"{self.iterations or 0:,} iterations"
        )
        return (
            f"BridgeSolution({'×'.join(map(str, self.grid.shape))} nodes, {count} "
            f"actions, dt={self.dt:.3g}, {work}, {self.seconds:.2g} s)"
        )

    @cached_property
    def _accuracy(self) -> Accuracy | None:
        return estimate(self)
