"""The training loop, model selection, estimators and model files."""

from ..lazy import submodules
from .selection import Selection, error_rate, select_model
from .training import Recipe, default_device, predict, squared_error, train

__all__ = ["Recipe", "Selection", "default_device", "error_rate", "predict", "select_model", "squared_error", "train"]

__getattr__ = submodules(__name__)
