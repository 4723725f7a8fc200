"""The training loop, model selection, estimators and model files."""

from ..lazy import submodules
from .training import Recipe, Selection, default_device, error_rate, predict, select_model, squared_error, train

__all__ = ["Recipe", "Selection", "default_device", "error_rate", "predict", "select_model", "squared_error", "train"]

__getattr__ = submodules(__name__)
