"""The one way to solve anything."""

from typing import Any

from octl.core import method as protocol
from octl.core.features import Feature
from octl.core.method import Method


def solve(statement: Any, method: Method | None = None) -> Any:
    """Solve a Problem, Phases, Reachability, MDP or Gymnasium environment by `method`."""
    return protocol.solve(statement, _default(statement) if method is None else method)


def _default(statement: Any) -> Method:
    if Feature.MDP in protocol.features_of(statement):
        from octl.mdp import default_planner

        return default_planner(statement)
    from octl.collocation import Collocation

    return Collocation()
