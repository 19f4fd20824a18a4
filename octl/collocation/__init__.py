"""Trajectory optimisation by direct collocation."""

from octl.collocation.mesh import Mesh
from octl.collocation.method import Collocation
from octl.collocation.replay import Replay
from octl.collocation.restarts import multistart
from octl.collocation.solution import Leg, Optimum

__all__ = ["Collocation", "Leg", "Mesh", "Optimum", "Replay", "multistart"]
