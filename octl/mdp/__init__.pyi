from .model import MDP
