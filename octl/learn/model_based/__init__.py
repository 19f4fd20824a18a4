"""Learning a model from sampled transitions, and planning on it."""

from octl.learn.model_based.gaussian_process import GaussianProcess
from octl.learn.model_based.method import ModelBased
from octl.learn.model_based.solution import ModelBasedSolution

__all__ = ["GaussianProcess", "ModelBased", "ModelBasedSolution"]
