from .history import Checkpoint, History
from .learner import Learned, Learner
from .log import Log
from .model_based import ModelBased
from .tabular.counting import UCBVI, CountedModel, DynaQ, PosteriorSampling
from .tabular.method import LearnedTable
from .tabular.model_free import QLearning, Sarsa
