from .controller import Controller, InfeasibleError
from .equilibria import Equilibrium, equilibrium
from .ilqr import ILQR, ILQRSolution
from .interop import from_control, to_control
from .linear import Linear, jacobians, linearize
from .lqr import LQR
from .lyapunov import LevelSet, level_set
from .mpc import MPC, MPCSolution
from .plan import Plan
from .planner import Planner
from .regions import Region, region_of_attraction
from .regulator import LQRSolution
from .riccati import riccati_step

__all__ = [
    "ILQR",
    "LQR",
    "MPC",
    "Controller",
    "Equilibrium",
    "ILQRSolution",
    "InfeasibleError",
    "LQRSolution",
    "LevelSet",
    "Linear",
    "MPCSolution",
    "Plan",
    "Planner",
    "Region",
    "equilibrium",
    "from_control",
    "jacobians",
    "level_set",
    "linearize",
    "region_of_attraction",
    "riccati_step",
    "to_control",
]
