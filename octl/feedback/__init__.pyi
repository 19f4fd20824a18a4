from .controller import Controller as Controller
from .controller import InfeasibleError as InfeasibleError
from .equilibria import Equilibrium as Equilibrium
from .equilibria import equilibrium as equilibrium
from .ilqr import ILQR as ILQR
from .ilqr import ILQRSolution as ILQRSolution
from .interop import from_control as from_control
from .interop import to_control as to_control
from .linear import Linear as Linear
from .linear import jacobians as jacobians
from .linear import linearize as linearize
from .lqr import LQR as LQR
from .lyapunov import LevelSet as LevelSet
from .lyapunov import level_set as level_set
from .mpc import MPC as MPC
from .mpc import MPCSolution as MPCSolution
from .plan import Plan as Plan
from .planner import Planner as Planner
from .regions import Region as Region
from .regions import region_of_attraction as region_of_attraction
from .regulator import LQRSolution as LQRSolution
from .riccati import riccati_step as riccati_step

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
