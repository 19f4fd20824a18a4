from .average import AveragePlan, AverageReward
from .linear_program import LinearProgram
from .model import MDP
from .parts import backup, evaluate, greedy, occupancy, q_values
from .plan import Plan
from .planners import (
    ModifiedPolicyIteration,
    Planner,
    PolicyIteration,
    ValueIteration,
    default_planner,
)
from .ready import car_rental, forest, gambler, garnet, inventory, river_swim
from .sampling import Episodes, sample, step
from .worlds import cliff_walk, four_by_three, gridworld, jump_world
