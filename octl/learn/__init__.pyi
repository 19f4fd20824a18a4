from .approximate.features import Fourier, Kernel, Radial, Tiles
from .approximate.fitted_q import FittedQ
from .approximate.fitted_value import FittedValueIteration
from .approximate.search import CrossEntropy, PolicyGradient
from .approximate.temporal import LSTD, TD, SemiGradientSarsa
from .approximate.watch import LearnedFunction
from .complexity import SampleComplexity, samples_needed
from .counterexamples import baird, tsitsiklis_van_roy
from .guarantees import Errors, ExpectedTD, errors, expected_td, regret, safe_actions
from .history import Checkpoint, History
from .learner import Learned, Learner
from .log import Log
from .model_based import GaussianProcess, ModelBased, Neural, Polynomial
from .tabular.counting import UCBVI, CountedModel, DynaQ, PosteriorSampling
from .tabular.method import LearnedTable
from .tabular.model_free import QLearning, Sarsa
