"""Reachability on a grid, and the safety filter that it gives."""

from octl.hjb.reach.filter import SafetyFilter
from octl.hjb.reach.solution import ReachSolution, solve_reachability

__all__ = ["ReachSolution", "SafetyFilter", "solve_reachability"]
