"""The one way to solve anything."""

from typing import Any

from octl.core import method as protocol
from octl.core.errors import ModelError, UnsupportedError
from octl.core.features import Feature
from octl.core.method import Method


def solve(statement: Any, method: Method | None = None) -> Any:
    """Solve a Problem, Phases, Reachability, MDP or Gymnasium environment by `method`.

    With no method, a Problem or Phases gets `Collocation()`, and an MDP the fastest exact planner
    for it. Raises UnsupportedError, naming methods that could, if `method` cannot honour a part
    of the statement, and SolveError if it does not reach its tolerance.
    """
    method = _default(statement) if method is None else method
    try:
        return protocol.solve(statement, method)
    except UnsupportedError as error:
        if not (others := [name for name in _able(statement) if type(method).__name__ not in name]):
            raise
        raise UnsupportedError(f"{error} Methods that can: {', '.join(others)}.") from None


def _default(statement: Any) -> Method:
    features = protocol.features_of(statement)
    if Feature.MDP in features:
        from octl.mdp import default_planner

        return default_planner(statement)
    if Feature.PROBLEM in features or Feature.PHASES in features:
        from octl.collocation import Collocation

        return Collocation()
    raise ModelError(f"Pass a method to solve this by: {', '.join(_able(statement))}.")


def _able(statement: Any) -> list[str]:
    from octl.study.methods import able

    return able(statement)
