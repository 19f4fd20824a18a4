from .linear_program import LinearProgram
from .model import MDP
from .plan import Plan
from .planners import (
    ModifiedPolicyIteration,
    Planner,
    PolicyIteration,
    ValueIteration,
    default_planner,
)
