"""Metrics that need a model. Importing this package loads no model and no optional dependency."""

from scoring.neural.metrics import ModelError, NeuralScorer, check_models
from scoring.neural.settings import NeuralMetric, NeuralSettings

__all__ = ["ModelError", "NeuralMetric", "NeuralScorer", "NeuralSettings", "check_models"]
