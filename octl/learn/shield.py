"""A safety filter between a learner and the system that it explores."""

from collections.abc import Callable
from typing import Any

import numpy as np

from octl.core.errors import ModelError, UnsupportedError
from octl.learn.interface import Interface

_RESETS = 1000


class Shield:
    """Keeps a learner within the winning set of `safety`, a solved `Reachability`."""

    def __init__(self, safety: Any, interface: Interface, dt: float) -> None:
        if not hasattr(safety, "winning"):
            raise ModelError(
                "`safety` must be a solved Reachability, such as "
                f"octl.solve(octl.Reachability(...), octl.HJB(grid)), not {safety!r}."
            )
        if interface.choices is not None:
            raise UnsupportedError("A safety filter needs continuous actions to choose among.")
        self.safety, self.period, self._proposal = safety, dt, np.zeros(interface.controls.size)
        self._filter = self.wrap(self)

    def __call__(self, x: np.ndarray, t: float = 0.0) -> np.ndarray:
        """The latest control proposed, which makes this the policy that the filter wraps."""
        return self._proposal

    def wrap(self, policy: Any) -> Any:
        from octl.hjb import SafetyFilter

        return SafetyFilter(self.safety, policy)

    def filter(self, x: np.ndarray, u: np.ndarray, t: float) -> np.ndarray:
        """The control nearest `u` that keeps the state safe."""
        self._proposal = u
        return self._filter(x, t)

    def is_safe(self, x: np.ndarray) -> np.ndarray:
        """Booleans for states (..., states). Nothing off the filter's grid is known to be safe."""
        value = self.safety.value
        return value.domain.contains(x) & (value(x, outside="clip") >= 0)

    def safe_start(self, draw: Callable[[], np.ndarray]) -> np.ndarray:
        """The first of the starts from `draw` that is safe."""
        for _ in range(_RESETS):
            if self.is_safe(x := draw()):
                return x
        raise ModelError(
            f"None of {_RESETS:,} starts lay in the winning set of `safety`; the last was "
            f"{self.safety.value.states.describe(x)}. Move the starts, or widen its grid."
        )
