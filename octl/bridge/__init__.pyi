from .agents import from_agent
from .chain import to_mdp
from .choices import time_step
from .environment import ProblemEnv, to_gymnasium
from .method import Bridge
from .solution import BridgeSolution
