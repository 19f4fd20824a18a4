from . import bandits, bridge, collocation, feedback, hjb, learn, mdp, study, systems
from .api.solve import solve
from .bridge import Bridge, from_agent, to_gymnasium, to_mdp
from .collocation import Collocation, multistart
from .core.discretize import discretize
from .core.errors import (
    Error,
    FileError,
    ModelError,
    OutsideGridError,
    SolveError,
    TooLargeError,
    UnsupportedError,
)
from .core.features import Feature
from .core.grid import Grid
from .core.lookup import LookupTable, norm
from .core.method import Method, Solution
from .core.model import Model
from .core.phases import Phases
from .core.policy import Policy, Value
from .core.problem import Problem
from .core.reachability import Reachability
from .core.run import Run, Runs
from .core.sets import all_of, any_of
from .core.simulate import simulate
from .core.storage import load, save
from .core.symbolic import array
from .core.trajectory import Trajectory
from .core.variables import Angle, Free, Real, wrap
from .feedback import ILQR, LQR, MPC, equilibrium, linearize, region_of_attraction
from .hjb import HJB, SafetyFilter
from .mdp import MDP, LinearProgram, ModifiedPolicyIteration, PolicyIteration, ValueIteration
from .native import get_threads, set_threads
from .study import compare, convergence, sweep
from .systems import animate

__version__: str
